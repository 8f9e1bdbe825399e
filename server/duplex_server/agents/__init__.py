"""Agents that the operator defines in a file, and the requests that the server makes for them."""
