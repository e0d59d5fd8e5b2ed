"""What retries and hedges may add to an upstream's load, and when."""
