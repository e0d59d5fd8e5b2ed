"""The limits that run on a request, and how they pass from a request to its calls."""
