"""What a request says, whichever version of HTTP carried it."""
