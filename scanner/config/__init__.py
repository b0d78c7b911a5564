"""Options, and the reading and checking of config files."""
