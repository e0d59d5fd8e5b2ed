"""HTTP/2's bytes: frames, flow control and connections."""
