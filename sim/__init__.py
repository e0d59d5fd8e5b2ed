"""Overload in virtual time: the real controller, between modelled callers and a modelled service."""
