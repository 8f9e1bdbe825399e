"""The CPU engine, a small fallback: voice detection, speech recognition, a chat model and speech synthesis."""
