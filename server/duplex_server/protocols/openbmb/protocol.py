"""The OpenBMB Realtime protocol, as docs/protocol.md describes it."""

import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import NamedTuple

import orjson

from duplex_model.engine import OUTPUT_RATE, CallOptions, Calls, Heard, NoReply, Notice, Transcript
from duplex_model.messages import Finished, Piece
from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError, MalformedError, quoted
from duplex_server.events import (
    Acknowledge,
    Admitted,
    Answer,
    Duck,
    Ended,
    Event,
    Flush,
    HangUp,
    Message,
    Pause,
    Queued,
    Request,
    Resumed,
    Start,
    Started,
    public_facts,
    queue_fields,
)
from duplex_server.protocols.decoding import json_object
from duplex_server.protocols.openbmb.binary import BinaryMedia
from duplex_server.protocols.openbmb.chat import ChatMode
from duplex_server.protocols.openbmb.control import (
    REPLY_NUMBERS,
    UNNUMBERED,
    decode_control,
    encode_pause,
    encode_playback,
)
from duplex_server.protocols.openbmb.deltas import Json, deltas_of, usage_object
from duplex_server.protocols.openbmb.input import JsonMedia, read_text
from duplex_server.protocols.openbmb.options import Extensions, read_extensions, read_options, read_voice_name
from duplex_server.protocols.openbmb.tools import ToolEvents
from duplex_server.protocols.settings import switch

SUBPROTOCOL = "map.realtime"

_MODES = ("audio", "video", "half_duplex", "chat")
_CLOSE_CHARACTERS = 1024
_ADAPTER_PARAMETERS = ("mode", "model", "transcripts", "resume")


class _Goodbye(NamedTuple):
    reason: str
    close_code: int
    error_code: str | None = None
    error_type: str = "invalid_request_error"


_GOODBYES = {
    Cause.HUNG_UP: _Goodbye("user_stop", 1000),
    Cause.DISCONNECTED: _Goodbye("client_closed", 1000),
    Cause.SHUTDOWN: _Goodbye("server_shutdown", 1001),
    Cause.UNAUTHORISED: _Goodbye("backend_error", 1008, "unauthorized"),
    Cause.FORBIDDEN: _Goodbye("backend_error", 1008, "forbidden"),
    Cause.KEY_LIMIT: _Goodbye("backend_error", 1013, "key_limit"),
    Cause.TOO_FAST: _Goodbye("backend_error", 1008, "too_many_events"),
    Cause.IDLE: _Goodbye("timeout", 1008, "idle_timeout"),
    Cause.TOO_LONG: _Goodbye("timeout", 1008, "call_timeout"),
    Cause.ENGINE_LOST: _Goodbye("backend_error", 1012, "engine_restarting", "server_error"),
    Cause.NOT_READY: _Goodbye("backend_error", 1013, "not_ready", "server_error"),
    Cause.FULL: _Goodbye("backend_error", 1013, "queue_full", "server_error"),
    Cause.UNSUPPORTED_MODE: _Goodbye("backend_error", 1008, "unsupported_mode"),
    Cause.BAD_REQUEST: _Goodbye("backend_error", 1008, "invalid_request"),
    Cause.TOO_LARGE: _Goodbye("backend_error", 1009, "message_too_large"),
    Cause.NEVER_STARTED: _Goodbye("timeout", 1008, "init_timeout"),
    Cause.STALLED: _Goodbye("timeout", 1008, "slow_reader"),
    Cause.PAUSED_TOO_LONG: _Goodbye("timeout", 1008, "pause_timeout"),
    Cause.RESUME_FAILED: _Goodbye("backend_error", 1008, "resume_failed"),
    Cause.FAULT: _Goodbye("backend_error", 1011, "session_failed", "server_error"),
}


