"""Client connections: the listening socket, WebSockets and resuming."""
