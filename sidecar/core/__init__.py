"""Decisions, with no socket and no clock: every instant is passed in."""
