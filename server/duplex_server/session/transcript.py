"""A call's history as JSON for its backend. docs/reference/backend.md describes the format."""

from duplex_model.history import History, Item
from duplex_server.protocols.wire_json import Json

FORMAT = 1


def transcript_of(call: Json, history: History, *, has_speech: bool) -> Json:
    """`has_speech` says whether the caller's speech was transcribed from the start."""
    items = [_entry(item, history) for item in history if item.text or item.call]
    facts = {"caller_transcribed": has_speech, "truncated": history.has_forgotten}
    return call | {"object": "call.transcript", "format": FORMAT, **facts, "items": items}


def _entry(item: Item, history: History) -> Json:
    entry: Json
    if not item.call:
        entry = {"type": "message", "role": item.role, "text": item.text.strip()}
    elif item.role == "tool":
        entry = {"type": "function_call_output", "call_id": item.call.id, "output": item.text}
    else:
        entry = {"type": "function_call", "call_id": item.call.id, "name": item.call.name}
        entry["arguments"] = item.call.arguments
    from_client = item.role != "user" and history.was_issued(item.id) and not item.from_backend
    marks = {"interrupted": item.cut_off, "from_client": from_client}
    return entry | {"at_seconds": round(item.at_s, 2)} | {name: True for name, applies in marks.items() if applies}
