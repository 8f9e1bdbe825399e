"""The events of one response, from `response.created` to `response.done`."""

import binascii
from typing import Literal

from duplex_model.engine import OUTPUT_RATE, ReplyChunk, ToolCall, Usage
from duplex_server.media.codecs import Resampler
from duplex_server.protocols.openai.items import Item, Items, new_item
from duplex_server.protocols.openai.session import Session, modalities
from duplex_server.protocols.openai.wire import Json, Outbox, new_id

CutReason = Literal["turn_detected", "client_cancelled"]


class Response:
    def __init__(self, outbox: Outbox, items: Items, session: Session, metadata: Json | None = None) -> None:
        self.id = new_id("resp")
        self._outbox, self._items, self._session, self._metadata = outbox, items, session, metadata
        self._resampler = Resampler(OUTPUT_RATE, session.output_format.rate)
        self._output: list[Item] = []
        self._message: Item | None = None
        self._place: Json = {}  # of the message's one part
        self._text = self.failure = ""
        self._words = "output_audio_transcript" if session.spoken else "output_text"
        self._field = "transcript" if session.spoken else "text"
        outbox.add("response.created", response=self._describe("in_progress"))

    @property
    def reply(self) -> int | None:
        return self._message.reply if self._message else None

    def speak(self, chunk: ReplyChunk) -> None:
        if not self._message:
            self._message = new_item("message", status="in_progress", role="assistant", content=[])
            self._message.reply = chunk.reply
            self._place = self._add(self._message) | {"content_index": 0}
            self._outbox.add("response.content_part.added", **self._place, part=self._part())
        if chunk.text:
            self._text += chunk.text
            self._outbox.add(f"response.{self._words}.delta", **self._place, delta=chunk.text)
        if self._session.spoken and chunk.audio is not None:
            data = self._session.output_format.encode(self._resampler.feed(chunk.audio))
            if data:
                delta = binascii.b2a_base64(data, newline=False).decode()
                self._outbox.add("response.output_audio.delta", **self._place, delta=delta)

    def call(self, call: ToolCall) -> None:
        item = new_item("function_call", status="in_progress", call_id=call.id, name=call.name, arguments="")
        place = self._add(item) | {"call_id": call.id}
        self._items.note_call(call)
        self._outbox.add("response.function_call_arguments.delta", **place, delta=call.arguments)
        self._outbox.add("response.function_call_arguments.done", **place, name=call.name, arguments=call.arguments)
        self._close(item, status="completed", arguments=call.arguments)

    def finish(self, usage: Usage, cut: CutReason | None) -> None:
        if self._message:
            if self._session.spoken:
                self._outbox.add("response.output_audio.done", **self._place)
            self._outbox.add(f"response.{self._words}.done", **self._place, **{self._field: self._text})
            part = self._part()
            self._outbox.add("response.content_part.done", **self._place, part=part)
            content = [part | {"type": f"output_{part['type']}"}]
            self._close(self._message, status="incomplete" if cut else "completed", content=content)
        response = self._describe("cancelled" if cut else "completed") | {"usage": _describe_usage(usage)}
        if cut:
            response["status_details"] = {"type": "cancelled", "reason": cut}
        elif self.failure:
            error = {"type": "server_error", "code": "chat_failed", "message": self.failure}
            response |= {"status": "failed", "status_details": {"type": "failed", "error": error}}
        self._outbox.add("response.done", response=response)

    def _part(self) -> Json:
        return {"type": modalities(self._session.spoken)[0], self._field: self._text}

    def _add(self, item: Item) -> Json:
        place = {"response_id": self.id, "output_index": len(self._output)}
        self._output.append(item)
        self._outbox.add("response.output_item.added", **place, item=item.body)
        self._items.add(item)
        return place | {"item_id": item.id}

    def _close(self, item: Item, **fields: object) -> None:
        item.body |= fields
        self._items.announce("done", item)
        index = self._output.index(item)
        self._outbox.add("response.output_item.done", response_id=self.id, output_index=index, item=item.body)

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
            "audio": {"output": {"format": session.output_format.describe(), "voice": session.voice or "default"}},
            "usage": None,
            "metadata": self._metadata,
        }


def _describe_usage(usage: Usage) -> Json:
    heard = {
        "text_tokens": usage.input_text_tokens,
        "audio_tokens": usage.input_audio_tokens,
        "image_tokens": usage.input_vision_tokens,
    }
    said = {"text_tokens": usage.output_text_tokens, "audio_tokens": usage.output_audio_tokens}
    return {
        "total_tokens": sum(heard.values()) + sum(said.values()),
        "input_tokens": sum(heard.values()),
        "output_tokens": sum(said.values()),
        "input_token_details": heard | {"cached_tokens": 0},
        "output_token_details": said,
    }
