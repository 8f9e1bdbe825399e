"""Hours of calls on a tiny model, faster than real time."""
