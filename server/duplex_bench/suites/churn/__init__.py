"""Calls that keep ending and being replaced, and what that does to memory."""
