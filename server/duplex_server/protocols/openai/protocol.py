"""Maps the events of OpenAI's Realtime protocol to a session's requests and events."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Literal

from duplex_model.engine import AudioStalled, Calls, EngineInfo, Heard, NoReply, Notice, Transcript, Truncate, TurnRules
from duplex_model.history import HISTORY_FIXED, History, Item, reply_item
from duplex_server import events
from duplex_server.errors import Cause, EndOfCallError, MalformedError, quoted
from duplex_server.events import Audience, Message, Preset, Request, queue_fields
from duplex_server.protocols.close_codes import CLIENT_ERROR, OPENAI
from duplex_server.protocols.openai import messages
from duplex_server.protocols.openai.input_audio import InputAudioBuffer
from duplex_server.protocols.openai.items import INPUT_LOST, INPUT_STALLED, VIDEO_FRAME, Items, video_frame
from duplex_server.protocols.openai.out_of_band import OutOfBandResponses
from duplex_server.protocols.openai.outbox import Outbox, unknown_fields
from duplex_server.protocols.openai.responses import CancelReason, Responses
from duplex_server.protocols.openai.session import SessionConfig, ignored_fields
from duplex_server.protocols.settings import parse_switch, translate_settings
from duplex_server.protocols.validation import RefusedError, by_type
from duplex_server.protocols.wire_json import Json, base64_bytes, json_object

SUBPROTOCOL = "realtime"

_EARLY_S = 0.5  # of audio that may wait for a first `session.update`
_STRICT_CLIENTS = ("Agents/Python",)  # OpenAI's Agents SDK, by its User-Agent
_OWN_PARAMETERS = ("model", "agent", "strict", "intent", "call_id", "lead")  # any other URL parameter is a setting
_VIEW_NUMBERS = 2**30  # of a view's requests for a reply, far above those of the call's own protocol
_MODELS = by_type(messages.CLIENT_MESSAGES)


class OpenAIProtocol:
    name: Literal["openai"] = "openai"
    starts_promptly = False

    def __init__(self, query: Mapping[str, str], user_agent: str = "") -> None:
        self._query = {name: value for name, value in query.items() if name not in _OWN_PARAMETERS}
        self._url_strict, self._intent = query.get("strict"), query.get("intent")
        self._url_lead, self._leads = query.get("lead"), False
        self._preset, self._recording = Preset(), False
        self._url_settings: Mapping[str, object] = {}
        self._id = self._model = ""
        self._session = SessionConfig()
        self._configured = self._edits_context = False
        self._refusal = ""  # the answer to the latest `Check`
        self._initial: SessionConfig | None = None  # as it was at the call's start
        self._outbox = Outbox()
        self._outbox.strict = user_agent.startswith(_STRICT_CLIENTS)
        self._items = Items(self._outbox)
        self._audio = InputAudioBuffer(self._outbox, self._items, self._session)
        self._responses = Responses(self._outbox, self._items, self._session)
        self._out_of_band = OutOfBandResponses(self._outbox, self._items)

    @classmethod
    def view(
        cls, call_id: str, engine: EngineInfo, history: History, preset: Preset, session: SessionConfig
    ) -> "OpenAIProtocol":
        """For the sidebands of a call that has started in another protocol."""
        view = cls({})
        view._responses = Responses(view._outbox, view._items, session, _VIEW_NUMBERS)
        view._items.history, view._preset, view._initial = history, preset, session
        view._use(session)
        view.encode(events.Admitted(engine, call_id=call_id))
        return view

    def attach(self, history: History, preset: Preset) -> None:
        self._items.history, self._preset = history, preset
        self._use(SessionConfig.of(preset, only_transcribes=bool(self._intent) and not preset.locked))

    def check_url(self) -> None:
        try:
            if self._intent not in (None, "transcription"):
                raise MalformedError("invalid_field", f"intent must be transcription, not {quoted(self._intent)}.")
            self._url_settings = translate_settings(self._query)
            self._leads = parse_switch(self._url_lead, "lead")
            if self._url_strict is not None:
                self._outbox.strict = parse_switch(self._url_strict, "strict")
        except MalformedError as error:
            raise EndOfCallError(Cause.BAD_REQUEST, str(error)) from None

    def close_code(self, cause: Cause) -> int:
        return OPENAI[cause].close_code

    def hangs_up(self, message: str | bytes) -> bool:
        return False  # its clients just close the socket

    def start_now(self) -> Iterable[Request]:
        return () if self._initial else self._started()

    def greet_sideband(self) -> list[Message]:
        self._outbox.has_sideband = True
        self._send_session("session.created", "sideband")
        return [self._outbox.pop()]

    def show_item(self, item: Item) -> list[Message]:
        self._items.show(item)
        return self._outbox.drain()

    def decode(self, message: str | bytes) -> Iterator[Request]:
        return self._decode(message, "caller")

    def decode_sideband(self, message: str | bytes) -> Iterator[Request]:
        return self._decode(message, "sideband")

    def _decode(self, message: str | bytes, sender: Audience) -> Iterator[Request]:
        event_id = None
        requests: Iterable[Request] = ()
        try:
            event = json_object(message)
            if isinstance(given := event.get("event_id"), str) and len(given) <= messages.EVENT_ID_CHARACTERS:
                event_id = given
            if sender == "sideband" and str(event.get("type")).startswith("input_audio_buffer."):
                raise RefusedError("invalid_event", "The audio buffer is the caller's, and not a sideband's.", "type")
            if event.get("type") == "input_audio_buffer.append" and given == event_id:
                requests = self._append(base64_bytes(event.get("audio"), "audio"))
            elif event.get("type") == VIDEO_FRAME and sender == "caller":
                requests = [video_frame(event)] * bool(self._initial)
            elif event.get("type") == INPUT_STALLED and sender == "caller":
                requests = [AudioStalled()] * bool(self._initial)
            elif event.get("type") == INPUT_LOST and sender == "caller":
                requests = self._audio.on_lost(can_forget=self._edits_context) if self._initial else ()
            else:
                requests = self._handle(event, event_id, sender)
        except MalformedError as error:
            param = error.param if isinstance(error, RefusedError) else None
            self._outbox.error(CLIENT_ERROR, error.notice.code, str(error), param, event_id, sender)
        return chain([events.ProtocolOutput()] if self._outbox else [], requests)

    def encode(self, event: events.Event) -> list[Message]:
        match event:
            case events.Queued():
                self._outbox.add_own("session.queued", **queue_fields(event))
            case events.Admitted(engine):
                self._id, self._model = event.call_id, engine.name
                self._edits_context, self._responses.has_tools = engine.turn_based, engine.tools
                self._recording = event.recording
                self._send_session("session.created", "caller")
            case events.Answer():
                if self._responses.begins_reply(event):
                    self._audio.close_turn()
                self._responses.on_answer(event)
            case Calls():
                self._responses.on_calls(event)
            case NoReply(number):
                self._responses.on_no_reply(number)
            case events.Lead(lead_ms=lead_ms):
                self._outbox.add("playback.lead", "caller", lead_ms=lead_ms)
            case events.Flush(reply):
                self._responses.cut(reply, "turn_detected")
            case Heard():
                self._responses.on_heard(event)
            case events.Speech():
                self._audio.on_speech(event)
            case events.Silence():
                self._audio.on_silence(event)
            case events.OutOfBandOutput():
                self._out_of_band.on_output(event)
            case Transcript():
                self._audio.on_transcript(event)
            case events.Checked(refusal):
                self._refusal = refusal
            case Notice(code, message, refused):
                self._outbox.warn(code, message)
                self._items.on_refused(refused)
                if code == "chat_failed":
                    self._responses.on_failure(message)
            case events.Ended(cause, message, retry_after_s=retry_s):
                _, error_code, kind, _ = OPENAI[cause]
                hint = f" Try again in {retry_s} s." if retry_s else ""
                if error_code:
                    self._outbox.error(kind, error_code, (message or "The server has ended the call.") + hint)
        return self._outbox.drain()

    def _append(self, audio: bytes) -> Iterable[Request]:
        buffered = self._audio.append(audio)
        if not (self._initial or self._configured) and self._audio.buffered_s < _EARLY_S:
            return ()
        return self._started(buffered)

    def _handle(self, fields: Json, event_id: str | None, sender: Audience) -> Iterable[Request]:
        kind = messages.PARSER.parse(messages.ClientEvent, fields).type
        match event := messages.PARSER.parse(_MODELS.get(kind, messages.ClientEvent), fields):
            case messages.AudioCommit():
                return self._started(self._audio.commit())
            case messages.AudioClear():
                return self._audio.clear()
            case messages.SessionUpdate():
                return self._update(event.session, event_id, sender)
            case messages.ItemCreate():
                return self._create_item(event, sender)
            case messages.ItemRetrieve():
                item = self._items.require(event.item_id, "item_retrieve_invalid_item_id")
                body = item.callers_body if sender == "caller" else item.body
                self._outbox.add("conversation.item.retrieved", sender, item=body)
                return ()
            case messages.ItemDelete():
                return self._delete_item(event.item_id, sender)
            case messages.ItemTruncate():
                reason: CancelReason = "turn_detected" if self._audio.interrupting else "client_cancelled"
                return [self._responses.truncate(event, reason)]
            case messages.ResponseCreate():
                return self._started([self._create_response(event.response, fields, sender)])
            case messages.ResponseCancel():
                return [self._out_of_band.cancel(event.response_id) or self._responses.cancel(event.response_id)]
        raise RefusedError("invalid_event", f"Events of type {quoted(kind)} are not supported.", "type")

    def _started(self, inputs: Iterable[Request] = ()) -> Iterable[Request]:
        """Returns the call's start if it is still due, then any buffered audio, then `inputs`."""
        start: list[Request] = []
        if self._initial is None:
            session = self._initial = self._session
            self._responses.can_speak = session.spoken
            start = [self._start_of(session), *[session.rules] * (session.rules != TurnRules())]
            start += [session.instruct] * session.instruct.must_call + [session.idle_timeout] * bool(session.idle_ms)
        return chain(start, self._audio.release(), inputs)

    def _start_of(self, session: SessionConfig) -> events.Start:
        language = {"language": language} if (language := self._preset.settings.get("language")) else {}
        return replace(session.start({**language, **self._url_settings}), leads=self._leads)

    def _update(self, update: messages.SessionChanges, event_id: str | None, sender: Audience) -> Iterator[Request]:
        session, notices = self._session.updated(update, self._responses.has_tools), list[Notice]()
        if sender == "caller" and self._preset.locked:
            session, names = session.revert_locked(self._session)
            notices += [self._preset.refusal(", ".join(names))] * bool(names)
        if self._initial:
            session, names = session.revert_fixed(self._initial)
            notices += [
                Notice("already_started", f"The call has started, and keeps these: {', '.join(names)}.")
            ] * bool(names)
            if session.transcription and not (self._session.transcription or self._initial.transcription):
                problem = "The call started without transcription, which only the CPU engine can still give."
                notices.append(Notice("already_started", problem))
        is_private = sender == "sideband" and update.instructions is not None
        return self._check_update(
            session, [*unknown_fields(ignored_fields(update)), *notices], is_private, event_id, sender
        )

    def _check_update(
        self, session: SessionConfig, notices: list[Notice], is_private: bool, event_id: str | None, sender: Audience
    ) -> Iterator[Request]:
        """A prompt that the engine cannot take refuses the whole update. One that `is_private` goes into the preset."""
        before = self._session
        if (session.instructions, session.tools) != (before.instructions, before.tools):
            yield events.Check(
                replace(self._start_of(session).options, tools=session.tools)
            )  # a response may allow all
            if self._refusal:
                param = "session.instructions"
                self._outbox.error(CLIENT_ERROR, "invalid_value", self._refusal, param, event_id, sender)
                yield events.ProtocolOutput()
                return
        for notice in notices:
            self._outbox.warn(notice.code, notice.message, sender)
        if is_private:
            self._preset.instructions, session = session.instructions or None, replace(session, instructions=None)
        self._use(session)
        self._configured |= sender == "caller"
        self._send_session("session.updated", "caller")
        self._send_session("session.updated", "sideband")
        yield events.ProtocolOutput()
        if self._initial:
            yield from [session.instruct] * (is_private or session.instruct != before.instruct)
            yield from [session.rules] * (session.rules != before.rules)
            yield from [session.idle_timeout] * (session.idle_ms != before.idle_ms)

    def _use(self, session: SessionConfig) -> None:
        self._session = self._responses.session = session
        self._audio.configure(session)

    def _send_session(self, kind: str, to: Audience) -> None:
        session = self._session
        if to == "sideband":
            session = replace(session, instructions=session.instructions or self._preset.instructions)
        recording = {"recording": True} if self._recording and kind == "session.created" else {}
        self._outbox.add(kind, to, session=session.describe(self._id, self._model), **recording)

    def _create_response(self, options: messages.ResponseOptions, event: Json, sender: Audience) -> Request:
        if self._session.only_transcribes:
            raise RefusedError("invalid_event", "A transcription session has no responses.", "type")
        if options.conversation != "none":
            return self._responses.create(options)
        if sender == "caller" and self._preset.locked:
            problem = "The call's token or agent allows the caller no out-of-band response."
            raise RefusedError("locked", problem, "response.conversation")
        whole = messages.PARSER.parse(messages.OutOfBandCreate, event).response
        return self._out_of_band.create(whole, self._session, self._responses.has_tools, sender)

    def _create_item(self, event: messages.ItemCreate, sender: Audience) -> Iterable[Request]:
        created = self._items.create(event, from_backend=sender == "sideband")
        note = created.note if self._edits_context or not created.is_repeat else None
        if note and note.role == "tool" and not created.is_repeat:
            self._responses.on_tool_result()
        warnings = [HISTORY_FIXED] * (not (created.is_last or self._edits_context))
        inputs = self._started(filter(None, (*warnings, created.frames, note)))
        if not created.audio:
            return inputs
        return chain(inputs, self._audio.add_item(created.wire, created.audio), [events.ProtocolOutput()])

    def _delete_item(self, wire_id: str, sender: Audience) -> list[Request]:
        """LiveKit deletes a reply of which nothing was heard, which also stops it."""
        if self._preset.locked and sender == "caller" and (wire := self._items.find(wire_id)):
            is_latest_reply = wire.item.id == reply_item(self._responses.latest_reply)
            if not is_latest_reply:  # the backend relies on the transcript
                raise RefusedError("item_delete_invalid_item_id", self._preset.refusal("a deletion").message, "item_id")
        if not (deleted := self._items.delete(wire_id, from_backend=sender == "sideband")):
            return []
        requests: list[Request] = [] if self._edits_context else [HISTORY_FIXED]
        return [*requests, Truncate(deleted.reply, 0)] if deleted.reply == self._responses.latest_reply else requests
