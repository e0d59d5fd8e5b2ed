"""The caller's side of a request, for every protocol."""
