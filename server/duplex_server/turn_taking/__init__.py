"""Whose turn it is in a call, whatever the engine: speech detection, interruptions, echo and playback."""
