"""Maps the OpenBMB Realtime protocol's messages to a session's requests and events."""

import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import dropwhile
from typing import Literal

import orjson

from duplex_model import engine
from duplex_model.engine import CallOptions, Notice
from duplex_model.history import History, reply_item, turn_item
from duplex_model.messages import Finished, Piece
from duplex_server import events, limits
from duplex_server.errors import Cause, EndOfCallError, MalformedError, quoted
from duplex_server.events import Message, Request, public_facts, queue_fields
from duplex_server.protocols.close_codes import OPENBMB
from duplex_server.protocols.openbmb import messages
from duplex_server.protocols.openbmb.chat import ChatMode
from duplex_server.protocols.openbmb.media import BinaryMedia, JsonMedia, decode_clip, encode_deltas, unknown_fields
from duplex_server.protocols.openbmb.messages import PARSER, REPLY_NUMBERS
from duplex_server.protocols.settings import parse_switch, translate_settings
from duplex_server.protocols.validation import by_type
from duplex_server.protocols.wire_json import Json, json_object, usage_object

SUBPROTOCOL = "map.realtime"

_MODES = ("audio", "video", "half_duplex", "chat")
_CLOSE_CHARACTERS = 1024
_PROTOCOL_PARAMETERS = ("mode", "model", "agent", "transcripts", "resume")  # any other URL parameter is a setting
_MODELS = by_type(messages.CLIENT_MESSAGES)
_NO_EXTENSIONS = messages.Extensions()  # of a client that sent no `extensions`
_UNNUMBERED = ("session.ack", "session.resume")
_ASKED = 1  # the number of a client's own request for a reply. A tool's result has 0
_NO_REPLY = Notice("no_reply", "response.create gets no reply: one is already under way, or the model said nothing.")


