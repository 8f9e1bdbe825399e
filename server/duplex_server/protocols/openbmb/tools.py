"""The events of the OpenBMB protocol's extension for tools."""

from collections.abc import Mapping
from typing import Any

from duplex_model.engine import Calls, Note, Respond, ToolCall
from duplex_server import limits
from duplex_server.errors import MalformedError, quoted
from duplex_server.events import Request
from duplex_server.protocols.openbmb.deltas import Json
from duplex_server.protocols.openbmb.input import read_text


class ToolEvents:
    def __init__(self) -> None:
        self._open: dict[str, ToolCall] = {}

    def encode(self, event: Calls) -> list[Json]:
        self._open = dict([*self._open.items(), *((call.id, call) for call in event.calls)][-limits.OPEN_TOOL_CALLS :])
        return [
            {"type": "response.tool_call", "tool_call_id": call.id, "name": call.name, "arguments": call.arguments}
            for call in event.calls
        ]

    def decode(self, event: Mapping[str, Any]) -> list[Request]:
        """Raises `MalformedError`, and then the call can still be answered."""
        call_id = event.get("tool_call_id")
        if not isinstance(call_id, str) or call_id not in self._open:
            raise MalformedError("unknown_tool_call", f"No tool call {quoted(call_id)} is waiting for a result.")
        text = read_text(event.get("contents")).text
        return [Note("tool", text, self._open.pop(call_id)), Respond()]
