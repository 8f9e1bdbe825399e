"""Incremental parsers for a streamed chat reply. Their results do not depend on how the stream is chunked."""

import json
import re
from typing import Any

from duplex_model.cascade.llm import ChatError
from duplex_model.engine import ToolCall
from duplex_model.tools import MOST_CALLS, new_call_id

MAX_EVENT_BYTES = 1 << 18
_MAX_CALL_CHARACTERS = 1 << 14
_CALL_KEYS = ("name", "arguments")
_LINE_END = re.compile(rb"\r\n|\r|\n")


def field_at(value: Any, *path: str | int) -> Any:
    """What lies at `path` in parsed JSON of any shape, or None."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


class EventParser:
    """Server-sent events."""

    def __init__(self) -> None:
        self._line = b""
        self._data = bytearray()  # of the event so far, each line with a line feed
        self._after_return = False
        self._first_line = True

    def feed(self, chunk: bytes) -> list[str]:
        """The data of the events that this chunk completes."""
        if not chunk:
            return []
        if self._after_return:
            chunk = chunk.removeprefix(b"\n")
        self._after_return = chunk.endswith(b"\r")
        *lines, rest = _LINE_END.split(chunk)
        events = []
        for part in lines:
            self._extend(part)
            line, self._line = self._line, b""
            if self._first_line:
                line, self._first_line = line.removeprefix(b"\xef\xbb\xbf"), False
            name, _, value = line.partition(b":")
            if name == b"data":
                self._data += value.removeprefix(b" ") + b"\n"
            elif not line:
                if self._data.strip():
                    events.append(self._data[:-1].decode(errors="replace"))
                self._data.clear()
        self._extend(rest)
        return events

    def _extend(self, part: bytes) -> None:
        if len(self._data) + len(self._line) + len(part) > MAX_EVENT_BYTES:
            raise ChatError("The chat server sent an event that is too large.")
        self._line += part


class ReasoningFilter:
    """Removes <think>...</think>, and the white space before the first word."""

    def __init__(self) -> None:
        self._held = ""
        self._thinking = False
        self._started = False

    def feed(self, piece: str) -> str:
        text, spoken = self._held + piece, ""
        while True:
            tag = "</think>" if self._thinking else "<think>"
            before, found, after = text.partition(tag)
            if not found:
                break
            spoken += "" if self._thinking else before
            text, self._thinking = after, not self._thinking
        self._held = next((tag[:size] for size in range(len(tag) - 1, 0, -1) if text.endswith(tag[:size])), "")
        if not self._thinking:
            spoken += text.removesuffix(self._held)
        spoken = spoken if self._started else spoken.lstrip()
        self._started |= bool(spoken)
        return spoken

    def flush(self) -> str:
        """At the end of the reply, returns text that was held back as the possible start of a tag."""
        held, self._held = self._held, ""
        return "" if self._thinking else held


class CallParser:
    """The `tool_calls` of a reply's deltas. Ollama sends each call whole, and may give all the same index."""

    def __init__(self) -> None:
        self._calls: list[list[str]] = []  # each a name and its arguments
        self._by_index: dict[int, list[str]] = {}

    def feed(self, deltas: object) -> None:
        for delta in deltas if isinstance(deltas, list) else ():
            index, name, arguments = field_at(delta, "index"), *(field_at(delta, "function", key) for key in _CALL_KEYS)
            index = index if isinstance(index, int) else 0
            if name and isinstance(name, str):
                self._calls.append([name, ""])
                self._by_index[index] = self._calls[-1]
            if call := self._by_index.get(index):
                call[1] += arguments if isinstance(arguments, str) else json.dumps(arguments) if arguments else ""
                if len(self._calls) > MOST_CALLS or len(call[0]) + len(call[1]) > _MAX_CALL_CHARACTERS:
                    raise ChatError("The chat server's tool calls are too many or too large.")

    def finish(self) -> list[ToolCall]:
        """The calls get new ids, since some servers number each reply's calls from 0."""
        return [ToolCall(new_call_id(), name, arguments.strip() or "{}") for name, arguments in self._calls]
