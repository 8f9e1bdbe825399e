"""Speech codes to audio: flow encoder, DiT and HiFT (SPEC 8)."""
