"""HTTP/1.1's bytes: heads, framing and connections."""
