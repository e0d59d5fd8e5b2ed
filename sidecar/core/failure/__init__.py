"""The ways in which a request can fail, and what its caller is told."""
