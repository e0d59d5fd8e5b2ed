"""A sidecar proxy that gives every request a deadline."""

__version__ = "0.1.0"
