"""`duplex-bench turns`: whether a server stops for an interruption, and only for one."""
