"""The OpenBMB protocol's `mode=chat`: a list of messages in, and one answer out."""

import binascii
import time
from typing import Any, get_args

import numpy as np

from duplex_model.engine import NoReply, Notice, Samples, Usage
from duplex_model.messages import ChatRequest, Finished, Part, Piece, Preset, Role
from duplex_server.errors import MalformedError, quoted
from duplex_server.events import Ask, File, Request
from duplex_server.protocols.decoding import base64_bytes
from duplex_server.protocols.openbmb.deltas import Json, usage_object
from duplex_server.protocols.openbmb.options import object_at, read_clip, unknown_fields
from duplex_server.protocols.settings import read_settings, switch

# The last two are the official server's. Here the messages themselves decide what they would.
_FIELDS = {"messages", "streaming", "generation", "tts", "image", "enable_thinking", "omni_mode", "use_tts_template"}
_FILE_STARTS = (b"RIFF", b"ID3", b"OggS", b"fLaC", b"\x1aE\xdf\xa3")


class ChatMode:
    def __init__(self) -> None:
        self._answers = 0
        self._streams = True
        self._open = False
        self._text: list[str] = []
        self._audio: list[Samples] = []

    def decode(self, fields: object) -> list[Request]:
        notices: list[Notice] = []
        try:
            ask = _ask(object_at(fields, "input"), notices)
        except MalformedError as error:
            ask = Ask([], ChatRequest(()), refusal=str(error))
        if not self._open:
            self._open, self._streams = True, ask.request.streamed
        return [*notices, ask]

    def encode(self, event: Piece | Finished | NoReply, session_id: str | None) -> list[Json]:
        common = {
            "session_id": session_id,
            "response_id": f"{session_id}-{self._answers + 1}",
            "server_send_ts": time.time(),
        }
        return [common | each for each in (self._piece(event) if isinstance(event, Piece) else [self._done(event)])]

    def _piece(self, piece: Piece) -> list[Json]:
        events: list[Json] = [{"type": "response.thought.delta", "thought": piece.thought}] if piece.thought else []
        self._text.append(piece.text)
        if self._streams and piece.text:
            events.append({"type": "response.output.delta", "kind": "text", "text": piece.text})
        if piece.audio is not None and len(piece.audio):
            if self._streams:
                events.append({"type": "response.output.delta", "kind": "audio", "audio": _encoded(piece.audio)})
            else:
                self._audio.append(piece.audio)
        return events

    def _done(self, end: Finished | NoReply) -> Json:
        reason = "stopped" if isinstance(end, NoReply) else "turn_end" if end.whole else "length"
        usage = usage_object(Usage() if isinstance(end, NoReply) else end.usage)
        done = {"type": "response.done", "text": "".join(self._text), "reason": reason, "response": {"usage": usage}}
        if self._audio:
            done["audio"] = _encoded(np.concatenate(self._audio))
        self._answers, self._open, self._text, self._audio = self._answers + 1, False, [], []
        return done


def _ask(fields: dict[str, Any], notices: list[Notice]) -> Ask:
    if unknown := [name for name in fields if name not in _FIELDS]:
        notices.append(unknown_fields("input", unknown))
    if not (isinstance(messages := fields.get("messages"), list) and messages):
        raise _invalid("input.messages must be a list of at least one message.")
    tts, generation = object_at(fields.get("tts"), "input.tts"), object_at(fields.get("generation"), "input.generation")
    settings = read_settings(generation)
    given = {
        "generate_audio": tts.get("enabled"),
        "enable_thinking": fields.get("enable_thinking") or None,
        "max_slice_nums": object_at(fields.get("image"), "input.image").get("max_slice_nums"),
    }
    settings |= read_settings({name: value for name, value in given.items() if value is not None})
    if (preset := tts.get("preset", "assistant")) not in get_args(Preset):
        raise _invalid(f"input.tts.preset is one of {', '.join(get_args(Preset))}, not {quoted(preset)}.")
    voice = read_clip(tts.get("ref_audio_data"), "input.tts.ref_audio_data", notices)
    request = ChatRequest((), settings, switch(fields.get("streaming", True), "input.streaming"), voice, preset)
    return Ask([_message(object_at(each, "A message"), notices) for each in messages], request)


def _message(fields: dict[str, Any], notices: list[Notice]) -> tuple[Role, list[Part | File]]:
    role, content = fields.get("role"), fields.get("content")
    if role not in ("system", "user", "assistant"):
        raise _invalid(f"A message's role is system, user or assistant, not {quoted(role)}.")
    if not isinstance(content, str | list):
        raise _invalid("A message's content is a string or a list of parts.")
    return role, [content] if isinstance(content, str) else [_part(object_at(p, "A part"), notices) for p in content]


def _part(fields: dict[str, Any], notices: list[Notice]) -> Part | File:
    match fields:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image" | "video" | "audio" as kind, "data": str(encoded)} if encoded:
            data = base64_bytes(encoded, f"The data of a part of type {kind}")
            if kind != "audio" or fields.get("format") or data.startswith(_FILE_STARTS) or data[4:8] == b"ftyp":
                return File("sound" if kind == "audio" else "picture" if kind == "image" else "video", data)
            if fields.get("sample_rate") not in (None, 16_000):
                raise _invalid("Bare samples must be at 16 kHz. Send a file for any other rate.")
            samples = read_clip(encoded, "The data of a part of type audio", notices)
            assert samples is not None
            return samples
    raise _invalid('A part is {"type": "text", "text": ...}, or has the type image, audio or video and base64 data.')


def _encoded(samples: Samples) -> str:
    return binascii.b2a_base64(samples.astype("<f4", copy=False).tobytes(), newline=False).decode()


def _invalid(message: str) -> MalformedError:
    return MalformedError("invalid_field", message)
