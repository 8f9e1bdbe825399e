"""Maps the events of OpenAI's Live protocol to a session's requests and events."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Literal, get_args

import numpy as np

from duplex_model.engine import (
    INPUT_RATE,
    OUTPUT_RATE,
    Audio,
    AudioStalled,
    CallOptions,
    Calls,
    NoReply,
    Notice,
    Transcript,
    TurnRules,
)
from duplex_model.history import History
from duplex_server import events
from duplex_server.errors import Cause, EndOfCallError, MalformedError, quoted
from duplex_server.events import Audience, Message, Preset, Request
from duplex_server.media.audio_codecs import PCM, Resampler, encode_pcm16
from duplex_server.protocols.close_codes import CLIENT_ERROR, OPENAI
from duplex_server.protocols.live import messages
from duplex_server.protocols.live.delegation import Delegations, notes_of
from duplex_server.protocols.openai.items import INPUT_LOST, INPUT_STALLED, VIDEO_FRAME, video_frame
from duplex_server.protocols.openai.messages import EVENT_ID_CHARACTERS
from duplex_server.protocols.openai.outbox import Outbox, unknown_fields
from duplex_server.protocols.openai.session import extra_fields
from duplex_server.protocols.settings import CustomVoice, translate_settings
from duplex_server.protocols.validation import RefusedError
from duplex_server.protocols.wire_json import Json, base64_bytes, base64_text, json_object

_OWN_PARAMETERS = ("model", "agent", "graceful_close")  # any other URL parameter is a setting
_MODELS = {
    kind: model for model in messages.CLIENT_MESSAGES for kind in get_args(model.model_fields["type"].annotation)
}
_CLOSE_CHARACTERS = 1024
_USAGE_EVERY_S = 5
_NO_LIMIT_S = 365 * 24 * 3600
_REASONS = {
    Cause.HUNG_UP: "close_requested",
    Cause.SERVER_HUNG_UP: "close_requested",
    Cause.IDLE: "expired",
    Cause.TOO_LONG: "expired",
}
_NO_DELEGATION = Notice("unsupported", "This engine has no tools, so it answers by itself and never delegates.")


class LiveProtocol:
    name: Literal["live"] = "live"
    starts_promptly = False  # Pipecat connects long before it starts

    def __init__(self, query: Mapping[str, str]) -> None:
        self._query = {name: value for name, value in query.items() if name not in _OWN_PARAMETERS}
        self._url_settings: Mapping[str, object] = {}
        self._outbox, self._preset = Outbox(), Preset()
        self._admitted: events.Admitted | None = None
        self._session: messages.SessionConfig | None = None  # from `session.start` on
        self._delegations = Delegations(self._outbox, messages.Delegation(), False)
        self._start_id: str | None = None
        self._started = self._muted = self._has_transcript = False
        self._expires_at = 0
        self._refusal = ""  # the answer to the latest `Check`
        self._use_format(messages.AudioFormat())
        self._odd_byte = b""
        self._now_s, self._reported_s = 0.0, 0  # by the paced stream

    def attach(self, history: History, preset: Preset) -> None:
        self._preset = preset

    def check_url(self) -> None:
        try:
            self._url_settings = translate_settings(self._query)
        except MalformedError as error:
            raise EndOfCallError(Cause.BAD_REQUEST, str(error)) from None

    def close_code(self, cause: Cause) -> int:
        return OPENAI[cause].close_code

    def hangs_up(self, message: str | bytes) -> bool:
        with suppress(MalformedError):
            return len(message) < _CLOSE_CHARACTERS and json_object(message).get("type") == "session.close"
        return False

    def start_now(self) -> list[Request]:
        return []

    def greet_sideband(self) -> list[Message]:
        self._outbox.has_sideband = True
        if not self._started:
            return []
        self._outbox.add("session.started", "sideband", session=self._describe("sideband"))
        return [self._outbox.pop()]

    def decode(self, message: str | bytes) -> Iterator[Request]:
        return self._decode(message, "caller")

    def decode_sideband(self, message: str | bytes) -> Iterator[Request]:
        return self._decode(message, "sideband")

    def encode(self, event: events.Event) -> list[Message]:
        match event:
            case events.PacedAudio():
                self._on_audio(event)
            case events.Answer(chunk=chunk) if chunk:
                self._delegations.on_chunk(chunk)
            case Transcript(text) if text:
                span = {"start_ms": _ms(event.began_s), "end_ms": _ms(max(event.began_s, event.heard_s))}
                self._outbox.add("session.input_transcript.delta", delta=" " * self._has_transcript + text, **span)
                self._has_transcript = True
            case Calls():
                self._delegations.on_calls(event, _ms(self._now_s))
            case NoReply(number):
                self._delegations.on_no_reply(number)
            case events.Queued(position):
                self._outbox.add("info", code="queued", message=f"The server is full. You are number {position}.")
            case events.Admitted():
                self._admitted, self._expires_at = event, math.ceil(time.time() + (event.longest_s or _NO_LIMIT_S))
            case events.Started():
                self._started = True
                self._send_session("session.started", self._start_id)
                if self._admitted and self._admitted.recording:
                    self._outbox.add("info", code="recording", message="The server records this call.")
            case events.Checked(refusal):
                self._refusal = refusal
            case Notice(code, message):
                self._outbox.add("info", code=code, message=message)
            case events.Ended():
                self._on_end(event)
        return self._outbox.drain()

    def _decode(self, message: str | bytes, sender: Audience) -> Iterator[Request]:
        event_id = None
        requests: Iterable[Request] = ()
        try:
            event = json_object(message)
            if isinstance(given := event.get("event_id"), str) and len(given) <= EVENT_ID_CHARACTERS:
                event_id = given
            if event.get("type") == "session.input_audio.append" and self._session and sender == "caller":
                requests = self._audio(base64_bytes(event.get("audio"), "audio"))
            elif event.get("type") == VIDEO_FRAME and self._session and sender == "caller":
                requests = [video_frame(event)]
            elif event.get("type") in (INPUT_STALLED, INPUT_LOST) and sender == "caller":
                gap: Request = events.AudioLost() if event["type"] == INPUT_LOST else AudioStalled()
                requests = [gap] if self._session and not self._muted else []
            else:
                requests = self._handle(event, sender)
        except MalformedError as error:
            param = error.param if isinstance(error, RefusedError) else None
            self._error(CLIENT_ERROR, error.notice.code, str(error), param, event_id, sender)
        return chain([events.ProtocolOutput()] if self._outbox else [], requests)

    def _handle(self, fields: Json, sender: Audience) -> Iterable[Request]:
        kind = messages.PARSER.parse(messages.ClientEvent, fields).type
        if kind not in _MODELS:
            raise RefusedError("unsupported_event", f"Events of type {quoted(kind)} are not supported.", "type")
        event = messages.PARSER.parse(_MODELS[kind], fields)
        if isinstance(event, messages.SessionClose):
            if sender == "sideband":
                raise EndOfCallError(Cause.SERVER_HUNG_UP, "The backend has hung up.")
            return [events.HangUp("")]
        if sender == "sideband" and isinstance(event, messages.SessionStart | messages.AudioAppend):
            raise RefusedError("invalid_event", f"{kind} is for the caller, and not for a sideband.", "type")
        if isinstance(event, messages.SessionStart):
            return self._start(event)
        if not self._session:
            raise RefusedError("session_not_started", "Send session.start first.", "type")
        match event:
            case messages.SessionUpdate():
                return self._update(event, self._session, sender)
            case messages.Mute():
                self._muted = kind.endswith(".mute")
                self._outbox.add(f"{kind}d", client_event_id=event.event_id)
            case messages.Append():
                requests, now_ms = self._delegations.append(event), _ms(self._now_s)
                self._outbox.add(f"{kind}ed", sender, client_event_id=event.event_id, start_ms=now_ms, end_ms=now_ms)
                return requests
            case messages.ItemCreate():
                return self._delegations.add_item(event.item)
            case messages.ResponseCreate():
                return [self._delegations.respond()]
        return ()

    def _start(self, event: messages.SessionStart) -> list[Request]:
        if self._session:
            raise RefusedError("session_already_started", "The session has started.", "type")
        assert self._admitted
        session, has_tools = event.session, self._admitted.engine.tools
        delegations = Delegations(self._outbox, session.delegation, has_tools)
        instruct, voice = delegations.instruct(session.instructions), session.audio.output.voice
        self._session, self._delegations, self._start_id = session, delegations, event.event_id
        self._use_format(session.audio.format)
        is_client = session.delegation.type == "client"
        tools = () if is_client and (self._preset.locked or self._preset.tools) else instruct.tools
        start = events.Start(
            CallOptions(instruct.system_prompt, settings=self._url_settings, tools=tools, runs_on=True),
            transcripts=True,
            flushes=True,
            ducks=True,
            voice_name=voice.id if isinstance(voice, CustomVoice) else voice,
            any_voice=True,
            paced=True,
            leads=True,
            model=session.model,
        )
        ignored = [*extra_fields(session, "session"), *_ignored(session.delegation)]
        requests: list[Request] = [start, *unknown_fields(ignored), *[instruct] * instruct.must_call]
        if is_client and not has_tools and "delegation" in session.model_fields_set:
            requests.append(_NO_DELEGATION)
        if session.speech_eagerness != "medium":
            requests.append(TurnRules(eagerness=session.speech_eagerness))
        return [*requests, *notes_of(session.input)]

    def _update(
        self, event: messages.SessionUpdate, session: messages.SessionConfig, sender: Audience
    ) -> Iterator[Request]:
        if fixed := extra_fields(event.session, "session"):
            raise RefusedError("invalid_value", f"{quoted(fixed[0])} cannot change after the start.", fixed[0][:128])
        before, update = self._delegations.config, event.session.delegation
        config = self._delegations.updated(update) if update else before
        if config != before and sender == "caller" and self._preset.locked:
            config, notices = before, [self._preset.refusal("a change of the delegation")]
        else:
            notices = unknown_fields(_ignored(update)) if update else []
        instruct = self._delegations.instruct(None if self._preset.locked else session.instructions, config)

        def apply() -> Iterator[Request]:
            if config != before:
                prompt = instruct.system_prompt
                if self._preset.instructions and (self._preset.locked or not session.instructions):
                    prompt = prompt and f"{self._preset.instructions}\n\n{prompt}"
                yield events.Check(CallOptions(prompt, settings=self._url_settings, tools=instruct.tools))
                if self._refusal:
                    self._error(
                        CLIENT_ERROR, "invalid_value", self._refusal, "session.delegation", event.event_id, sender
                    )
                    yield events.ProtocolOutput()
                    return
                self._delegations.config = config
                yield replace(instruct, system_prompt=prompt)
            self._send_session("session.updated", event.event_id)
            yield events.ProtocolOutput()
            yield from notices

        return apply()

    def _use_format(self, audio_format: messages.AudioFormat) -> None:
        self._format = audio_format.stream
        self._inward, self._outward = (
            Resampler(self._format.rate, INPUT_RATE),
            Resampler(OUTPUT_RATE, self._format.rate),
        )
        self._reflected = Resampler(self._format.rate, PCM.rate)

    def _audio(self, data: bytes) -> Iterator[Request]:
        """A second at a time, so that a long recording does not stall the event loop."""
        data, step = self._odd_byte + data, self._format.bytes_per_s
        whole = len(data) - len(data) % self._format.sample_bytes
        self._odd_byte = data[whole:]
        for start in range(0, whole, step):
            samples = self._format.decode(data[start : min(whole, start + step)])
            if self._outbox.has_sideband:
                reflected = base64_text(encode_pcm16(self._reflected.feed(samples)))
                self._outbox.add("session.input_audio.append", "sideband", audio=reflected)
                yield events.ProtocolOutput()
            if len(samples := self._inward.feed(np.zeros_like(samples) if self._muted else samples)):
                yield Audio(samples)

    def _on_audio(self, frame: events.PacedAudio) -> None:
        self._now_s = frame.at_s + len(frame.samples) / OUTPUT_RATE
        span = {"start_ms": _ms(frame.at_s), "end_ms": _ms(self._now_s)}
        if frame.text:
            self._outbox.add("session.output_transcript.delta", delta=frame.text, **span)
        data = self._format.encode(self._outward.feed(frame.samples))
        self._outbox.add("session.output_audio.delta", "caller", delta=base64_text(data))
        if self._outbox.has_sideband:
            self._outbox.add(
                "session.output_audio.delta", "sideband", delta=base64_text(encode_pcm16(frame.samples)), **span
            )
        if self._now_s >= self._reported_s + _USAGE_EVERY_S:
            self._reported_s = int(self._now_s)
            self._outbox.add("session.usage.updated", usage={"seconds": self._reported_s})

    def _on_end(self, ended: events.Ended) -> None:
        _, error_code, kind, _ = OPENAI[ended.cause]
        if error_code:
            hint = f" Try again in {ended.retry_after_s} s." if ended.retry_after_s else ""
            self._error(kind, error_code, (ended.message or "The server has ended the call.") + hint)
        if self._started:
            reason = _REASONS.get(ended.cause, "connection_lost")
            self._send_session("session.closed", None, reason=reason, usage={"seconds": math.ceil(self._now_s)})

    def _error(
        self,
        kind: str,
        code: str,
        message: str,
        param: str | None = None,
        event_id: str | None = None,
        to: Audience = "all",
    ) -> None:
        error = {"type": kind, "code": code, "message": message, "param": param, "client_event_id": event_id}
        self._outbox.add("error", to, error=error, client_event_id=event_id)

    def _send_session(self, kind: str, event_id: str | None, **fields: object) -> None:
        self._outbox.add(kind, "caller", session=self._describe("caller"), client_event_id=event_id, **fields)
        self._outbox.add(kind, "sideband", session=self._describe("sideband"), client_event_id=event_id, **fields)

    def _describe(self, to: Audience) -> Json:
        """The caller is shown no backend's instructions, since a sideband may have set them."""
        assert self._session
        assert self._admitted
        session, preset, model = self._session, self._preset, self._preset.agent or self._admitted.engine.name
        own, delegation = None if preset.locked else session.instructions, self._delegations.describe(model)
        if (
            to == "caller"
            and self._delegations.config.responses.instructions != session.delegation.responses.instructions
        ):
            del delegation["responses"]["instructions"]
        voice = voice.id if isinstance(voice := session.audio.output.voice, CustomVoice) else voice
        return {
            "id": self._admitted.call_id,
            "status": "active",
            "expires_at": self._expires_at,
            "model": model,
            "instructions": own or (preset.instructions if to == "sideband" else None),
            "audio": {
                "format": {"type": self._format.name, "rate": self._format.rate},
                "output": {"voice": (None if preset.locked else voice) or preset.voice or "default"},
            },
            "delegation": delegation,
            "speech_eagerness": session.speech_eagerness,
        }


def _ignored(delegation: messages.Delegation) -> list[str]:
    backend = extra_fields(delegation.responses, "session.delegation.responses", parallel_tool_calls=[True])
    return extra_fields(delegation, "session.delegation") + backend


def _ms(seconds: float) -> int:
    return round(1000 * seconds)
