"""The OpenBMB protocol's `mode=chat`: a list of messages in, and one answer out."""

import time

import numpy as np

from duplex_model.engine import NoReply, Notice, Samples, Usage
from duplex_model.messages import ChatRequest, Finished, Part, Piece, Role
from duplex_server.errors import MalformedError
from duplex_server.events import ChatInput, File, Request
from duplex_server.protocols.openbmb import messages
from duplex_server.protocols.openbmb.media import decode_clip, encode_samples, unknown_fields
from duplex_server.protocols.openbmb.messages import PARSER, ChatAppend, MediaPart, TextPart
from duplex_server.protocols.settings import translate_settings
from duplex_server.protocols.wire_json import Json, base64_bytes, usage_object

_FILE_SIGNATURES = (b"RIFF", b"ID3", b"OggS", b"fLaC", b"\x1aE\xdf\xa3")


class ChatMode:
    def __init__(self) -> None:
        self._answers = 0
        self._streams = True
        self._open = False
        self._text: list[str] = []
        self._audio: list[Samples] = []

    def decode(self, fields: object) -> list[Request]:
        names = fields if isinstance(fields, dict) else ()
        notices = unknown_fields("input", (name for name in names if name not in messages.ChatInput.model_fields))
        try:
            chat = _chat_input(PARSER.parse(ChatAppend, {"type": "input.append", "input": fields}).input, notices)
        except MalformedError as error:
            chat = ChatInput([], ChatRequest(()), refusal=str(error))
        if not self._open:
            self._open, self._streams = True, chat.request.streamed
        return [*notices, chat]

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
                events.append({"type": "response.output.delta", "kind": "audio", "audio": encode_samples(piece.audio)})
            else:
                self._audio.append(piece.audio)
        return events

    def _done(self, end: Finished | NoReply) -> Json:
        reason = "stopped" if isinstance(end, NoReply) else "turn_end" if end.whole else "length"
        usage = usage_object(Usage() if isinstance(end, NoReply) else end.usage)
        done = {"type": "response.done", "text": "".join(self._text), "reason": reason, "response": {"usage": usage}}
        if self._audio:
            done["audio"] = encode_samples(np.concatenate(self._audio))
        self._answers, self._open, self._text, self._audio = self._answers + 1, False, [], []
        return done


def _chat_input(chat: messages.ChatInput, notices: list[Notice]) -> ChatInput:
    given = {
        "generate_audio": chat.tts.enabled,
        "enable_thinking": chat.enable_thinking or None,
        "max_slice_nums": chat.image.max_slice_nums,
    }
    settings = chat.generation | translate_settings({name: value for name, value in given.items() if value is not None})
    voice = decode_clip(chat.tts.ref_audio_data, "input.tts.ref_audio_data", notices)
    parts: list[tuple[Role, list[Part | File]]] = [
        (each.role, [each.content] if isinstance(each.content, str) else [_part(p, notices) for p in each.content])
        for each in chat.messages
    ]
    return ChatInput(parts, ChatRequest((), settings, chat.streaming, voice, chat.tts.preset))


def _part(part: TextPart | MediaPart, notices: list[Notice]) -> Part | File:
    if isinstance(part, TextPart):
        return part.text
    data = base64_bytes(part.data, field := f"The data of a part of type {part.type}")
    if part.type != "audio" or part.format or data.startswith(_FILE_SIGNATURES) or data[4:8] == b"ftyp":
        return File("audio" if part.type == "audio" else "picture" if part.type == "image" else "video", data)
    if part.sample_rate not in (None, 16_000):
        raise MalformedError("invalid_field", "Bare samples must be at 16 kHz. Send a file for any other rate.")
    samples = decode_clip(part.data, field, notices)
    assert samples is not None
    return samples
