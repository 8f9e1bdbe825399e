"""Which response each of the engine's replies and function calls belongs to. One is active at a time."""

from dataclasses import astuple, replace
from typing import NamedTuple

from duplex_model.engine import Calls, Heard, Respond, Usage
from duplex_server import limits
from duplex_server.events import Answer, Cancel, Truncate
from duplex_server.protocols.openai.items import Items
from duplex_server.protocols.openai.response import CutReason, Response
from duplex_server.protocols.openai.session import Session, read_spoken
from duplex_server.protocols.openai.wire import Fields, Json, Outbox, RefusedError

_METADATA_PAIRS = 16
_METADATA_CHARACTERS = 512
_LONGEST_MS = 2**31


class _Asked(NamedTuple):
    spoken: bool
    metadata: Json | None
    number: int
    void: bool = False  # the engine has no reply of its own for it


class Responses:
    def __init__(self, outbox: Outbox, items: Items, session: Session) -> None:
        self._outbox, self._items, self.session = outbox, items, session
        self.can_speak = True
        self._active: Response | None = None
        self._next: _Asked | None = None
        self._has_result = False  # since the active response began
        self._closed_reply = 0
        self._requests = self._withdrawn = 0  # how many there have been, and had been at the latest cancel
        self._active_request = 0
        self._usage = self._reported = Usage()

    def note_result(self) -> None:
        self._has_result = True

    def create(self, event: Fields) -> Respond:
        fields = event.child("response")
        if fields.values.get("conversation") not in (None, "auto") or fields.values.get("input"):
            problem = "Out-of-band responses are not supported: leave out response.conversation and response.input."
            raise RefusedError("unsupported_out_of_band_response", problem, "response.conversation")
        instructions = fields.text("instructions", limits.PROMPT_CHARACTERS) or ""
        spoken = read_spoken(fields)
        is_spoken = self.session.spoken if spoken is None else spoken and self.can_speak
        asked = _Asked(is_spoken, _metadata(fields), self._requests + 1)
        if self._active and (self._next or not self._has_result):
            problem = f"The response {self._active.id} is still active. Wait for response.done, or cancel it."
            raise RefusedError("conversation_already_has_active_response", problem)
        if spoken and not self.can_speak:
            self._outbox.warn("already_started", "The call started without speech, so the response is text.")
        known = ["conversation", "instructions", "output_modalities", "metadata"]
        if fields.values.get("tool_choice") == self.session.tool_choice:
            known.append("tool_choice")
        self._outbox.warn_of_fields(fields.others(*known))
        if self._active:
            self._next = asked
        else:
            self._open(asked)
        self._requests = asked.number
        return Respond(instructions, asked.number)

    def cancel(self, event: Fields) -> Cancel:
        if not self._active or event.text("response_id") not in (None, self._active.id):
            # LiveKit knows this error by its first words.
            raise RefusedError("response_cancel_not_active", "Cancellation failed: no such response is active.")
        self._withdrawn = self._requests
        while self._active:  # the engine also drops a request that was waiting
            self._finish("client_cancelled")
        return Cancel()

    def truncate(self, event: Fields, reason: CutReason) -> Truncate:
        item = self._items.named(event, "item_truncate_invalid_item_id")
        index = event.number("content_index", 0, 0) or 0
        end_ms = event.need("audio_end_ms", event.number("audio_end_ms", 0, _LONGEST_MS))
        if item.reply is None:
            raise RefusedError("unsupported_content_type", "Only the assistant's own speech can be cut.", "item_id")
        self.cut(item.reply, reason)
        self._outbox.add("conversation.item.truncated", item_id=item.id, content_index=index, audio_end_ms=end_ms)
        return Truncate(item.reply, end_ms / 1000)

    def begins_reply(self, answer: Answer) -> bool:
        return self._is_live(answer) and not (self._active and self._active.reply == answer.reply)

    def on_answer(self, answer: Answer) -> None:
        self._usage, chunk = answer.usage, answer.chunk
        if not chunk or not self._is_live(answer):
            return
        if 0 < chunk.answers <= self._withdrawn:  # it was on its way at the cancel
            self._closed_reply = chunk.reply
            return
        if self._active and self._active.reply not in (None, answer.reply):
            self._finish()
        (self._active or self._open()).speak(chunk)
        if chunk.last:
            self._finish("turn_detected" if chunk.interrupted else None)

    def on_calls(self, calls: Calls) -> None:
        response = self._active or self._open()
        for call in calls.calls:
            response.call(call)
        if response.reply is None:
            self._finish()

    def on_no_reply(self, number: int) -> None:
        if self._next and self._next.number == number:
            self._next = self._next._replace(void=True)
        elif self._active and self._active_request == number and self._active.reply is None:
            self._finish()

    def on_failure(self, message: str) -> None:
        if self._active:
            self._active.failure = message

    def on_heard(self, heard: Heard) -> None:
        self.cut(heard.reply, "turn_detected")
        if item := self._items.of_reply(heard.reply):
            part = item.body["content"][0]
            part["transcript" if "transcript" in part else "text"] = heard.text

    def cut(self, reply: int, reason: CutReason) -> None:
        if self._active and self._active.reply == reply:
            self._finish(reason)

    def _is_live(self, answer: Answer) -> bool:
        return answer.chunk is not None and answer.chunk.reply > self._closed_reply

    def _open(self, asked: _Asked | None = None) -> Response:
        session = replace(self.session, spoken=asked.spoken) if asked else self.session
        self._active = Response(self._outbox, self._items, session, asked.metadata if asked else None)
        self._has_result, self._active_request = False, asked.number if asked else 0
        return self._active

    def _finish(self, cut: CutReason | None = None) -> None:
        assert self._active
        usage = Usage(*(now - then for now, then in zip(astuple(self._usage), astuple(self._reported), strict=True)))
        self._active.finish(usage, cut)
        self._closed_reply = self._active.reply or self._closed_reply
        self._active, self._reported = None, self._usage
        if asked := self._next:
            self._next = None
            self._open(asked)
            if asked.void:
                self._finish(cut if cut == "client_cancelled" else None)


def _metadata(response: Fields) -> Json | None:
    fields = response.child("metadata")
    if len(fields.values) > _METADATA_PAIRS or any(len(name) > limits.NAME_CHARACTERS for name in fields.values):
        limit = f"{_METADATA_PAIRS} pairs with names of {limits.NAME_CHARACTERS} characters"
        raise response.invalid("metadata", f"is over the limit of {limit}")
    return {name: fields.needed_text(name, _METADATA_CHARACTERS) for name in fields.values} or None
