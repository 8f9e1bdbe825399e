"""One call, from the queue to its end, whatever the protocol or the engine."""
