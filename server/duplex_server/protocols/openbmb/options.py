"""Reads a call's options from OpenBMB's `session.init` and the URL."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from duplex_model.engine import CallOptions, Notice, Samples
from duplex_server import limits
from duplex_server.errors import MalformedError, quoted
from duplex_server.protocols.decoding import NOT_FINITE, Float32Stream, base64_bytes
from duplex_server.protocols.openbmb.binary import AudioFormats
from duplex_server.protocols.settings import read_settings, switch
from duplex_server.protocols.tools import read_tools

_CLIPS = ("ref_audio_base64", "tts_ref_audio_base64")
_PAYLOAD_FIELDS = {"system_prompt", "instructions", "config", "max_slice_nums", "voice", "tools", "extensions", *_CLIPS}
_SWITCHED_EXTENSIONS = ("transcripts", "playback", "pause", "resume")


@dataclass(frozen=True)
class Extensions:
    switches: Mapping[str, bool]  # those that were named
    audio: AudioFormats | None


def read_options(payload: object, url_settings: Mapping[str, str]) -> tuple[CallOptions, list[Notice]]:
    """Raises `MalformedError`."""
    fields = object_at(payload, "payload")
    voice_fields = {} if isinstance(fields.get("voice"), str) else object_at(fields.get("voice"), "payload.voice")
    unknown = [name for name in fields if name not in _PAYLOAD_FIELDS]
    unknown += [f"voice.{name}" for name in voice_fields if name not in _CLIPS]
    extensions = object_at(fields.get("extensions"), "payload.extensions")
    unknown += [f"extensions.{name}" for name in extensions if name not in ("audio", *_SWITCHED_EXTENSIONS)]
    notices = [unknown_fields("payload", unknown)] if unknown else []

    clip, speech_clip = (read_clip(voice_fields.get(name) or fields.get(name), name, notices) for name in _CLIPS)
    voice: Samples | Literal["default"] | None = clip
    if clip is None and fields.get("voice", "default") is not None:
        voice = "default"

    settings = read_settings(url_settings) | read_settings(object_at(fields.get("config"), "payload.config"))
    if fields.get("max_slice_nums") is not None:
        settings |= read_settings({"max_slice_nums": fields["max_slice_nums"]})
    return CallOptions(_prompt(fields), voice, speech_clip, settings, tools=read_tools(fields.get("tools"))), notices


def read_voice_name(payload: object) -> str | None:
    return name if isinstance(name := object_at(payload, "payload").get("voice"), str) else None


def read_extensions(payload: object) -> Extensions | None:
    """None if the caller knows nothing of extensions. Raises `MalformedError`."""
    if (given := object_at(payload, "payload").get("extensions")) is None:
        return None
    asked = object_at(given, "payload.extensions")
    audio = None
    if (given := asked.get("audio")) is not None and given is not False:
        formats = object_at(None if given is True else given, "extensions.audio")
        audio = AudioFormats.grant(formats.get("input"), formats.get("output"), formats.get("frame_ms"))
    named = (name for name in _SWITCHED_EXTENSIONS if name in asked)
    return Extensions({name: switch(asked[name], f"extensions.{name}") for name in named}, audio)


def unknown_fields(owner: str, names: list[str]) -> Notice:
    listed = ", ".join(map(quoted, names[:8]))
    return Notice("unknown_field", f"These fields of {owner} are not supported and were ignored: {listed}.")


def object_at(value: object, field: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise _invalid(f"{field} must be an object.")
    return value or {}


def _prompt(fields: Mapping[str, Any]) -> str | None:
    prompt = fields.get("system_prompt")
    if prompt is None:
        prompt = fields.get("instructions")
    if prompt is None:
        return None
    if not isinstance(prompt, str):
        raise _invalid("The system prompt must be a string.")
    if len(prompt) > limits.PROMPT_CHARACTERS:
        raise _invalid(f"The system prompt is over the limit of {limits.PROMPT_CHARACTERS} characters.")
    return prompt


def read_clip(value: object, field: str, notices: list[Notice]) -> Samples | None:
    if value is None or value == "":
        return None
    data = base64_bytes(value, field)
    if len(data) % 4 or data.startswith(b"RIFF"):
        raise _invalid(f"{field} must be mono float32 samples at 16 kHz, without a file header.")
    samples, finite = Float32Stream().feed(data)
    if not finite:
        notices.append(NOT_FINITE)
    return samples


def _invalid(message: str) -> MalformedError:
    return MalformedError("invalid_field", message)
