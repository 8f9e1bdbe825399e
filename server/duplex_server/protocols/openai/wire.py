"""Reads the fields of a client's events, and collects the server's."""

import secrets
from collections.abc import Collection
from typing import Any, TypeVar

import orjson

from duplex_server import limits
from duplex_server.errors import MalformedError, quoted
from duplex_server.events import Message

Json = dict[str, Any]

_T = TypeVar("_T")
_KINDS = {str: "a string", bool: "true or false", int: "a whole number", list: "a list", dict: "an object"}


class RefusedError(MalformedError):
    """A client's event is answered with `error`, and changes nothing."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(code, message)
        self.param = param


class Fields:
    """A JSON object that knows its place in the event. A field that is null counts as absent, except to `in`."""

    def __init__(self, values: Json, path: str = "") -> None:
        self.values, self._path = values, path

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def invalid(self, name: str, problem: str) -> RefusedError:
        return RefusedError("invalid_value", f"{self._path}{name} {problem}.", self._path + name)

    def need(self, name: str, value: _T | None) -> _T:
        if value is None:
            raise RefusedError("missing_required_parameter", f"{self._path}{name} is missing.", self._path + name)
        return value

    def get(self, name: str, kind: type[_T]) -> _T | None:
        value = self.values.get(name)
        if value is not None and type(value) is not kind:
            raise self.invalid(name, f"must be {_KINDS[kind]}")
        return value

    def text(self, name: str, limit: int = limits.NAME_CHARACTERS) -> str | None:
        if (text := self.get(name, str)) and len(text) > limit:
            raise self.invalid(name, f"is over the limit of {limit} characters")
        return text

    def needed_text(self, name: str, limit: int = limits.NAME_CHARACTERS) -> str:
        return self.need(name, self.text(name, limit))

    def number(self, name: str, least: int, most: int) -> int | None:
        if (number := self.get(name, int)) is not None and not least <= number <= most:
            raise self.invalid(name, f"must be from {least} to {most}")
        return number

    def choice(self, name: str, choices: Collection[str]) -> str:
        if (text := self.needed_text(name)) not in choices:
            raise self.invalid(name, f"must be {' or '.join(choices)}, not {quoted(text)}")
        return text

    def child(self, name: str) -> "Fields":
        return Fields(self.get(name, dict) or {}, f"{self._path}{name}.")

    def children(self, name: str) -> list["Fields"]:
        values = self.need(name, self.get(name, list))
        if not all(isinstance(value, dict) for value in values):
            raise self.invalid(name, "must be a list of objects")
        return [Fields(value, f"{self._path}{name}[{index}].") for index, value in enumerate(values)]

    def others(self, *known: str) -> list[str]:
        return [self._path + name for name, value in self.values.items() if name not in known and value is not None]


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(10)}"


class Outbox:
    """An event is written out when it is added, so what it holds may change afterwards."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._prefix, self._count = new_id("event"), 0

    def __bool__(self) -> bool:
        return bool(self._messages)

    def add(self, kind: str, **fields: object) -> None:
        self._count += 1
        event = {"type": kind, "event_id": f"{self._prefix}_{self._count}", **fields}
        self._messages.append(Message(orjson.dumps(event).decode()))

    def error(self, kind: str, code: str, message: str, param: str | None = None, event_id: str | None = None) -> None:
        self.add("error", error={"type": kind, "code": code, "message": message, "param": param, "event_id": event_id})

    def warn(self, code: str, message: str) -> None:
        """Not an `error`, at which Pipecat would hang up."""
        self.add("session.warning", code=code, message=message)

    def warn_of_fields(self, paths: list[str]) -> None:
        if paths:
            listed = ", ".join(repr(path[:64]) for path in paths[:8])
            self.warn("unknown_field", f"These fields are not supported and were ignored: {listed}.")

    def drain(self) -> list[Message]:
        messages, self._messages = self._messages, []
        return messages
