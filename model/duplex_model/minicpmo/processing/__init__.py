"""Input processing on the CPU: mel frames, images, tokens and voice prompts."""
