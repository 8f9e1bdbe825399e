"""OpenAI's messages: read at once, with their files left for the media worker."""

import binascii
from dataclasses import dataclass

from duplex_model.engine import ToolCall
from duplex_model.messages import Message, Part, Role
from duplex_server import limits
from duplex_server.api.errors import about, invalid
from duplex_server.api.fields import Fields
from duplex_server.errors import quoted
from duplex_server.events import File
from duplex_server.media.chat_files import ChatFiles
from duplex_server.media.pool import MediaPool

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}


@dataclass(frozen=True)
class Draft:
    """A message whose files have not been decoded."""

    role: Role
    parts: list[str | File]
    call: ToolCall | None = None


def read_messages(body: Fields) -> list[Draft]:
    if not body.need("messages", list):
        raise invalid("messages", "needs at least one message.")
    drafts: list[Draft] = []
    waiting: dict[str, ToolCall] = {}
    for message in body.children("messages"):
        role = _ROLES[message.choice("role", _ROLES)]
        parts = _parts(message)
        if role == "tool":
            if not (call := waiting.pop(message.need("tool_call_id", str), None)):
                raise invalid(message.at("tool_call_id"), "answers no open call of the assistant's message before it.")
            drafts.append(Draft(role, parts or [""], call))
            continue
        _check_answered(waiting)
        if role == "assistant":
            waiting, parts = _calls(message), parts or _spoken(message)
        elif message.raw("content") is None:
            raise invalid(message.at("content"), "is required.", "missing_required_parameter")
        if parts or not waiting:
            drafts.append(Draft(role, parts or [""]))
    _check_answered(waiting)
    if len(files_of(drafts)) > limits.CHAT_FILES:
        raise invalid("messages", f"has more than the limit of {limits.CHAT_FILES} files.")
    return drafts


def files_of(drafts: list[Draft]) -> list[File]:
    return [part for draft in drafts for part in draft.parts if isinstance(part, File)]


async def decode_messages(drafts: list[Draft], media: MediaPool) -> tuple[Message, ...]:
    messages, files = [], ChatFiles(media)
    for draft in drafts:
        parts: list[Part] = []
        for part in draft.parts:
            if isinstance(part, str):
                parts.append(part)
                continue
            with about(part.param):
                parts += await files.decode(part)
        messages.append(Message(draft.role, parts, draft.call))
    return tuple(messages)


def _parts(message: Fields) -> list[str | File]:
    content = message.raw("content")
    if isinstance(content, list):
        return [_part(part) for part in message.children("content")]
    if content is not None and not isinstance(content, str):
        raise invalid(message.at("content"), "must be a string or a list of parts.", "invalid_type")
    return [content] if content else []


def _part(part: Fields) -> str | File:
    kind = part.choice("type", ("text", "input_audio", "image_url", "video_url", "refusal"))
    if kind in ("text", "refusal"):
        return part.need(kind, str)
    if kind == "input_audio":  # its `format` is not needed, and is often wrong
        sound = part.child(kind)
        return File("sound", _bytes(sound.need("data", str), sound.at("data")), sound.path)
    given = part.raw(kind)
    link = Fields({"url": given}, part.at(kind)) if isinstance(given, str) else part.child(kind)
    url = link.need("url", str)
    if url[:5].lower() != "data:":
        raise invalid(link.at("url"), "must be a data URL (data:TYPE;base64,...). The server fetches no URL.")
    slices = 1 if link.get("detail", str) == "low" else None
    return File("picture" if kind == "image_url" else "video", _bytes(url, link.at("url")), link.path, slices)


def _bytes(text: str, param: str) -> bytes:
    """From base64, bare or in a data URL. The `base64` command breaks its lines."""
    if text[:5].lower() == "data:":
        head, _, text = text.partition(";base64,")
        if len(head) > limits.SETTING_CHARACTERS or not text:
            raise invalid(param, "must have the form data:TYPE;base64,DATA.")
    try:
        return binascii.a2b_base64(text.replace("\n", "").replace("\r", ""), strict_mode=True)
    except ValueError:
        raise invalid(param, "is not standard, padded base64.", "invalid_base64") from None


def _calls(message: Fields) -> dict[str, ToolCall]:
    calls = {}
    for call in message.children("tool_calls"):
        if (call_id := call.need("id", str)) in calls:
            raise invalid(call.at("id"), "is used twice.")
        function = call.child("function")
        calls[call_id] = ToolCall(call_id, function.need("name", str), function.get("arguments", str) or "{}")
    return calls


def _spoken(message: Fields) -> list[str | File]:
    if message.raw("audio") is None:
        return []
    if (transcript := message.child("audio").get("transcript", str)) is None:
        raise invalid(message.at("audio"), "has no transcript, and the server keeps no answers. Send it as content.")
    return [transcript] if transcript else []


def _check_answered(waiting: dict[str, ToolCall]) -> None:
    if waiting:
        raise invalid("messages", f"has no tool message right after the call {quoted(next(iter(waiting)))}.")
