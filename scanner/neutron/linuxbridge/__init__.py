"""What only the linuxbridge agent has."""
