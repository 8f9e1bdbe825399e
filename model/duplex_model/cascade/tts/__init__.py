"""Text to speech: clause splitting, text normalisation and synthesis."""
