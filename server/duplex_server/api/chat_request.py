"""The body of POST /v1/chat/completions, and its translation into a request for the engine."""

import binascii
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from duplex_model.engine import Notice, Tool, ToolCall
from duplex_model.messages import ChatRequest, Message, Part, Preset, Role
from duplex_model.settings import MAX_ANSWER_TOKENS
from duplex_server import limits
from duplex_server.api.errors import ApiError, for_param, invalid
from duplex_server.errors import quoted
from duplex_server.events import File
from duplex_server.media.audio_codecs import FileFormat
from duplex_server.media.chat_files import ChatFiles
from duplex_server.protocols.settings import CustomVoice, Tools
from duplex_server.protocols.validation import List, OrDefault, Parser, RefusedError, WireModel
from duplex_server.protocols.wire_json import json_object

_NAMES_IN_WARNING = 8
_UNSUPPORTED = "unsupported_parameter"
_ADVICE = {"functions": " Use tools.", "function_call": " Use tool_choice."}
_UNSUPPORTED_FIELDS = ("logprobs", "top_logprobs", "logit_bias", "web_search_options", "moderation", *_ADVICE)
_STOP_LIMITS = f"up to {limits.STOPS} strings of up to {limits.STOP_CHARACTERS} characters"
_PARSER = Parser(
    {
        r"(?P<param>stop)[\[:].*": ("invalid_value", f"stop must be {_STOP_LIMITS}."),
        r"(?P<param>modalities)\[.*": ("invalid_value", "modalities may hold only text and audio."),
        r"messages:too_short": ("invalid_value", "messages needs at least one message."),
        r".*content:string_type": ("invalid_type", "{param} must be a string or a list of parts."),
        r".*(\]:missing|_url:string_type)": ("invalid_type", "{param} must be an object."),
        r".*:missing": ("missing_required_parameter", "{param} is required."),
        r".*:literal_error": ("invalid_value", "{param} is one of {choices}, and not {value}."),
        r".*_type": ("invalid_type", "{param} {problem}."),
    }
)

_Stop = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]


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


class Function(WireModel):
    name: str
    arguments: str | None = None


class MessageToolCall(WireModel):
    id: str
    function: Function


class PreviousAudio(WireModel):
    transcript: str | None = Field(default=None, description="Needed, since the server keeps no answers.")


class ChatMessage(WireModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[ContentPart] | None = None
    audio: PreviousAudio | None = Field(default=None, description="An earlier spoken answer, in place of content.")
    tool_calls: OrDefault[List[MessageToolCall]] = Field(default=[])
    tool_call_id: str | None = None


class AudioOptions(WireModel):
    voice: str | CustomVoice | None = Field(default=None, description="The name of a stored voice.")
    format: FileFormat | None = Field(default=None, description="wav by default. A stream is always pcm16.")
    preset: OrDefault[Preset] = Field(default="assistant", description="MiniCPM-o's speaking style.")


class NamedToolChoice(WireModel):
    type: OrDefault[Literal["function"]] = "function"
    function: Function


class StreamOptions(WireModel):
    include_usage: bool | None = None


class ResponseFormat(WireModel):
    type: OrDefault[str] = Field(default="text", description="Only text is supported.")


class TemplateOptions(WireModel):
    enable_thinking: bool | None = Field(default=None, description="Overrides reasoning_effort.")


class ChatCompletionRequest(WireModel):
    """Asks for one answer to a list of messages. Any other field is ignored, with a warning."""

    n: OrDefault[int] = Field(default=1, description="Only 1 is supported.")
    response_format: OrDefault[ResponseFormat] = ResponseFormat()
    model: str | None = Field(default=None, description="Any name means the server's one model.")
    stream: OrDefault[bool] = False
    stream_options: OrDefault[StreamOptions] = StreamOptions()
    modalities: OrDefault[List[Literal["audio", "text"]]] = Field(default=["text"])
    audio: AudioOptions | None = Field(default=None, validate_default=True, description="Needs the audio modality.")
    tools: Tools = ()
    tool_choice: OrDefault[Literal["auto", "none", "required"] | NamedToolChoice] = "auto"
    parallel_tool_calls: OrDefault[bool] = True
    messages: List[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(default=None, description=f"Lowered to {MAX_ANSWER_TOKENS} if above it.")
    max_tokens: int | None = Field(default=None, description="An older name for max_completion_tokens.")
    stop: OrDefault[_Stop | Annotated[List[_Stop], Field(max_length=limits.STOPS)]] = Field(
        default=[], description=f"Ends a text answer: {_STOP_LIMITS}."
    )
    reasoning_effort: OrDefault[Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]] = Field(
        default="none", description="low and above turn thinking on."
    )
    chat_template_kwargs: OrDefault[TemplateOptions] = TemplateOptions()
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    length_penalty: float | None = None
    max_slice_nums: int | None = Field(default=None, description="The most slices that an image is cut into.")

    @field_validator("audio", mode="before")
    @classmethod
    def _only_with_audio_modality(cls, value: object, info: ValidationInfo) -> object:
        return ({} if value is None else value) if "audio" in info.data.get("modalities", ()) else None


@dataclass(frozen=True)
class UndecodedMessage:
    """A message whose files still have to go through a media worker."""

    role: Role
    parts: list[str | File]
    call: ToolCall | None = None


@dataclass(frozen=True)
class ParsedChat:
    """A checked request. `request` lacks the messages and the voice, which need a worker and the disk."""

    request: ChatRequest
    messages: list[UndecodedMessage]
    voice: str | None  # None for a text answer
    audio_format: FileFormat
    parallel_tool_calls: bool
    stops: tuple[str, ...]
    include_usage: bool
    warnings: list[Notice]


def parse_chat(data: bytes) -> ParsedChat:
    """Raises `ApiError`."""
    fields = _decode(data)
    for name in _UNSUPPORTED_FIELDS:
        if fields.get(name) or (name == "web_search_options" and fields.get(name) is not None):
            raise invalid(name, f"is not supported.{_ADVICE.get(name, '')}", _UNSUPPORTED)
    if not isinstance(fields.get("tools"), list | None):
        raise invalid("tools", "must be a list.", "invalid_type")
    try:
        body = _PARSER.parse(ChatCompletionRequest, fields)
    except RefusedError as error:
        message = str(error) if error.param else f"tools: {error}"  # only their validator names no field
        raise ApiError(400, error.notice.code, message, error.param or "tools") from None
    if body.n != 1:
        raise invalid("n", "must be 1. Send a request for each answer.", _UNSUPPORTED)
    if body.response_format.type != "text":
        raise invalid("response_format", "supports only the type text. Ask for JSON in the prompt.", _UNSUPPORTED)
    audio = body.audio or AudioOptions()
    if body.stream and audio.format not in (None, "pcm16"):
        raise invalid("audio.format", "must be pcm16 in a stream.")
    stops = tuple(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop))
    if body.audio and stops:
        raise invalid("stop", "is not supported with audio, which cannot be cut at a word.", _UNSUPPORTED)
    tools, must_call = _chosen_tools(body)
    warnings = _ignored(body.chat_template_kwargs.model_extra, "chat_template_kwargs.")
    settings = _settings(body, warnings)
    used = ChatCompletionRequest.model_fields.keys() - (() if body.audio else {"audio"})
    voice = audio.voice.id if isinstance(audio.voice, CustomVoice) else audio.voice
    return ParsedChat(
        request=ChatRequest((), settings, body.stream, preset=audio.preset, tools=tools, must_call=must_call),
        messages=_convert_messages(body.messages),
        voice=(voice or "default") if body.audio else None,
        audio_format=audio.format or "wav",
        parallel_tool_calls=body.parallel_tool_calls,
        stops=stops,
        include_usage=body.stream_options.include_usage or not body.stream,
        warnings=warnings + _ignored({name: value for name, value in fields.items() if name not in used}),
    )


