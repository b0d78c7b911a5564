"""The `l2-scanner` command. Internal."""
