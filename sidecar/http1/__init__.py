"""HTTP/1.1: heads, framing, and the connections of callers and upstreams."""
