"""What is counted and remembered."""
