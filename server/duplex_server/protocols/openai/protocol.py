"""Maps the events of OpenAI's Realtime protocol to a session's requests and events."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain

from duplex_model.engine import Calls, Heard, NoReply, Notice, Transcript, Truncate, TurnRules
from duplex_model.history import HISTORY_FIXED, History
from duplex_server import events
from duplex_server.errors import Cause, EndOfCallError, MalformedError, quoted
from duplex_server.events import Message, Request, queue_fields
from duplex_server.protocols.close_codes import CLIENT_ERROR, OPENAI
from duplex_server.protocols.openai import messages
from duplex_server.protocols.openai.input_audio import InputAudioBuffer
from duplex_server.protocols.openai.items import Items
from duplex_server.protocols.openai.outbox import Outbox
from duplex_server.protocols.openai.responses import CancelReason, Responses
from duplex_server.protocols.openai.session import SessionConfig, ignored_fields
from duplex_server.protocols.settings import parse_switch, translate_settings
from duplex_server.protocols.validation import RefusedError, by_type
from duplex_server.protocols.wire_json import Json, base64_bytes, json_object

SUBPROTOCOL = "realtime"

_EARLY_S = 0.5  # of audio that may wait for a first `session.update`
_STRICT_CLIENTS = ("Agents/Python",)  # OpenAI's Agents SDK, by its User-Agent
_MODELS = by_type(messages.CLIENT_MESSAGES)


class OpenAIProtocol:
    starts_promptly = False

    def __init__(self, query: Mapping[str, str], user_agent: str = "") -> None:
        self._query = {name: value for name, value in query.items() if name not in ("model", "strict")}
        self._url_strict = query.get("strict")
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

    def attach(self, history: History) -> None:
        self._items.history = history

    def check_url(self) -> None:
        try:
            self._url_settings = translate_settings(self._query)
            if self._url_strict is not None:
                self._outbox.strict = parse_switch(self._url_strict, "strict")
        except MalformedError as error:
            raise EndOfCallError(Cause.BAD_REQUEST, str(error)) from None

    def close_code(self, cause: Cause) -> int:
        return OPENAI[cause].close_code

    def hangs_up(self, message: str | bytes) -> bool:
        return False  # its clients just close the socket

    def decode(self, message: str | bytes) -> Iterator[Request]:
        event_id = None
        requests: Iterable[Request] = ()
        try:
            event = json_object(message)
            if isinstance(given := event.get("event_id"), str) and len(given) <= messages.EVENT_ID_CHARACTERS:
                event_id = given
            if event.get("type") == "input_audio_buffer.append" and given == event_id:
                requests = self._append(base64_bytes(event.get("audio"), "audio"))
            else:
                requests = self._handle(event, event_id)
        except MalformedError as error:
            param = error.param if isinstance(error, RefusedError) else None
            self._outbox.error(CLIENT_ERROR, error.notice.code, str(error), param, event_id)
        return chain([events.ProtocolOutput()] if self._outbox else [], requests)

    def encode(self, event: events.Event) -> list[Message]:
        match event:
            case events.Queued():
                self._outbox.add_own("session.queued", **queue_fields(event))
            case events.Admitted(engine):
                self._id, self._model = event.call_id, engine.name
                self._edits_context, self._responses.has_tools = engine.turn_based, engine.tools
                recording = {"recording": True} if event.recording else {}
                self._outbox.add("session.created", session=self._session.describe(self._id, self._model), **recording)
            case events.Answer():
                if self._responses.begins_reply(event):
                    self._audio.close_turn()
                self._responses.on_answer(event)
            case Calls():
                self._responses.on_calls(event)
            case NoReply(number):
                self._responses.on_no_reply(number)
            case events.Flush(reply):
                self._responses.cut(reply, "turn_detected")
            case Heard():
                self._responses.on_heard(event)
            case events.Speech():
                self._audio.on_speech(event)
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

    def _handle(self, fields: Json, event_id: str | None) -> Iterable[Request]:
        kind = messages.PARSER.parse(messages.ClientEvent, fields).type
        match event := messages.PARSER.parse(_MODELS.get(kind, messages.ClientEvent), fields):
            case messages.AudioCommit():
                return self._started(self._audio.commit())
            case messages.AudioClear():
                return self._audio.clear()
            case messages.SessionUpdate():
                return self._update(event.session, event_id)
            case messages.ItemCreate():
                return self._create_item(event)
            case messages.ItemRetrieve():
                item = self._items.require(event.item_id, "item_retrieve_invalid_item_id")
                self._outbox.add("conversation.item.retrieved", item=item.body)
                return ()
            case messages.ItemDelete():
                return self._delete_item(event.item_id)
            case messages.ItemTruncate():
                reason: CancelReason = "turn_detected" if self._audio.interrupting else "client_cancelled"
                return [self._responses.truncate(event, reason)]
            case messages.ResponseCreate():
                return self._started([self._responses.create(event.response)])
            case messages.ResponseCancel():
                return [self._responses.cancel(event.response_id)]
        raise RefusedError("invalid_event", f"Events of type {quoted(kind)} are not supported.", "type")

    def _started(self, inputs: Iterable[Request] = ()) -> Iterable[Request]:
        """Returns the call's start if it is still due, then any buffered audio, then `inputs`."""
        start: list[Request] = []
        if self._initial is None:
            session = self._initial = self._session
            self._responses.can_speak = session.spoken
            start = [session.start(self._url_settings), *[session.rules] * (session.rules != TurnRules())]
            start += [session.instruct] * session.instruct.must_call
        return chain(start, self._audio.release(), inputs)

    def _update(self, update: messages.SessionChanges, event_id: str | None) -> Iterator[Request]:
        session, fixed = self._session.updated(update, self._responses.has_tools), list[str]()
        if self._initial:
            session, fixed = session.revert_fixed(self._initial)
        return self._check_update(session, fixed, ignored_fields(update), event_id)

    def _check_update(
        self, session: SessionConfig, fixed: list[str], ignored: list[str], event_id: str | None
    ) -> Iterator[Request]:
        """A prompt that the engine cannot take refuses the whole update."""
        if (session.instructions, session.tools) != (self._session.instructions, self._session.tools):
            options = session.start(self._url_settings).options
            yield events.Check(replace(options, tools=session.tools))  # a response may allow them all
            if self._refusal:
                self._outbox.error(CLIENT_ERROR, "invalid_value", self._refusal, "session.instructions", event_id)
                yield events.ProtocolOutput()
                return
        self._outbox.warn_of_fields(ignored)
        requests = self._configure(session, fixed)
        yield from (events.ProtocolOutput(), *requests)

    def _configure(self, session: SessionConfig, fixed: list[str]) -> list[Request]:
        before = self._session
        requests: list[Request] = []
        if self._initial:
            if fixed:
                self._outbox.warn("already_started", f"The call has started, and keeps these: {', '.join(fixed)}.")
            if session.transcription and not (before.transcription or self._initial.transcription):
                problem = "The call started without transcription, which only the CPU engine can still give."
                self._outbox.warn("already_started", problem)
            requests += [session.instruct] * (session.instruct != before.instruct)
            requests += [session.rules] * (session.rules != before.rules)
        self._session = self._responses.session = session
        self._configured = True
        self._audio.configure(session)
        self._outbox.add("session.updated", session=session.describe(self._id, self._model))
        return requests

    def _create_item(self, event: messages.ItemCreate) -> Iterable[Request]:
        created = self._items.create(event)
        note = created.note if self._edits_context or not created.is_repeat else None
        if note and note.role == "tool" and not created.is_repeat:
            self._responses.on_tool_result()
        warnings = [HISTORY_FIXED] * (not (created.is_last or self._edits_context))
        inputs = self._started(filter(None, (*warnings, created.frames, note)))
        return chain(inputs, self._audio.add_item(created.wire, created.audio)) if created.audio else inputs

    def _delete_item(self, wire_id: str) -> list[Request]:
        """LiveKit deletes a reply of which nothing was heard, which also stops it."""
        if not (deleted := self._items.delete(wire_id)):
            return []
        requests: list[Request] = [] if self._edits_context else [HISTORY_FIXED]
        return [*requests, Truncate(deleted.reply, 0)] if deleted.reply == self._responses.latest_reply else requests
