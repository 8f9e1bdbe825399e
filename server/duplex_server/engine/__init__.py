"""The engine's process, and the client that calls reach it through."""
