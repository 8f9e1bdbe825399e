"""What the body of a chat completion asks for."""

from dataclasses import dataclass
from typing import cast, get_args

from duplex_model.engine import Notice, Tool
from duplex_model.messages import Preset
from duplex_model.settings import MAX_ANSWER_TOKENS
from duplex_server import limits
from duplex_server.api.errors import ApiError, about, invalid
from duplex_server.api.fields import Fields
from duplex_server.api.messages import Draft, read_messages
from duplex_server.errors import quoted
from duplex_server.media.files import SPEECH_FORMATS
from duplex_server.protocols.decoding import json_object
from duplex_server.protocols.tools import read_tools

_NAMED_FIELDS = 8
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_UNSUPPORTED = {
    "logprobs": "",
    "top_logprobs": "",
    "logit_bias": "",
    "web_search_options": "",
    "moderation": "",
    "functions": " Use tools.",
    "function_call": " Use tool_choice.",
}


@dataclass(frozen=True)
class Speech:
    voice: str
    format: str
    preset: Preset


@dataclass(frozen=True)
class Asked:
    drafts: list[Draft]
    settings: dict[str, object]
    speech: Speech | None
    tools: tuple[Tool, ...]
    must_call: bool
    one_call: bool
    stops: tuple[str, ...]
    streamed: bool
    wants_usage: bool
    warnings: list[Notice]


def read_request(data: bytes) -> Asked:
    """Raises `ApiError`. Each field that is read here leaves the list of those that were ignored."""
    body, warnings = _object(data), list[Notice]()
    _refuse_unsupported(body)
    body.get("model", str)
    streamed = bool(body.get("stream", bool))
    speech = _speech(body, streamed)
    tools, must_call = _tools(body)
    asked = Asked(
        drafts=read_messages(body),
        settings=_settings(body, speech, warnings),
        speech=speech,
        tools=tools,
        must_call=must_call,
        one_call=body.get("parallel_tool_calls", bool) is False,
        stops=_stops(body, speech),
        streamed=streamed,
        wants_usage=bool(body.child("stream_options").get("include_usage", bool)) or not streamed,
        warnings=warnings,
    )
    warnings += _ignored(body)
    return asked


def _object(data: bytes) -> Fields:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ApiError(400, "invalid_json", "The body must be JSON in UTF-8.") from None
    with about("body"):
        return Fields(json_object(text))


def _refuse_unsupported(body: Fields) -> None:
    code = "unsupported_parameter"
    for name, advice in _UNSUPPORTED.items():
        if body.raw(name) or (name == "web_search_options" and body.raw(name) is not None):
            raise invalid(name, f"is not supported.{advice}", code)
    if body.get("n", int) not in (None, 1):
        raise invalid("n", "must be 1. Send a request for each answer.", code)
    if body.child("response_format").get("type", str) not in (None, "text"):
        raise invalid("response_format", "supports only the type text. Ask for JSON in the prompt.", code)


def _speech(body: Fields, streamed: bool) -> Speech | None:
    modalities = body.get("modalities", list) or []
    if any(each not in ("text", "audio") for each in modalities):
        raise invalid("modalities", "may hold only text and audio.")
    if "audio" not in modalities:
        return None
    audio = body.child("audio")
    named = isinstance(audio.raw("voice"), dict)
    voice = audio.child("voice").need("id", str) if named else audio.get("voice", str)
    speech = Speech(
        voice or "default",
        audio.choice("format", SPEECH_FORMATS, "pcm16" if streamed else "wav"),
        cast(Preset, audio.choice("preset", get_args(Preset), "assistant")),
    )
    if streamed and speech.format != "pcm16":
        raise invalid("audio.format", "must be pcm16 in a stream.")
    return speech


def _tools(body: Fields) -> tuple[tuple[Tool, ...], bool]:
    with about("tools"):
        tools = read_tools(body.get("tools", list) or [])
    if isinstance(body.raw("tool_choice"), dict):
        named = body.child("tool_choice")
        named.choice("type", ("function",), "function")
        name = named.child("function").need("name", str)
        if not (chosen := tuple(tool for tool in tools if tool.name == name)):
            raise invalid("tool_choice", f"names {quoted(name)}, which is not in tools.")
        return chosen, True
    choice = body.choice("tool_choice", ("auto", "none", "required"), "auto")
    if choice == "required" and not tools:
        raise invalid("tool_choice", "is required, but there are no tools.")
    return () if choice == "none" else tools, choice == "required"


def _settings(body: Fields, speech: Speech | None, warnings: list[Notice]) -> dict[str, object]:
    """Only what was asked for, since an engine warns of each setting that it lacks."""
    seed = body.get("seed", int)
    settings = {
        "generate_audio": True if speech else None,
        "enable_thinking": _thinking(body, warnings) or None,
        "max_turn_tokens": _token_limit(body, warnings),
        "seed": None if seed is None else seed % 2**64,
        "max_slice_nums": body.get("max_slice_nums", int),
        **{name: body.get(name, float) for name in ("temperature", "top_p", "length_penalty")},
    }
    return {name: value for name, value in settings.items() if value is not None}


def _thinking(body: Fields, warnings: list[Notice]) -> bool:
    template = body.child("chat_template_kwargs")
    thinking, effort = template.get("enable_thinking", bool), body.choice("reasoning_effort", _EFFORTS, "none")
    warnings += _ignored(template)
    return effort not in ("none", "minimal") if thinking is None else thinking


def _token_limit(body: Fields, warnings: list[Notice]) -> int | None:
    given = {name: body.get(name, int) for name in ("max_completion_tokens", "max_tokens")}
    for name, tokens in given.items():
        if tokens is None:
            continue
        if tokens < 1:
            raise invalid(name, "must be at least 1.")
        if tokens > MAX_ANSWER_TOKENS:
            warnings.append(Notice("max_tokens_lowered", f"{name} was lowered to the limit of {MAX_ANSWER_TOKENS}."))
        return min(tokens, MAX_ANSWER_TOKENS)
    return None


def _stops(body: Fields, speech: Speech | None) -> tuple[str, ...]:
    stop = body.raw("stop")
    stops = [] if stop is None else stop if isinstance(stop, list) else [stop]
    if len(stops) > limits.STOPS or not all(isinstance(s, str) and len(s) <= limits.STOP_CHARACTERS for s in stops):
        raise invalid("stop", f"must be up to {limits.STOPS} strings of up to {limits.STOP_CHARACTERS} characters.")
    if speech and any(stops):
        raise invalid("stop", "is not supported with audio, which cannot be cut at a word.", "unsupported_parameter")
    return tuple(filter(None, stops))


def _ignored(fields: Fields) -> list[Notice]:
    names = ", ".join(map(quoted, fields.ignored()[:_NAMED_FIELDS]))
    return [Notice("ignored_parameter", f"These parameters were ignored: {names}.")] if names else []
