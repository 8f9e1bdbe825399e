"""The log: a line for each event, with its call's id and named fields. Nothing that a caller says is logged."""

import json
import logging
import math
import os
import time
from contextvars import ContextVar
from datetime import UTC, datetime

from duplex_server.options import ServerOptions

CALL_ID: ContextVar[str | None] = ContextVar("call_id", default=None)
"""Of the call that the present task works for."""

calls = logging.getLogger("duplex_server.calls")
"""For the routine lines that every call and chat has, and not for their faults."""

_VARIABLE = "DUPLEX_LOG_FORMAT"
_REPEAT_S = 60


def choose(options: ServerOptions) -> None:
    os.environ[_VARIABLE] = options.log_format  # for the processes that this one starts, too
    calls.setLevel(logging.WARNING if options.no_call_log else logging.INFO)


def start() -> None:
    handler = logging.StreamHandler()
    text = _Text("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(_Json() if os.environ.get(_VARIABLE) == "json" else text)
    logging.basicConfig(handlers=[handler])
    for package in ("duplex_server", "duplex_model"):
        logging.getLogger(package).setLevel(logging.INFO)


def fields(**values: object) -> dict[str, object]:
    """For a log call's `extra`. Those that are None or empty are left out."""
    return {"fields": {name: value for name, value in values.items() if value not in (None, "")}}


class OccasionalWarning:
    """For what a stranger can cause at will. It is logged once a minute at most, with the times since its last line."""

    def __init__(self, log: logging.Logger, message: str) -> None:
        self._log, self._message = log, message
        self._times, self._logged_at = 0, -math.inf

    def note(self, **values: object) -> None:
        self._times += 1
        if time.monotonic() >= self._logged_at + _REPEAT_S:
            self._log.warning("%s", self._message, extra=fields(times=self._times, **values))
            self._times, self._logged_at = 0, time.monotonic()


def _fields_of(record: logging.LogRecord) -> dict[str, object]:
    return ({"call": call_id} if (call_id := CALL_ID.get()) else {}) | getattr(record, "fields", {})


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        named = (f" {name}={_word(value)}" for name, value in _fields_of(record).items())
        return super().formatMessage(record) + "".join(named)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage(), **_fields_of(record)}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def _word(value: object) -> object:
    return json.dumps(value) if isinstance(value, str) and not value.replace("_", "").isalnum() else value
