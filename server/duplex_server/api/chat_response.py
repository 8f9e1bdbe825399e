"""The response to a chat completion in OpenAI's format: one object, or a stream of chunks."""

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence

from duplex_model.engine import Notice, ToolCall, Usage
from duplex_model.messages import Piece
from duplex_server.media.audio_codecs import encode_pcm16
from duplex_server.protocols.wire_json import Json, base64_text, usage_object

_USAGE_NAMES = {
    "input_tokens": "prompt_tokens",
    "output_tokens": "completion_tokens",
    "input_token_details": "prompt_tokens_details",
    "output_token_details": "completion_tokens_details",
}


def warnings_field(warnings: Sequence[Notice]) -> Json:
    return {"warnings": [{"code": each.code, "message": each.message} for each in warnings]} if warnings else {}


class ChatResponse:
    """What both forms share: ids, warnings, tool calls and usage."""

    def __init__(self, model: str, warnings: Iterable[Notice], *, spoken: bool) -> None:
        self.warnings = list(warnings)
        self.calls: list[ToolCall] = []
        self.usage = Usage()
        self.hit_token_limit = False
        self._spoken = spoken
        self._audio_id = f"audio_{secrets.token_hex(12)}"
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        """Each warning is sent once."""
        warnings, self.warnings = self.warnings, []
        return self._head | {"object": kind, "choices": choices} | warnings_field(warnings)

    def _finish_reason(self) -> str:
        return "tool_calls" if self.calls else "length" if self.hit_token_limit else "stop"

    def _tool_calls(self) -> list[Json]:
        return [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.calls
        ]

    def _usage(self) -> Json:
        return {_USAGE_NAMES.get(name, name): value for name, value in usage_object(self.usage, "image_tokens").items()}


class WholeResponse(ChatResponse):
    def body(self, pieces: list[Piece], audio: bytes) -> Json:
        text, thought = "".join(piece.text for piece in pieces), "".join(piece.thought for piece in pieces)
        message: Json = {"role": "assistant", "content": text or (None if self.calls else ""), "refusal": None}
        if self._spoken and (text or audio or not self.calls):
            fields = {"id": self._audio_id, "data": base64_text(audio), "expires_at": self._head["created"]}
            message |= {"content": None, "audio": fields | {"transcript": text}}
        if thought:
            message["reasoning_content"] = thought
        if self.calls:
            message["tool_calls"] = self._tool_calls()
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self._finish_reason()}
        return self._envelope("chat.completion", [choice]) | {"usage": self._usage()}


class StreamedResponse(ChatResponse):
    """A client joins the strings of every delta. So an id comes once, and base64 has no padding before its end."""

    _begun = False
    _audio_begun = False
    _rest = b""

    def chunks(self, piece: Piece) -> Iterator[Json]:
        yield from self._first_chunk()
        if piece.thought:
            yield self._chunk({"reasoning_content": piece.thought})
        if self._spoken:
            data = self._rest + (b"" if piece.audio is None else encode_pcm16(piece.audio))
            whole = len(data) - len(data) % 6  # three samples are eight characters
            self._rest = data[whole:]
            yield from self._audio(piece.text, data[:whole])
        elif piece.text:
            yield self._chunk({"content": piece.text})

    def final_chunks(self, *, with_usage: bool) -> Iterator[Json]:
        yield from self._first_chunk()
        yield from self._audio("", self._rest)
        for index, call in enumerate(self._tool_calls()):
            yield self._chunk({"tool_calls": [{"index": index, **call}]})
        if self._audio_begun:
            yield self._chunk({"audio": {"expires_at": self._head["created"]}})
        yield self._chunk({}, self._finish_reason())
        if with_usage:
            yield self._envelope("chat.completion.chunk", []) | {"usage": self._usage()}

    def _first_chunk(self) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield self._chunk({"role": "assistant", "content": None if self._spoken else ""})

    def _audio(self, transcript: str, data: bytes) -> Iterator[Json]:
        if transcript or data:
            first = {} if self._audio_begun else {"id": self._audio_id}
            self._audio_begun = True
            yield self._chunk({"audio": first | {"transcript": transcript, "data": base64_text(data)}})

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return self._envelope("chat.completion.chunk", [choice])


class StopSequences:
    """Ends streamed text at the stop sequence that completes first, however the text is split into pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""

    def feed(self, text: str) -> str:
        """Returns the text that cannot be part of a stop sequence, and buffers the rest."""
        if self.stopped:
            return ""
        text = self._held + text
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        starts = range(max(len(text) - max(map(len, self._stops), default=0), 0), len(text))
        safe = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
