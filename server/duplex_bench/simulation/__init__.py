"""Simulated callers: their audio, their player and room, and the log of each call."""
