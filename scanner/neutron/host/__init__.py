"""What the host should be, what it is, and what to do about the difference."""
