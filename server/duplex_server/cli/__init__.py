"""The `duplex-server` command."""
