"""The OpenAI Realtime protocol, as docs/openai-realtime.md describes it."""
