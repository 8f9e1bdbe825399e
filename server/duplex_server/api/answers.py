"""An answer in OpenAI's shapes: one completion, or a stream of chunks."""

import base64
import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict

import numpy as np

from duplex_model.engine import Notice, Samples, ToolCall, Usage
from duplex_model.messages import Piece
from duplex_server.media.files import pcm16

Json = dict[str, object]


class Answer:
    """Holds what both shapes end with."""

    def __init__(self, model: str, warnings: Iterable[Notice], *, spoken: bool) -> None:
        self.warnings = list(warnings)
        self.calls: list[ToolCall] = []
        self.usage = Usage()
        self.cut_short = False
        self._spoken = spoken
        self._audio_id = f"audio_{secrets.token_hex(12)}"
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        """Each warning is sent once."""
        warnings, self.warnings = self.warnings, []
        return self._head | {"object": kind, "choices": choices} | ({"warnings": warnings} if warnings else {})

    def _finish_reason(self) -> str:
        return "tool_calls" if self.calls else "length" if self.cut_short else "stop"

    def _tool_calls(self) -> list[Json]:
        return [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.calls
        ]

    def _usage(self) -> Json:
        usage, counts = self.usage, asdict(self.usage)
        return {
            "prompt_tokens": sum(count for name, count in counts.items() if name.startswith("input")),
            "completion_tokens": usage.output_text_tokens + usage.output_audio_tokens,
            "total_tokens": sum(counts.values()),
            "prompt_tokens_details": {
                "text_tokens": usage.input_text_tokens,
                "audio_tokens": usage.input_audio_tokens,
                "image_tokens": usage.input_vision_tokens,
            },
            "completion_tokens_details": {
                "text_tokens": usage.output_text_tokens,
                "audio_tokens": usage.output_audio_tokens,
            },
        }


class Completion(Answer):
    def body(self, pieces: list[Piece], audio: bytes) -> Json:
        text, thought = "".join(piece.text for piece in pieces), "".join(piece.thought for piece in pieces)
        message: Json = {"role": "assistant", "content": text or (None if self.calls else ""), "refusal": None}
        if self._spoken and (text or audio or not self.calls):
            sound = {"id": self._audio_id, "data": _base64(audio), "expires_at": self._head["created"]}
            message |= {"content": None, "audio": sound | {"transcript": text}}
        if thought:
            message["reasoning_content"] = thought
        if self.calls:
            message["tool_calls"] = self._tool_calls()
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self._finish_reason()}
        return self._envelope("chat.completion", [choice]) | {"usage": self._usage()}


class Chunks(Answer):
    """A client joins the strings of every delta. So an id comes once, and base64 has no padding before its end."""

    _begun = False
    _audio_begun = False
    _rest = b""

    def of(self, piece: Piece) -> Iterator[Json]:
        yield from self._opening()
        if piece.thought:
            yield self._chunk({"reasoning_content": piece.thought})
        if self._spoken:
            sound = self._rest + (b"" if piece.audio is None else pcm16(piece.audio))
            whole = len(sound) - len(sound) % 6  # three samples are eight characters
            self._rest = sound[whole:]
            yield from self._audio(piece.text, sound[:whole])
        elif piece.text:
            yield self._chunk({"content": piece.text})

    def ending(self, *, with_usage: bool) -> Iterator[Json]:
        yield from self._opening()
        yield from self._audio("", self._rest)
        for index, call in enumerate(self._tool_calls()):
            yield self._chunk({"tool_calls": [{"index": index, **call}]})
        if self._audio_begun:
            yield self._chunk({"audio": {"expires_at": self._head["created"]}})
        yield self._chunk({}, self._finish_reason())
        if with_usage:
            yield self._envelope("chat.completion.chunk", []) | {"usage": self._usage()}

    def _opening(self) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield self._chunk({"role": "assistant", "content": None if self._spoken else ""})

    def _audio(self, transcript: str, sound: bytes) -> Iterator[Json]:
        if transcript or sound:
            first = {} if self._audio_begun else {"id": self._audio_id}
            self._audio_begun = True
            yield self._chunk({"audio": first | {"transcript": transcript, "data": _base64(sound)}})

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return self._envelope("chat.completion.chunk", [choice])


def speech_of(pieces: list[Piece]) -> Samples:
    return np.concatenate([np.zeros(0, np.float32), *(piece.audio for piece in pieces if piece.audio is not None)])


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
