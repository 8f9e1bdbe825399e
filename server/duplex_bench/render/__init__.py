"""Results as terminal output, HTML and SVG."""
