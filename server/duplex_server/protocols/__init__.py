"""The wire protocols. Each maps its messages to the types in `events.py`, and does no I/O."""
