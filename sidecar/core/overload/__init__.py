"""Decides how many requests an upstream may work on at once, and which of the others wait or are shed."""
