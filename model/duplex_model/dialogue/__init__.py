"""Turn-based calls, shared by the CPU engine and MiniCPM-o's half-duplex mode."""
