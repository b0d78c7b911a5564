"""Reads from the server what its messages have not told us."""
