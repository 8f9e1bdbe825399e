"""Who has the floor in a call, whatever the engine: interruptions, echo and the caller's words."""
