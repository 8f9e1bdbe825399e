"""WebRTC calls. Each is bridged to one of OpenAI's WebSocket protocols, so a session treats it as any other call."""
