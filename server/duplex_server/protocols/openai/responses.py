"""Maps the engine's replies and tool calls to responses, and sends each response's events."""

from dataclasses import astuple, replace
from typing import Literal, NamedTuple

from duplex_model.engine import OUTPUT_RATE, Calls, Heard, ReplyChunk, Respond, ToolCall, Truncate, Usage
from duplex_model.history import Item, call_item, reply_item
from duplex_server.events import Answer, Audience, Cancel
from duplex_server.media.audio_codecs import Resampler
from duplex_server.protocols.openai.items import Items, WireItem, wire_item
from duplex_server.protocols.openai.messages import ItemTruncate, ResponseOptions
from duplex_server.protocols.openai.outbox import Outbox, new_id
from duplex_server.protocols.openai.session import SessionConfig, chosen_tools, extra_fields, modalities
from duplex_server.protocols.validation import RefusedError
from duplex_server.protocols.wire_json import Json, base64_text, usage_object

CancelReason = Literal["turn_detected", "client_cancelled"]


class Response:
    """The events of one response, from `response.created` to `response.done`."""

    def __init__(
        self, outbox: Outbox, items: Items | None, session: SessionConfig, metadata: Json | None, to: Audience = "all"
    ) -> None:
        """Without `items` it is out of band."""
        self.id, self.to = new_id("resp"), to
        self._outbox, self._items, self._session, self._metadata = outbox, items, session, metadata
        self._resampler = Resampler(OUTPUT_RATE, session.output_format.rate)
        self._output: list[WireItem] = []
        self._message: WireItem | None = None
        self._location: Json = {}  # the fields that locate the message's one part
        self._text = self.failure = ""
        self.at_limit = False
        self._text_event = "output_audio_transcript" if session.spoken else "output_text"
        self._text_field = "transcript" if session.spoken else "text"
        self._send("response.created", response=self._describe("in_progress"))

    @property
    def reply(self) -> int | None:
        return self._message.reply if self._message else None

    def add_chunk(self, chunk: ReplyChunk) -> None:
        if not self._message:
            self._message = self._new_item(reply_item(chunk.reply), "message", role="assistant", content=[])
            self._message.reply = chunk.reply
            self._location = self._add(self._message) | {"content_index": 0}
            self._send("response.content_part.added", **self._location, part=self._part())
        self.at_limit = chunk.at_limit
        if chunk.text:
            self._text += chunk.text
            self._send(f"response.{self._text_event}.delta", **self._location, delta=chunk.text)
        if self._session.spoken and chunk.audio is not None:
            data = self._session.output_format.encode(self._resampler.feed(chunk.audio))
            if data:
                self._outbox.add("response.output_audio.delta", "caller", **self._location, delta=base64_text(data))

    def add_call(self, call: ToolCall) -> None:
        item = self._new_item(call_item(call.id), "function_call", call_id=call.id, name=call.name, arguments="")
        location = self._add(item) | {"call_id": call.id}
        self._send("response.function_call_arguments.delta", **location, delta=call.arguments)
        self._send("response.function_call_arguments.done", **location, name=call.name, arguments=call.arguments)
        self._close(item, status="completed", arguments=call.arguments)

    def finish(self, usage: Usage, cut: CancelReason | None) -> None:
        if self._message:
            if self._session.spoken:
                self._send("response.output_audio.done", **self._location)
            self._send(f"response.{self._text_event}.done", **self._location, **{self._text_field: self._text})
            part = self._part()
            self._send("response.content_part.done", **self._location, part=part)
            content = [part | {"type": f"output_{part['type']}"}]
            self._close(self._message, status="incomplete" if cut or self.at_limit else "completed", content=content)
        response = self._describe("cancelled" if cut else "completed")
        response["usage"] = usage_object(usage, "image_tokens", cached_tokens=0)
        if cut:
            response["status_details"] = {"type": "cancelled", "reason": cut}
        elif self.failure:
            error = {"type": "server_error", "code": "chat_failed", "message": self.failure}
            response |= {"status": "failed", "status_details": {"type": "failed", "error": error}}
        elif self.at_limit:
            response |= {
                "status": "incomplete",
                "status_details": {"type": "incomplete", "reason": "max_output_tokens"},
            }
        self._send("response.done", response=response)

    def _send(self, kind: str, **fields: object) -> None:
        self._outbox.add(kind, self.to, **fields)

    def _part(self) -> Json:
        return {"type": modalities(self._session.spoken)[0], self._text_field: self._text}

    def _new_item(self, item_id: str, kind: str, **fields: object) -> WireItem:
        self.failure = ""  # it was that of an earlier attempt
        known = self._items and self._items.history.find(item_id)
        return wire_item(known or Item(item_id), kind, None, "in_progress", **fields)

    def _add(self, item: WireItem) -> Json:
        location = {"response_id": self.id, "output_index": len(self._output)}
        self._output.append(item)
        self._send("response.output_item.added", **location, item=item.body)
        if self._items:
            self._items.announce(item)
        return location | {"item_id": item.id}

    def _close(self, item: WireItem, **fields: object) -> None:
        item.body |= fields
        if self._items:
            self._items.send_event("done", item)
        index = self._output.index(item)
        self._send("response.output_item.done", response_id=self.id, output_index=index, item=item.body)

    def _describe(self, status: str) -> Json:
        session = self._session
        return {
            "object": "realtime.response",
            "id": self.id,
            "status": status,
            "status_details": None,
            "output": [item.body for item in self._output],
            "output_modalities": modalities(session.spoken),
            "max_output_tokens": session.max_tokens or "inf",
            "audio": {"output": session.describe_output()},
            "usage": None,
            "metadata": self._metadata,
            **({} if self._items else {"conversation_id": None}),
        }


