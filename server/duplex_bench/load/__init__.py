"""The load generator: starts a server, opens calls and runs them in worker processes."""
