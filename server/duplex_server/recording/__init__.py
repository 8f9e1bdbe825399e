"""Recordings of calls, as docs/recording.md describes them."""
