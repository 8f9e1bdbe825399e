"""Places a recorded call again, and compares the two."""
