"""Collects the server's events until the protocol hands them to the session."""

import secrets

import orjson

from duplex_server.events import Message


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(10)}"


class Outbox:
    """Serialises each event as it is added, so its objects may change afterwards."""

    def __init__(self) -> None:
        self.strict = False  # the client fails on an event of a type that OpenAI does not have
        self._messages: list[Message] = []
        self._prefix, self._count = new_id("event"), 0

    def __bool__(self) -> bool:
        return bool(self._messages)

    def add(self, kind: str, **fields: object) -> None:
        self._count += 1
        event = {"type": kind, "event_id": f"{self._prefix}_{self._count}", **fields}
        self._messages.append(Message(orjson.dumps(event).decode()))

    def add_own(self, kind: str, **fields: object) -> None:
        """An event that only this server has. A strict client gets it inside one of OpenAI's that means nothing."""
        if self.strict:
            self.add("rate_limits.updated", rate_limits=[], duplex_event={"type": kind, **fields})
        else:
            self.add(kind, **fields)

    def error(self, kind: str, code: str, message: str, param: str | None = None, event_id: str | None = None) -> None:
        self.add("error", error={"type": kind, "code": code, "message": message, "param": param, "event_id": event_id})

    def warn(self, code: str, message: str) -> None:
        """Not an `error`, at which Pipecat would hang up."""
        self.add_own("session.warning", code=code, message=message)

    def warn_of_fields(self, paths: list[str]) -> None:
        if paths:
            listed = ", ".join(repr(path[:64]) for path in paths[:8])
            self.warn("unknown_field", f"These fields are not supported and were ignored: {listed}.")

    def drain(self) -> list[Message]:
        messages, self._messages = self._messages, []
        return messages
