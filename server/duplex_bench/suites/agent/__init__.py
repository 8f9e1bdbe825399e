"""What a voice agent depends on: the right tool call, and silence after an interruption in a Live call."""