def _decode(data: bytes) -> dict[str, Any]:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ApiError(400, "invalid_json", "The body must be JSON in UTF-8.") from None
    with for_param("body"):
        return json_object(text)


def _chosen_tools(body: ChatCompletionRequest) -> tuple[tuple[Tool, ...], bool]:
    """The tools that the model may call, and whether it must call one."""
    choice = body.tool_choice
    if isinstance(choice, NamedToolChoice):
        if not (chosen := tuple(tool for tool in body.tools if tool.name == choice.function.name)):
            raise invalid("tool_choice", f"names {quoted(choice.function.name)}, which is not in tools.")
        return chosen, True
    if choice == "required" and not body.tools:
        raise invalid("tool_choice", "is required, but there are no tools.")
    return () if choice == "none" else body.tools, choice == "required"


def _settings(body: ChatCompletionRequest, warnings: list[Notice]) -> dict[str, object]:
    """Only the settings that the request gives, since an engine warns of each one that it lacks."""
    name = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    tokens: int | None = getattr(body, name)
    if tokens is not None and tokens < 1:
        raise invalid(name, "must be at least 1.")
    if tokens and tokens > MAX_ANSWER_TOKENS:
        warnings.append(Notice("max_tokens_lowered", f"{name} was lowered to the limit of {MAX_ANSWER_TOKENS}."))
    if (thinking := body.chat_template_kwargs.enable_thinking) is None:
        thinking = body.reasoning_effort not in ("none", "minimal")
    settings = {
        "generate_audio": True if body.audio else None,
        "enable_thinking": thinking or None,
        "max_turn_tokens": tokens and min(tokens, MAX_ANSWER_TOKENS),
        "seed": body.seed and body.seed % 2**64,
        **{name: getattr(body, name) for name in ("max_slice_nums", "temperature", "top_p", "length_penalty")},
    }
    return {name: value for name, value in settings.items() if value is not None}


def _ignored(fields: dict[str, Any] | None, prefix: str = "") -> list[Notice]:
    """A field that asks for nothing, such as a penalty of 0, gets no warning."""
    names = [quoted(prefix + name) for name, value in (fields or {}).items() if value][:_NAMES_IN_WARNING]
    return [Notice("ignored_parameter", f"These parameters were ignored: {', '.join(names)}.")] if names else []


def _convert_messages(messages: list[ChatMessage]) -> list[UndecodedMessage]:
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
        return File("audio", _decode_base64(part.input_audio.data, f"{path}.data"), path)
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