class OpenBMBProtocol:
    name: Literal["openbmb"] = "openbmb"
    starts_promptly = True

    def __init__(self, query: Mapping[str, str]) -> None:
        self._mode = query.get("mode", "video")
        self._url_settings = {name: value for name, value in query.items() if name not in _PROTOCOL_PARAMETERS}
        self._url_transcripts = query.get("transcripts")
        self._sdk_transcripts = False
        self._extensions = _NO_EXTENSIONS
        self._binary: BinaryMedia | None = None  # from the call's start, if it was asked for
        self._open_calls: dict[str, engine.ToolCall] = {}  # that still accept a result
        self._chat = ChatMode()
        self._input = self._chat if self._mode == "chat" else JsonMedia()
        self._sent = self._received = self._latest_reply = self._placed_reply = self._texts = 0
        self._history = History()
        self._session_id: str | None = None
        self._ticket = ""
        self._recording = False

    def attach(self, history: History, preset: events.Preset) -> None:
        """Its clients only add to the end, which the session does for them."""
        self._history = history

    def check_url(self) -> None:
        if self._mode not in _MODES:
            problem = f"Mode {quoted(self._mode)} is not supported. Use one of {', '.join(_MODES)}."
            raise EndOfCallError(Cause.UNSUPPORTED_MODE, problem)

    def close_code(self, cause: Cause) -> int:
        return OPENBMB[cause].close_code

    def hangs_up(self, message: str | bytes) -> bool:
        with suppress(MalformedError):
            return len(message) < _CLOSE_CHARACTERS and json_object(message).get("type") == "session.close"
        return False

    def start_now(self) -> list[Request]:
        return []

    def decode(self, message: str | bytes) -> Iterator[Request]:
        try:
            if self._binary and isinstance(message, bytes):
                yield from self._binary.decode(message, self._is_new)
                return
            event = json_object(message)
            kind = event.get("type")
            if kind not in _UNNUMBERED and not self._is_new(event.get("seq")):
                return
            if kind == "input.append":
                yield from self._input.decode(event.get("input"))
            elif kind == "session.init":
                yield from self._init(event)
            else:
                yield from self._control(event)
        except MalformedError as error:
            yield error.notice

    def encode(self, event: events.Event) -> list[Message]:
        match event:
            case events.Answer():
                return self._answer(event)
            case events.Acknowledge():
                return [Message(_text({"type": "session.ack", "seq": self._received}))]
            case events.Resumed(token):
                return [Message(_text({"type": "session.resumed", "last_seq": self._received, "resume_token": token}))]
            case engine.Transcript():
                outgoing = self._transcripts(event) if event.text else []
            case events.Duck() | events.Flush() | engine.Heard():
                wanted = self._extensions.playback or (self._extensions.transcripts and isinstance(event, engine.Heard))
                outgoing = [self._playback(event)] if wanted else []
            case events.Lead(reply, lead_ms):
                lead = {"reply": reply % REPLY_NUMBERS, "lead_ms": lead_ms, "server_send_ts": time.time()}
                outgoing = [{"type": "playback.lead", **lead}]
            case engine.Calls():
                outgoing = self._tool_calls(event)
            case Piece() | Finished() | engine.NoReply() if self._mode == "chat":
                outgoing = self._chat.encode(event, self._session_id)
            case engine.NoReply(number) if number == _ASKED:
                return self.encode(_NO_REPLY)
            case events.Pause(paused=True):
                outgoing = [{"type": "session.paused", "timeout_s": limits.PAUSE_TIMEOUT_S}]
            case events.Pause():
                outgoing = [{"type": "session.unpaused"}]
            case Notice(code, message):
                outgoing = [{"type": "session.warning", "code": code, "message": message}]
            case events.Queued():
                kind, self._ticket = "queue_update" if self._ticket else "queued", self._ticket or secrets.token_hex(8)
                outgoing = [{"type": f"session.{kind}", **queue_fields(event), "ticket_id": self._ticket}]
            case events.Admitted():
                self._recording = event.recording and self._mode != "chat"
                outgoing = [{"type": "session.queue_done"}]
            case events.Started():
                outgoing = [self._created(event)]
            case events.Ended():
                outgoing = self._closing_events(event)
            case _:
                outgoing = []
        return [self._numbered(each) for each in outgoing]

    def _control(self, event: Json) -> list[Request]:
        model = _MODELS.get(kind) if isinstance(kind := event.get("type"), str) else None
        self._texts += model is messages.InputStandalone  # as the client counts them, valid or not
        match message := model and PARSER.parse(model, event):
            case messages.PlaybackAck():
                return [events.Played(self._reply_id(message.reply), message.played_ms / 1000)]
            case messages.SessionAck():
                return [events.Acknowledged(int(message.seq))]
            case messages.ResponseCancel(reply=reply, played_ms=played_ms):
                return [events.Cancel(None if reply is None else self._reply_id(reply), played_ms and played_ms / 1000)]
            case messages.InputStandalone():
                return [engine.Text(message.contents)]
            case messages.ResponseCreate():
                return [engine.Respond(message.instructions, _ASKED)]
            case messages.InputStalled():
                return [engine.AudioStalled()]
            case messages.InputLost():
                return [events.AudioLost()]
            case messages.InputToolResult(tool_call_id=call_id):
                if call_id not in self._open_calls:
                    return [Notice("unknown_tool_call", messages.UNKNOWN_TOOL_CALL.format(value=quoted(call_id)))]
                return [engine.Note("tool", message.contents, self._open_calls.pop(call_id)), engine.Respond()]
            case messages.SessionPause() | messages.SessionUnpause():
                return [events.Pause(message.type == "session.pause")]
            case messages.SessionResume():
                return [events.Resume(message.session_id, message.resume_token, int(message.last_seq))]
            case messages.SessionClose(reason=reason):
                return [events.HangUp(reason[: limits.NAME_CHARACTERS] if isinstance(reason, str) else "")]
        return [Notice("unknown_event", f"An event of type {quoted(kind)} was ignored.")]

    def _reply_id(self, number: float) -> int:
        """The latest reply that has this number on the wire."""
        return self._latest_reply - (self._latest_reply - int(number)) % REPLY_NUMBERS

    def _is_new(self, seq: object) -> bool:
        if not self._extensions.resume or type(seq) is not int or not seq:
            return True
        new, self._received = seq > self._received, max(seq, self._received)
        return new

    def _numbered(self, event: Json, speech_s: float = 0) -> Message:
        self._sent += 1
        return Message(_text(event | {"seq": self._sent} if self._extensions.resume else event), self._sent, speech_s)

    def _init(self, event: Json) -> list[Request]:
        if self._session_id is not None:
            return [events.Start(CallOptions())]  # a call keeps its first options, whatever these are
        try:
            payload = PARSER.parse(messages.SessionInit, event).payload
            options, notices = _call_options(payload, self._url_settings)
            self._sdk_transcripts = parse_switch(self._url_transcripts, "transcripts")
            if payload.history and self._mode == "chat":
                raise MalformedError("invalid_field", "With mode=chat, give the history in each chat's messages.")
        except MalformedError as error:
            raise EndOfCallError(Cause.BAD_REQUEST, str(error)) from None
        if payload.extensions and self._mode != "chat":
            self._extensions = payload.extensions
        start = events.Start(
            replace(options, half_duplex=self._mode == "half_duplex"),
            video=self._mode == "video",
            transcripts=self._sdk_transcripts or self._extensions.transcripts,
            flushes=self._extensions.playback,
            ducks=self._extensions.playback,
            leads=self._extensions.lead,
            resumable=self._extensions.resume,
            voice_name=payload.voice if isinstance(payload.voice, str) else None,
            chats=self._mode == "chat",
        )
        return [start, *notices, *(engine.Note(message.role, message.content) for message in payload.history)]

    def _created(self, started: events.Started) -> Json:
        self._session_id = started.call_id
        created: Json = {
            "type": "session.created",
            "session_id": started.call_id,
            "mode": "turn_based" if self._mode in ("half_duplex", "chat") else "full_duplex",
            "metrics": {},
            "usage": usage_object(started.usage),
            "engine": public_facts(started.engine),
        }
        if (requested := self._extensions) is not _NO_EXTENSIONS:
            granted = requested.model_dump(include={"playback", "lead", "pause", "resume"}, exclude_unset=True)
            created["extensions"] = granted | {"transcripts": requested.transcripts and started.engine.transcripts}
            if requested.audio:
                formats = messages.AudioFormats() if requested.audio is True else requested.audio
                created["extensions"]["audio"], self._binary = formats.model_dump(), BinaryMedia(formats)
        if self._recording:
            created["recording"] = True
        if started.resume_token:
            created["resume_token"] = started.resume_token
        return created

    def _answer(self, answer: events.Answer) -> list[Message]:
        chunk, frames = answer.chunk, []
        self._latest_reply = answer.reply or self._latest_reply
        if self._binary and chunk:
            frames = self._binary.encode(chunk, chunk.reply % REPLY_NUMBERS, self._sent + 1)
            self._sent += len(frames)
            answer = answer.with_chunk(chunk := replace(chunk, audio=None))
        if chunk and chunk.audio is None and not (answer.unit or chunk.text or chunk.last):
            return frames  # a delta for each small chunk would use as much bandwidth as its audio
        deltas = encode_deltas(answer, self._session_id, numbered=bool(self._binary) or self._extensions.playback)
        if self._extensions.transcripts and chunk and chunk.text and chunk.reply > self._placed_reply:
            self._placed_reply, deltas[0]["before"] = chunk.reply, self._followers(reply_item(chunk.reply))
        speech_s = 0 if chunk is None or chunk.audio is None else len(chunk.audio) / engine.OUTPUT_RATE
        return frames + [self._numbered(delta, speech_s if delta["kind"] == "audio" else 0) for delta in deltas]

    def _playback(self, event: events.Duck | events.Flush | engine.Heard) -> Json:
        reply = event.reply % REPLY_NUMBERS
        if isinstance(event, events.Duck):
            return {"type": "playback.duck" if event.ducked else "playback.unduck", "reply": reply}
        if isinstance(event, events.Flush):
            return {"type": "playback.flush", "reply": reply}
        ids = self._reply_ids(event.reply)
        return {"type": "response.truncated", **ids, "text": event.text, "played_ms": round(1000 * event.played_s)}

    def _reply_ids(self, reply: int) -> Json:
        return {"reply": reply % REPLY_NUMBERS, "response_id": f"{self._session_id}-{reply}"}

    def _tool_calls(self, event: engine.Calls) -> list[Json]:
        calls = [*self._open_calls.values(), *event.calls]
        self._open_calls = {call.id: call for call in calls[-limits.OPEN_TOOL_CALLS :]}
        return [
            {"type": "response.tool_call", "tool_call_id": call.id, "name": call.name, "arguments": call.arguments}
            for call in event.calls
        ]

    def _transcripts(self, transcript: engine.Transcript) -> list[Json]:
        item = {"item_id": f"{self._session_id}-input-{transcript.turn}", "text": transcript.text}
        place = {"before": self._followers(turn_item(transcript))}
        native = [{"type": "input.transcript", **item, "final": True, **place}] if self._extensions.transcripts else []
        return native + ([{"type": "user.transcript", **item}] if self._sdk_transcripts else [])

    def _followers(self, own_id: str) -> Json:
        """The first reply and the first typed text that follow an item. That text may still be on its way here."""
        history = self._history
        later = list(dropwhile(lambda item: item.id != own_id, history))[1:]
        ids, reply = {item.id for item in later}, self._latest_reply + 1
        while reply_item(reply - 1) in ids:
            reply -= 1
        followers = self._reply_ids(reply) if reply <= self._latest_reply else {}
        texts = sum(item.role == "user" and history.was_issued(item.id) and not item.from_backend for item in later)
        return followers | {"text": self._texts - texts + 1}

    def _closing_events(self, ended: events.Ended) -> list[Json]:
        codes = OPENBMB[ended.cause]
        closed = {
            "type": "session.closed",
            "session_id": self._session_id,
            "reason": ended.message if ended.cause is Cause.HUNG_UP and ended.message else codes.reason,
            "usage": usage_object(ended.usage),
        }
        if codes.error_code is None:
            return [closed]
        error: Json = {"code": codes.error_code, "message": ended.message, "type": codes.error_type}
        if ended.retry_after_s:
            error["retry_after_s"] = ended.retry_after_s
        return [{"type": "error", "error": error}, closed]


def _call_options(payload: messages.InitPayload, url_settings: Mapping[str, str]) -> tuple[CallOptions, list[Notice]]:
    clips = payload.voice if isinstance(payload.voice, messages.VoiceClips) else messages.VoiceClips()
    parts = {"": payload, "voice.": clips, "extensions.": payload.extensions or _NO_EXTENSIONS}
    parts |= {f"history[{index}].": message for index, message in enumerate(payload.history)}
    unknown = [path + name for path, part in parts.items() for name in part.model_extra or ()]
    notices = unknown_fields("payload", unknown)
    voice, speech_voice = (
        decode_clip(getattr(clips, name) or getattr(payload, name), name, notices)
        for name in messages.VoiceClips.model_fields
    )
    settings = translate_settings(url_settings) | payload.config
    if payload.max_slice_nums is not None:
        settings |= translate_settings({"max_slice_nums": payload.max_slice_nums})
    prompt = payload.instructions if payload.system_prompt is None else payload.system_prompt
    options = CallOptions(prompt, voice, speech_voice, settings, tools=payload.tools)
    return replace(options, voice="default") if voice is None and payload.voice is not None else options, notices


def _text(event: Json) -> str:
    return orjson.dumps(event).decode()
