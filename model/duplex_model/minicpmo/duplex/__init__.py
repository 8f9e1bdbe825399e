"""The full-duplex mode (SPEC 5)."""
