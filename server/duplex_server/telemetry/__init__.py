"""Metrics, logs and the event loop monitor."""
