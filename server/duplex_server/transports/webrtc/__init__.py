"""WebRTC calls. Each is bridged to the WebSocket route of its protocol, so a session treats it as any other call."""
