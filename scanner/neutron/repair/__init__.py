"""Notices what something else has undone, and puts work in the backlog."""
