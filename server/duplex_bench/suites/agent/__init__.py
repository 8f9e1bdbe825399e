"""What a voice agent depends on: the right tool call, a quick silence in a Live call, and a call on a lossy link."""
