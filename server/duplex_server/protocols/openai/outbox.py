"""Collects the server's events until the protocol hands them to the session."""

import secrets

import orjson

from duplex_model.engine import Notice
from duplex_server.events import Audience, Message


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(10)}"


def unknown_fields(paths: list[str]) -> list[Notice]:
    listed = ", ".join(repr(path[:64]) for path in paths[:8])
    return [Notice("unknown_field", f"These fields are not supported and were ignored: {listed}.")] if paths else []


class Outbox:
    """Serialises each event as it is added, so its objects may change afterwards."""

    def __init__(self) -> None:
        self.strict = False  # the client fails on an event of a type that OpenAI does not have
        self.has_sideband = False  # or it has had one
        self._messages: list[Message] = []
        self._prefix, self._count = new_id("event"), 0

    def __bool__(self) -> bool:
        return bool(self._messages)

    def add(self, kind: str, to: Audience = "all", /, **fields: object) -> None:
        if to == "sideband" and not self.has_sideband:
            return
        self._count += 1
        event = {"type": kind, "event_id": f"{self._prefix}_{self._count}", **fields}
        self._messages.append(Message(orjson.dumps(event).decode(), to=to))

    def add_own(self, kind: str, to: Audience = "all", /, **fields: object) -> None:
        """An event that only this server has. A strict client gets it inside one of OpenAI's that means nothing."""
        if self.strict:
            self.add("rate_limits.updated", to, rate_limits=[], duplex_event={"type": kind, **fields})
        else:
            self.add(kind, to, **fields)

    def error(
        self,
        kind: str,
        code: str,
        message: str,
        param: str | None = None,
        event_id: str | None = None,
        to: Audience = "all",
    ) -> None:
        error = {"type": kind, "code": code, "message": message, "param": param, "event_id": event_id}
        self.add("error", to, error=error)

    def warn(self, code: str, message: str, to: Audience = "all") -> None:
        """Not an `error`, at which Pipecat would hang up."""
        self.add_own("session.warning", to, code=code, message=message)

    def warn_of_fields(self, paths: list[str], to: Audience = "all") -> None:
        for notice in unknown_fields(paths):
            self.warn(notice.code, notice.message, to)

    def pop(self) -> Message:
        return self._messages.pop()

    def drain(self) -> list[Message]:
        messages, self._messages = self._messages, []
        return messages