class _Requested(NamedTuple):
    spoken: bool
    metadata: Json | None
    number: int
    empty: bool = False  # the engine will send no reply for it


class Responses:
    """A call's responses. One is active at a time, and one more may wait behind it after a tool result."""

    def __init__(self, outbox: Outbox, items: Items, session: SessionConfig, first_number: int = 0) -> None:
        """Its requests have numbers above `first_number`, which sets them apart from another protocol's."""
        self._first_number = first_number
        self._outbox, self._items, self.session = outbox, items, session
        self.can_speak = self.has_tools = True
        self._active: Response | None = None
        self._next: _Requested | None = None
        self._has_result = False  # since the active response began
        self.latest_reply = self._closed_reply = 0
        self._requests = self._cancelled_requests = first_number  # of `response.create`: now, and at the latest cancel
        self._active_request = 0
        self._usage = self._reported = Usage()

    def on_tool_result(self) -> None:
        self._has_result = True

    def create(self, options: ResponseOptions) -> Respond:
        if getattr(options, "input", None):
            problem = 'response.input is supported only out of band, with response.conversation set to "none".'
            raise RefusedError("unsupported_out_of_band_response", problem, "response.input")
        spoken = None if options.output_modalities is None else "audio" in options.output_modalities
        is_spoken = self.session.spoken if spoken is None else spoken and self.can_speak
        requested = _Requested(is_spoken, options.metadata or None, self._requests + 1)
        tools, must_call = None, False
        if options.tool_choice is not None:
            tools, must_call = chosen_tools(self.session.tools, options.tool_choice, self.has_tools, "response")
        if self._active and (self._next or not self._has_result):
            problem = f"The response {self._active.id} is still active. Wait for response.done, or cancel it."
            raise RefusedError("conversation_already_has_active_response", problem)
        if spoken and not self.can_speak:
            self._outbox.warn("already_started", "The call started without speech, so the response is text.")
        self._outbox.warn_of_fields(extra_fields(options, "response"))
        if self._active:
            self._next = requested
        else:
            self._open(requested)
        self._requests = requested.number
        return Respond(options.instructions, requested.number, tools, must_call)

    def cancel(self, response_id: str | None) -> Cancel:
        if not self._active or response_id not in (None, self._active.id):
            # LiveKit knows this error by its first words.
            raise RefusedError("response_cancel_not_active", "Cancellation failed: no such response is active.")
        self._cancelled_requests = self._requests
        while self._active:  # the engine also drops a request that was waiting
            self._finish("client_cancelled")
        return Cancel()

    def truncate(self, event: ItemTruncate, reason: CancelReason) -> Truncate:
        item, end_ms = self._items.require(event.item_id, "item_truncate_invalid_item_id"), event.audio_end_ms
        if item.reply is None:
            raise RefusedError("unsupported_content_type", "Only the assistant's own speech can be cut.", "item_id")
        self.cut(item.reply, reason)
        self._outbox.add("conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=end_ms)
        return Truncate(item.reply, end_ms / 1000)

    def begins_reply(self, answer: Answer) -> bool:
        return self._is_live(answer) and not (self._active and self._active.reply == answer.reply)

    def on_answer(self, answer: Answer) -> None:
        self._usage, chunk = answer.usage, answer.chunk
        self.latest_reply = chunk.reply if chunk else self.latest_reply
        if not chunk or not self._is_live(answer):
            return
        if self._first_number < chunk.answers <= self._cancelled_requests:  # it was in flight at the cancel
            self._closed_reply = chunk.reply
            self._items.history.remove(reply_item(chunk.reply))
            return
        if self._active and self._active.reply not in (None, answer.reply):
            self._finish()
        (self._active or self._open()).add_chunk(chunk)
        if chunk.last:
            self._finish("turn_detected" if chunk.interrupted else None)

    def on_calls(self, calls: Calls) -> None:
        response = self._active or self._open()
        for call in calls.calls:
            response.add_call(call)
        if response.reply is None:
            self._finish()

    def on_no_reply(self, number: int) -> None:
        if self._next and self._next.number == number:
            self._next = self._next._replace(empty=True)
        elif self._active and self._active_request == number and self._active.reply is None:
            self._finish()

    def on_failure(self, message: str) -> None:
        response = self._active or self._open()
        response.failure = message
        if response.reply is None and not self._active_request:  # neither a last chunk nor `NoReply` follows
            self._finish()

    def on_heard(self, heard: Heard) -> None:
        self.cut(heard.reply, "turn_detected")
        if wire := self._items.of(reply_item(heard.reply)):
            part = wire.body["content"][0]
            part["transcript" if "transcript" in part else "text"] = wire.item.text

    def cut(self, reply: int, reason: CancelReason) -> None:
        if self._active and self._active.reply == reply:
            self._finish(reason)

    def _is_live(self, answer: Answer) -> bool:
        return answer.chunk is not None and answer.chunk.reply > self._closed_reply

    def _open(self, requested: _Requested | None = None) -> Response:
        session = replace(self.session, spoken=requested.spoken) if requested else self.session
        self._active = Response(self._outbox, self._items, session, requested.metadata if requested else None)
        self._has_result, self._active_request = False, requested.number if requested else 0
        return self._active

    def _finish(self, cut: CancelReason | None = None) -> None:
        assert self._active
        usage = Usage(*(now - then for now, then in zip(astuple(self._usage), astuple(self._reported), strict=True)))
        self._active.finish(usage, cut)
        self._closed_reply = self._active.reply or self._closed_reply
        self._active, self._reported = None, self._usage
        if requested := self._next:
            self._next = None
            self._open(requested)
            if requested.empty:
                self._finish(cut if cut == "client_cancelled" else None)
