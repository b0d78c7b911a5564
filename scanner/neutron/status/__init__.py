"""Answers `l2-scanner status`."""
