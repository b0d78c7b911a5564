"""The only kernel sockets. Internal."""
