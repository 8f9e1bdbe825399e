"""A call that is held turn by turn, whichever model answers: the CPU engine, or MiniCPM-o in half-duplex."""
