"""API keys, tokens, allowed origins and TLS certificates."""
