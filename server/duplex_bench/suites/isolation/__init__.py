"""`duplex-bench isolation`: what one key's costly input does to another key's call."""
