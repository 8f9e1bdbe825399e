"""Child processes, and the channels between processes."""
