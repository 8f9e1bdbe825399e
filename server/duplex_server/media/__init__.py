"""Audio codecs, uploaded files and stored voices."""
