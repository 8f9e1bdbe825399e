"""Hands each of the client's events, and each of the call's, to the part that keeps its state."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

from duplex_model.engine import Calls, Heard, NoReply, Notice, Transcript, TurnRules
from duplex_server.errors import Cause, EndOfCallError, MalformedError, quoted
from duplex_server.events import (
    Admitted,
    Answer,
    Ended,
    Event,
    Flush,
    Message,
    ProtocolOutput,
    Queued,
    Request,
    Speech,
    Truncate,
    queue_fields,
)
from duplex_server.protocols.decoding import base64_bytes, json_object
from duplex_server.protocols.openai.items import Items
from duplex_server.protocols.openai.response import CutReason
from duplex_server.protocols.openai.responses import Responses
from duplex_server.protocols.openai.session import Session
from duplex_server.protocols.openai.user_turns import UserTurns
from duplex_server.protocols.openai.wire import Fields, Outbox, RefusedError, new_id
from duplex_server.protocols.settings import read_settings

SUBPROTOCOL = "realtime"

_EARLY_S = 0.5  # of sound that may wait for a first `session.update`
_EVENT_ID_CHARACTERS = 512
_CLIENT, _SERVER = "invalid_request_error", "server_error"
# A close code, and an error's type and code. Any other cause is the server's own, and its name is the code.
_GOODBYES = {
    Cause.HUNG_UP: (1000, "", ""),
    Cause.DISCONNECTED: (1000, "", ""),
    Cause.SHUTDOWN: (1001, _SERVER, "server_shutdown"),
    Cause.UNAUTHORISED: (1008, _CLIENT, "invalid_api_key"),
    Cause.FORBIDDEN: (1008, _CLIENT, "forbidden"),
    Cause.KEY_LIMIT: (1013, _CLIENT, "key_limit"),
    Cause.TOO_FAST: (1008, _CLIENT, "too_many_events"),
    Cause.IDLE: (1008, _CLIENT, "idle_timeout"),
    Cause.TOO_LONG: (1008, _CLIENT, "session_expired"),
    Cause.ENGINE_LOST: (1012, _SERVER, "engine_restarting"),
    Cause.NOT_READY: (1013, _SERVER, "not_ready"),
    Cause.FULL: (1013, _SERVER, "server_full"),
    Cause.BAD_REQUEST: (1008, _CLIENT, "invalid_request"),
    Cause.TOO_LARGE: (1009, _CLIENT, "message_too_large"),
    Cause.STALLED: (1008, _CLIENT, "slow_reader"),
    Cause.FAULT: (1011, _SERVER, "session_failed"),
}


class OpenAIProtocol:
    starts_promptly = False

    def __init__(self, query: Mapping[str, str]) -> None:
        self._query = {name: value for name, value in query.items() if name != "model"}
        self._url_settings: Mapping[str, object] = {}
        self._id, self._model = new_id("sess"), ""
        self._session = Session()
        self._configured = False
        self._first: Session | None = None  # as it was at the call's start
        self._outbox = Outbox()
        self._items = Items(self._outbox)
        self._turns = UserTurns(self._outbox, self._items, self._session)
        self._responses = Responses(self._outbox, self._items, self._session)

    def check_url(self) -> None:
        try:
            self._url_settings = read_settings(self._query)
        except MalformedError as error:
            raise EndOfCallError(Cause.BAD_REQUEST, str(error)) from None

    def close_code(self, cause: Cause) -> int:
        return _goodbye(cause)[0]

    def hangs_up(self, message: str | bytes) -> bool:
        return False  # its clients just close the socket

    def decode(self, message: str | bytes) -> Iterator[Request]:
        event_id = None
        requests: Iterable[Request] = ()
        try:
            event = Fields(json_object(message))
            event_id = event.text("event_id", _EVENT_ID_CHARACTERS)
            requests = self._take(event)
        except MalformedError as error:
            param = error.param if isinstance(error, RefusedError) else None
            self._outbox.error(_CLIENT, error.notice.code, str(error), param, event_id)
        return chain([ProtocolOutput()] if self._outbox else [], requests)

    def encode(self, event: Event) -> list[Message]:
        match event:
            case Queued():
                self._outbox.add("session.queued", **queue_fields(event))
            case Admitted(engine):
                self._model = engine.name
                told = {"recording": True} if event.recording else {}
                self._outbox.add("session.created", session=self._session.describe(self._id, self._model), **told)
            case Answer():
                if self._responses.begins_reply(event):
                    self._turns.on_reply()
                self._responses.on_answer(event)
            case Calls():
                self._responses.on_calls(event)
            case NoReply(number):
                self._responses.on_no_reply(number)
            case Flush(reply):
                self._responses.cut(reply, "turn_detected")
            case Heard():
                self._responses.on_heard(event)
            case Speech():
                self._turns.on_speech(event)
            case Transcript():
                self._turns.on_transcript(event)
            case Notice(code, message):
                self._outbox.warn(code, message)
                if code == "chat_failed":
                    self._responses.on_failure(message)
            case Ended(cause, message, retry_after_s=retry_s):
                _, kind, code = _goodbye(cause)
                hint = f" Try again in {retry_s} s." if retry_s else ""
                if code:
                    self._outbox.error(kind, code, (message or "The server has ended the call.") + hint)
        return self._outbox.drain()

    def _take(self, event: Fields) -> Iterable[Request]:
        match event.needed_text("type"):
            case "input_audio_buffer.append":
                self._turns.append(base64_bytes(event.values.get("audio"), "audio"))
                if not (self._first or self._configured) and self._turns.waiting_s < _EARLY_S:
                    return ()
                return self._started()
            case "input_audio_buffer.commit":
                return self._started(self._turns.commit())
            case "input_audio_buffer.clear":
                return self._turns.clear()
            case "session.update":
                return self._update(event)
            case "conversation.item.create":
                return self._create_item(event)
            case "conversation.item.retrieve":
                item = self._items.named(event, "item_retrieve_invalid_item_id")
                self._outbox.add("conversation.item.retrieved", item=item.body)
                return ()
            case "conversation.item.delete":  # LiveKit deletes a reply of which nothing was heard
                deleted = self._items.delete(event)
                return [Truncate(deleted.reply, 0)] if deleted and deleted.reply else ()
            case "conversation.item.truncate":
                reason: CutReason = "turn_detected" if self._turns.interrupting else "client_cancelled"
                return [self._responses.truncate(event, reason)]
            case "response.create":
                return self._started([self._responses.create(event)])
            case "response.cancel":
                return [self._responses.cancel(event)]
            case other:
                raise RefusedError("invalid_event", f"Events of type {quoted(other)} are not supported.", "type")

    def _started(self, inputs: Iterable[Request] = ()) -> Iterable[Request]:
        """Puts the call's start, if that is still due, and any sound that has waited for it before `inputs`."""
        start: list[Request] = []
        if self._first is None:
            session = self._first = self._session
            self._responses.can_speak = session.spoken
            start = [session.start(self._url_settings), *[session.rules] * (session.rules != TurnRules())]
        return chain(start, self._turns.flow(), inputs)

    def _update(self, event: Fields) -> list[Request]:
        event.need("session", event.get("session", dict))
        before = self._session
        session, ignored = before.updated(event.child("session"))
        self._outbox.warn_of_fields(ignored)
        requests: list[Request] = []
        if self._first:
            session, fixed = session.held_to(self._first)
            if fixed:
                self._outbox.warn("already_started", f"The call has started, and keeps these: {', '.join(fixed)}.")
            if session.transcription and not (before.transcription or self._first.transcription):
                problem = "The call started without transcription, which only the CPU engine can still give."
                self._outbox.warn("already_started", problem)
            requests += [session.instruct] * (session.instruct != before.instruct)
            requests += [session.rules] * (session.rules != before.rules)
        self._session = self._responses.session = session
        self._configured = True
        self._turns.follow(session)
        self._outbox.add("session.updated", session=session.describe(self._id, self._model))
        return requests

    def _create_item(self, event: Fields) -> Iterable[Request]:
        given = self._items.create(event)
        if given.item.body["type"] == "function_call_output" and given.inputs:
            self._responses.note_result()
        inputs = self._started(given.inputs)
        return chain(inputs, self._turns.say(given.item, given.sound)) if given.sound else inputs


def _goodbye(cause: Cause) -> tuple[int, str, str]:
    return _GOODBYES.get(cause, (1008, _SERVER, cause.name.lower()))
