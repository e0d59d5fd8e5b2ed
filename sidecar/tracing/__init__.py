"""Exports spans. Nothing imports it until a config turns tracing on."""
