"""Sockets and timers, whatever protocol they carry."""
