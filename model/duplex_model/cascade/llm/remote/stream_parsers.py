"""Incremental parsers for a streamed chat reply. Their results do not depend on how the stream is chunked."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from duplex_model.cascade.llm import ChatError
from duplex_model.tools import MOST_CALLS

MAX_EVENT_BYTES = 1 << 18
MAX_CALL_CHARACTERS = 1 << 14
TOO_MANY_CALLS = "The chat server's tool calls are too many or too large."
_LINE_END = re.compile(rb"\r\n|\r|\n")


def field_at(value: Any, *path: str | int) -> Any:
    """What lies at `path` in parsed JSON of any shape, or None."""
    try:
        for step in path:
            value = value[step]
    except (LookupError, TypeError):
        return None
    return value


def text_at(value: Any, *path: str | int) -> str:
    return found if isinstance(found := field_at(value, *path), str) else ""


def count_at(value: Any, *path: str | int) -> int:
    return max(found, 0) if isinstance(found := field_at(value, *path), int) else 0


def parse_json(data: bytes | str) -> Any:
    """None if it is not JSON."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def is_object(text: str) -> bool:
    return text.rstrip().endswith("}") and isinstance(parse_json(text), dict)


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


@dataclass
class _Call:
    index: int | None
    id: str
    name: str = ""
    arguments: str = ""
    latest: str = ""  # the last piece of the arguments


class CallParser:
    """The `tool_calls` of a reply's deltas.

    OpenAI sends a call's id and name once. Other servers repeat them, split the name, omit the index or the id, or give
    every call the same one.
    """

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._calls: list[_Call] = []

    @property
    def characters(self) -> int:
        return sum(len(call.name) + len(call.arguments) for call in self._calls)

    def feed(self, deltas: object) -> None:
        for delta in deltas if isinstance(deltas, list) else ():
            index, given = field_at(delta, "index"), field_at(delta, "function", "arguments")
            call_id, name = text_at(delta, "id"), text_at(delta, "function", "name")
            arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False) if given else ""
            if not (call_id or name or arguments):
                continue
            part = _Call(index if isinstance(index, int) else None, call_id, name, arguments)
            if not (call := self._continued_by(part)):
                self._calls.append(call := _Call(part.index, part.id))
            self._extend(call, part)
            if len(self._calls) > MOST_CALLS or len(call.name) + len(call.arguments) > MAX_CALL_CHARACTERS:
                raise ChatError(TOO_MANY_CALLS)

    def finish(self) -> list[tuple[str, str]]:
        """Each call's name and arguments."""
        for call in self._calls:
            if not is_object(call.arguments) and is_object(call.latest) and call.arguments[:2] == call.latest[:2]:
                call.arguments = call.latest  # each delta had all the arguments so far
        return [(call.name, call.arguments.strip() or "{}") for call in self._calls if call.name or call.arguments]

    def _continued_by(self, part: _Call) -> _Call | None:
        at_index = [call for call in self._calls if part.index in (None, call.index)]
        if not at_index:
            return None
        same_id = [call for call in at_index if part.id and call.id == part.id]
        call = (same_id or at_index)[-1]
        if part.id and call.id and not same_id:  # a few servers give each piece of the arguments a new id
            return call if part.arguments and not part.name and not is_object(call.arguments) else None
        if not (part.name and call.name) or self._is_rest_of_name(call, part.name):
            return call
        if part.name != call.name:
            return call if same_id and not call.arguments else None
        if not (part.arguments.strip() and is_object(call.arguments)):
            return call
        return call if same_id and call.arguments.strip() in ("{}", part.arguments.strip()) else None

    def _is_rest_of_name(self, call: _Call, piece: str) -> bool:
        return not call.arguments and any(name.startswith(call.name + piece) for name in self._names)

    def _extend(self, call: _Call, part: _Call) -> None:
        call.id = call.id or part.id
        repeats = part.name.startswith(call.name) and not self._is_rest_of_name(call, part.name)
        call.name = part.name if repeats else call.name + part.name
        if part.arguments.strip() and call.arguments == "{}":  # a placeholder
            call.arguments = ""
        if part.arguments and not (part.arguments == call.arguments and is_object(part.arguments)):
            call.arguments, call.latest = call.arguments + part.arguments, part.arguments
