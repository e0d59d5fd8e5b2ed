"""Opens the ports, accepts callers, and applies each new config."""