class OpenBMBProtocol:
    starts_promptly = True

    def __init__(self, query: Mapping[str, str]) -> None:
        self._mode = query.get("mode", "video")
        self._url_settings = {name: value for name, value in query.items() if name not in _ADAPTER_PARAMETERS}
        self._url_transcripts = query.get("transcripts")
        self._sdk_transcripts = False
        self._extensions: Extensions | None = None
        self._binary: BinaryMedia | None = None  # from the call's start, if it was asked for
        self._chat, self._tools = ChatMode(), ToolEvents()
        self._input = self._chat if self._mode == "chat" else JsonMedia()
        self._sent = self._received = self._latest_reply = 0
        self._session_id: str | None = None
        self._ticket = ""
        self._recording = False

    def check_url(self) -> None:
        if self._mode not in _MODES:
            raise EndOfCallError(
                Cause.UNSUPPORTED_MODE,
                f"Mode {quoted(self._mode)} is not supported. Use one of {', '.join(_MODES)}.",
            )

    def close_code(self, cause: Cause) -> int:
        return _GOODBYES[cause].close_code

    def hangs_up(self, message: str | bytes) -> bool:
        with suppress(MalformedError):
            return len(message) < _CLOSE_CHARACTERS and json_object(message).get("type") == "session.close"
        return False

    def decode(self, message: str | bytes) -> Iterator[Request]:
        try:
            if self._binary and isinstance(message, bytes):
                yield from self._binary.decode(message, self._is_new)
                return
            event = json_object(message)
            if event.get("type") not in UNNUMBERED and not self._is_new(event.get("seq")):
                return
            match event.get("type"):
                case "input.append":
                    yield from self._input.decode(event.get("input"))
                case "input.standalone":
                    yield read_text(event.get("contents"))
                case "input.tool_result":
                    yield from self._tools.decode(event)
                case "session.init":
                    yield from self._init(event.get("payload"))
                case "session.close":
                    reason = event.get("reason")
                    yield HangUp(reason[: limits.NAME_CHARACTERS] if isinstance(reason, str) else "")
                case other:
                    control = decode_control(event, self._latest_reply)
                    yield control or Notice("unknown_event", f"An event of type {quoted(other)} was ignored.")
        except MalformedError as error:
            yield error.notice

    def encode(self, event: Event) -> list[Message]:
        match event:
            case Answer():
                return self._answer(event)
            case Acknowledge():
                return [Message(_text({"type": "session.ack", "seq": self._received}))]
            case Resumed(token):
                return [Message(_text({"type": "session.resumed", "last_seq": self._received, "resume_token": token}))]
            case Transcript():
                events = self._transcripts(event)
            case Duck() | Flush() | Heard():
                events = [encode_playback(event, self._session_id)] if self._has("playback") else []
            case Calls():
                events = self._tools.encode(event)
            case Piece() | Finished() | NoReply() if self._mode == "chat":
                events = self._chat.encode(event, self._session_id)
            case Pause():
                events = [encode_pause(event)]
            case Notice(code, message):
                events = [{"type": "session.warning", "code": code, "message": message}]
            case Queued():
                kind, self._ticket = "queue_update" if self._ticket else "queued", self._ticket or secrets.token_hex(8)
                events = [{"type": f"session.{kind}", **queue_fields(event), "ticket_id": self._ticket}]
            case Admitted():
                self._recording = event.recording and self._mode != "chat"
                events = [{"type": "session.queue_done"}]
            case Started():
                events = [self._created(event)]
            case Ended():
                events = self._goodbye(event)
            case _:
                events = []
        return [self._numbered(each) for each in events]

    def _has(self, extension: str) -> bool:
        return self._extensions is not None and self._extensions.switches.get(extension, False)

    def _is_new(self, seq: object) -> bool:
        if not self._has("resume") or type(seq) is not int or not seq:
            return True
        new, self._received = seq > self._received, max(seq, self._received)
        return new

    def _numbered(self, event: Json, speech_s: float = 0) -> Message:
        self._sent += 1
        return Message(_text(event | {"seq": self._sent} if self._has("resume") else event), self._sent, speech_s)

    def _init(self, payload: object) -> list[Request]:
        if self._session_id is not None:
            return [Start(CallOptions())]  # a call keeps its first options, whatever these are
        try:
            options, notices = read_options(payload, self._url_settings)
            self._extensions = None if self._mode == "chat" else read_extensions(payload)
            self._sdk_transcripts = switch(self._url_transcripts, "transcripts")
        except MalformedError as error:
            raise EndOfCallError(Cause.BAD_REQUEST, str(error)) from None
        transcripts = self._sdk_transcripts or self._has("transcripts")
        options = replace(options, half_duplex=self._mode == "half_duplex")
        steered = self._has("playback")
        start = Start(options, self._mode == "video", transcripts, steered, steered, self._has("resume"))
        return [replace(start, voice_name=read_voice_name(payload), chats=self._mode == "chat"), *notices]

    def _created(self, started: Started) -> Json:
        self._session_id = started.call_id
        created: Json = {
            "type": "session.created",
            "session_id": started.call_id,
            "mode": "turn_based" if self._mode in ("half_duplex", "chat") else "full_duplex",
            "metrics": {},
            "usage": usage_object(started.usage),
            "engine": public_facts(started.engine),
        }
        if asked := self._extensions:
            transcripts = self._has("transcripts") and started.engine.transcripts
            created["extensions"] = {**asked.switches, "transcripts": transcripts}
            if asked.audio:
                created["extensions"]["audio"] = asdict(asked.audio)
                self._binary = BinaryMedia(asked.audio)
        if self._recording:
            created["recording"] = True
        if started.resume_token:
            created["resume_token"] = started.resume_token
        return created

    def _answer(self, answer: Answer) -> list[Message]:
        chunk, frames = answer.chunk, []
        self._latest_reply = answer.reply or self._latest_reply
        if self._binary and chunk:
            frames = self._binary.encode(chunk, chunk.reply % REPLY_NUMBERS, self._sent + 1)
            self._sent += len(frames)
            answer = answer.with_chunk(chunk := replace(chunk, audio=None))
        if chunk and chunk.audio is None and not (answer.unit or chunk.text or chunk.last):
            return frames  # deltas for such small pieces would take as much of the line as their sound
        deltas = deltas_of(answer, self._session_id, numbered=bool(self._binary) or self._has("playback"))
        speech_s = 0 if chunk is None or chunk.audio is None else len(chunk.audio) / OUTPUT_RATE
        return frames + [self._numbered(delta, speech_s if delta["kind"] == "audio" else 0) for delta in deltas]

    def _transcripts(self, transcript: Transcript) -> list[Json]:
        item = {"item_id": f"{self._session_id}-input-{transcript.turn}", "text": transcript.text}
        events: list[Json] = []
        if not transcript.text:
            return events
        if self._has("transcripts"):
            events.append({"type": "input.transcript", **item, "final": True})
        if self._sdk_transcripts:
            events.append({"type": "user.transcript", **item})
        return events

    def _goodbye(self, ended: Ended) -> list[Json]:
        goodbye = _GOODBYES[ended.cause]
        closed = {
            "type": "session.closed",
            "session_id": self._session_id,
            "reason": ended.message if ended.cause is Cause.HUNG_UP and ended.message else goodbye.reason,
            "usage": usage_object(ended.usage),
        }
        if goodbye.error_code is None:
            return [closed]
        error: Json = {"code": goodbye.error_code, "message": ended.message, "type": goodbye.error_type}
        if ended.retry_after_s:
            error["retry_after_s"] = ended.retry_after_s
        return [{"type": "error", "error": error}, closed]


def _text(event: Json) -> str:
    return orjson.dumps(event).decode()
