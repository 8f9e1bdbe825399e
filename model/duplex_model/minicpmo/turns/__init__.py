"""The turn-based modes, half-duplex and chat (SPEC 9)."""
