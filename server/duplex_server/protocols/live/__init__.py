"""OpenAI's Live protocol: full duplex, with speech that leaves at the pace of playback."""
