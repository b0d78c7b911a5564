"""The state file, with its journal of events, and the sinks that follow it."""
