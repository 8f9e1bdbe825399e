"""ChildProcess processes, and the channels between processes."""
