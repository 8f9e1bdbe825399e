"""The performance table."""
