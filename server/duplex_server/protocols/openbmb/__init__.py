"""The OpenBMB Realtime protocol and our extensions to it."""
