"""The JSON events of the OpenBMB protocol's extensions for playback, pausing and resuming."""

from collections.abc import Mapping
from typing import Any

from duplex_model.engine import Heard
from duplex_server import limits
from duplex_server.errors import MalformedError
from duplex_server.events import Acknowledged, Cancel, Duck, Flush, Pause, Played, Request, Resume

REPLY_NUMBERS = 2**16
UNNUMBERED = ("session.ack", "session.resume")
_LARGEST = 2**53


def decode_control(event: Mapping[str, Any], latest_reply: int) -> Request | None:
    """None for an event of another type. Raises `MalformedError`."""

    def reply() -> int:
        return latest_reply - (latest_reply - int(_number(event, "reply"))) % REPLY_NUMBERS

    match event.get("type"):
        case "playback.ack":
            return Played(reply(), _number(event, "played_ms") / 1000)
        case "response.cancel":
            played_s = None if event.get("played_ms") is None else _number(event, "played_ms") / 1000
            return Cancel(None if event.get("reply") is None else reply(), played_s)
        case "session.pause":
            return Pause(True)
        case "session.unpause":
            return Pause(False)
        case "session.ack":
            return Acknowledged(int(_number(event, "seq")))
        case "session.resume":
            call_id, token = event.get("session_id"), event.get("resume_token")
            if not (isinstance(call_id, str) and isinstance(token, str)):
                raise MalformedError("invalid_field", "session_id and resume_token must be strings.")
            return Resume(call_id, token, int(_number(event, "last_seq")))
    return None


def encode_playback(event: Duck | Flush | Heard, session_id: str | None) -> dict[str, Any]:
    reply = event.reply % REPLY_NUMBERS
    match event:
        case Duck():
            return {"type": "playback.duck" if event.ducked else "playback.unduck", "reply": reply}
        case Flush():
            return {"type": "playback.flush", "reply": reply}
        case Heard():
            return {
                "type": "response.truncated",
                "reply": reply,
                "response_id": f"{session_id}-{event.reply}",
                "text": event.text,
                "played_ms": round(1000 * event.played_s),
            }


def encode_pause(pause: Pause) -> dict[str, Any]:
    if pause.paused:
        return {"type": "session.paused", "timeout_s": limits.PAUSE_TIMEOUT_S}
    return {"type": "session.unpaused"}


def _number(event: Mapping[str, Any], name: str) -> float:
    value = event.get(name)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= _LARGEST:
        raise MalformedError("invalid_field", f"{name} of {event['type']} must be a number, 0 or more.")
    return value
