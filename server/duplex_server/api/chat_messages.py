"""The `messages` of a chat completion, and their translation into the engine's messages."""

import binascii
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from duplex_model.engine import ToolCall
from duplex_model.messages import Message, Part, Role
from duplex_server import limits
from duplex_server.api.errors import for_param, invalid
from duplex_server.errors import quoted
from duplex_server.events import File
from duplex_server.media.chat_files import ChatFiles
from duplex_server.protocols.validation import List, OrDefault, WireModel


class TextPart(WireModel):
    type: Literal["text"]
    text: str


class InputAudio(WireModel):
    data: str = Field(description="An audio file in base64. Its format is detected, since clients often misname it.")


class AudioPart(WireModel):
    type: Literal["input_audio"]
    input_audio: InputAudio


class DataUrl(WireModel):
    url: str = Field(description="data:TYPE;base64,DATA. The server fetches no URL.")
    detail: str | None = Field(default=None, description="low keeps an image in one slice.")


class ImagePart(WireModel):
    type: Literal["image_url"]
    image_url: str | DataUrl


class VideoPart(WireModel):
    type: Literal["video_url"]
    video_url: str | DataUrl


class RefusalPart(WireModel):
    type: Literal["refusal"]
    refusal: str


ContentPart = Annotated[TextPart | AudioPart | ImagePart | VideoPart | RefusalPart, Field(discriminator="type")]


class FunctionCall(WireModel):
    name: str
    arguments: str | None = None


class MessageToolCall(WireModel):
    id: str
    function: FunctionCall


class PreviousAudio(WireModel):
    transcript: str | None = Field(default=None, description="Needed, since the server keeps no answers.")


class ChatMessage(WireModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[ContentPart] | None = None
    audio: PreviousAudio | None = Field(default=None, description="An earlier spoken answer, in place of content.")
    tool_calls: OrDefault[List[MessageToolCall]] = Field(default=[])
    tool_call_id: str | None = None


@dataclass(frozen=True)
class UndecodedMessage:
    """A message whose files still have to go through a media worker."""

    role: Role
    parts: list[str | File]
    call: ToolCall | None = None


def convert_messages(messages: list[ChatMessage]) -> list[UndecodedMessage]:
    """Pairs each tool message with its call. Raises `ApiError`."""
    converted: list[UndecodedMessage] = []
    open_calls: dict[str, ToolCall] = {}
    for index, message in enumerate(messages):
        path = f"messages[{index}]"
        parts = _parts(message, f"{path}.content")
        if message.role == "tool":
            if message.tool_call_id is None:
                raise invalid(f"{path}.tool_call_id", "is required.", "missing_required_parameter")
            if not (call := open_calls.pop(message.tool_call_id, None)):
                raise invalid(f"{path}.tool_call_id", "answers no open call of the assistant's message before it.")
            converted.append(UndecodedMessage("tool", parts or [""], call))
            continue
        _check_answered(open_calls)
        if message.role == "assistant":
            open_calls, parts = _calls(message, path), parts or _transcript(message, path)
        elif message.content is None:
            raise invalid(f"{path}.content", "is required.", "missing_required_parameter")
        if parts or not open_calls:
            converted.append(UndecodedMessage("system" if message.role == "developer" else message.role, parts or [""]))
    _check_answered(open_calls)
    if len(files_of(converted)) > limits.CHAT_FILES:
        raise invalid("messages", f"has more than the limit of {limits.CHAT_FILES} files.")
    return converted


def files_of(messages: list[UndecodedMessage]) -> list[File]:
    return [part for message in messages for part in message.parts if isinstance(part, File)]


async def decode_messages(messages: list[UndecodedMessage], files: ChatFiles) -> tuple[Message, ...]:
    decoded = []
    for message in messages:
        parts: list[Part] = []
        for part in message.parts:
            if isinstance(part, str):
                parts.append(part)
                continue
            with for_param(part.param):
                parts += await files.decode(part)
        decoded.append(Message(message.role, parts, message.call))
    return tuple(decoded)


def _parts(message: ChatMessage, path: str) -> list[str | File]:
    if isinstance(message.content, list):
        return [_part(part, f"{path}[{index}].{part.type}") for index, part in enumerate(message.content)]
    return [message.content] if message.content else []


def _part(part: ContentPart, path: str) -> str | File:
    if isinstance(part, TextPart | RefusalPart):
        return part.text if isinstance(part, TextPart) else part.refusal
    if isinstance(part, AudioPart):
        return File("sound", _decode_base64(part.input_audio.data, f"{path}.data"), path)
    link = part.image_url if isinstance(part, ImagePart) else part.video_url
    link = DataUrl(url=link) if isinstance(link, str) else link
    if link.url[:5].lower() != "data:":
        raise invalid(f"{path}.url", "must be a data URL (data:TYPE;base64,...). The server fetches no URL.")
    data, slices = _decode_base64(link.url, f"{path}.url"), 1 if link.detail == "low" else None
    return File("picture" if isinstance(part, ImagePart) else "video", data, path, slices)


def _decode_base64(text: str, param: str) -> bytes:
    """Accepts a data URL too, and the line breaks that the `base64` command writes."""
    if text[:5].lower() == "data:":
        head, _, text = text.partition(";base64,")
        if len(head) > limits.SETTING_CHARACTERS or not text:
            raise invalid(param, "must have the form data:TYPE;base64,DATA.")
    try:
        return binascii.a2b_base64(text.replace("\n", "").replace("\r", ""), strict_mode=True)
    except ValueError:
        raise invalid(param, "is not standard, padded base64.", "invalid_base64") from None


def _calls(message: ChatMessage, path: str) -> dict[str, ToolCall]:
    calls = {}
    for index, call in enumerate(message.tool_calls):
        if call.id in calls:
            raise invalid(f"{path}.tool_calls[{index}].id", "is used twice.")
        calls[call.id] = ToolCall(call.id, call.function.name, call.function.arguments or "{}")
    return calls


def _transcript(message: ChatMessage, path: str) -> list[str | File]:
    if message.audio and message.audio.transcript is None:
        raise invalid(f"{path}.audio", "has no transcript, and the server keeps no answers. Send it as content.")
    return [message.audio.transcript] if message.audio and message.audio.transcript else []


def _check_answered(open_calls: dict[str, ToolCall]) -> None:
    if open_calls:
        raise invalid("messages", f"has no tool message right after the call {quoted(next(iter(open_calls)))}.")
