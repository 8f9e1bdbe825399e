"""Telephone calls that a provider streams over a WebSocket. Each provider is one module."""
