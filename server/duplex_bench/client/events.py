"""The events that a call yields, and their parsing from the server's messages. It does no I/O.

`reply` is a spoken turn's number, or None without the `audio` and `playback` extensions.
"""

import binascii
import math
import struct
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import orjson

from duplex_bench.client.opus import SpeechDecoder
from duplex_bench.errors import CallFailedError, CallRefusedError
from duplex_model.engine import OUTPUT_RATE, Samples
from duplex_server.media.audio_codecs import decode_pcm16
from duplex_server.telemetry.playout import Jitter

_REPLY_NUMBERS = 2**16
HEADER = struct.Struct("<BBHI")  # kind, flags, reply, seq
PCM16, OPUS, IMAGE = 1, 2, 3
_FULL_CODES = ("queue_full", "worker_busy", "key_limit")


@dataclass(frozen=True)
class Event:
    received_s: float = field(default_factory=time.perf_counter, kw_only=True, compare=False, repr=False)


@dataclass(frozen=True)
class Queued(Event):
    position: int  # from 1
    queue_length: int
    estimated_wait_s: float | None = None


@dataclass(frozen=True)
class Text(Event):
    text: str
    reply: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict, compare=False, repr=False)
    response_id: str | None = field(default=None, compare=False, repr=False)
    before: tuple[str | int, ...] = field(default=(), compare=False, repr=False)  # as a `Transcript`'s


@dataclass(frozen=True)
class Audio(Event):
    sample_count: int
    _decode: Callable[[], Samples] = field(compare=False, repr=False)  # a load test never needs most of its audio
    reply: int | None = None

    @cached_property
    def samples(self) -> Samples:
        """Mono at 24 kHz."""
        return self._decode()


@dataclass(frozen=True)
class TurnEnd(Event):
    reply: int | None = None
    incomplete: bool = False  # the token limit ended the reply


@dataclass(frozen=True)
class UnitDone(Event):
    index: int
    spoke: bool = False
    sample_count: int = 0  # of the speech that was part of it
    metrics: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Transcript(Event):
    item_id: str
    text: str
    final: bool
    before: tuple[str | int, ...] = field(default=(), compare=False, repr=False)  # the reply and the text that followed


@dataclass(frozen=True)
class ToolCall(Event):
    tool_call_id: str
    name: str
    arguments: str  # JSON, as the model wrote it


@dataclass(frozen=True)
class Lead(Event):
    reply: int
    lead_ms: float  # for the server's lag, and for the jitter that this client has seen


@dataclass(frozen=True)
class Duck(Event):
    reply: int


@dataclass(frozen=True)
class Unduck(Event):
    reply: int


@dataclass(frozen=True)
class Flush(Event):
    reply: int


@dataclass(frozen=True)
class Truncated(Event):
    reply: int
    text: str
    played_ms: float
    response_id: str | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Notice(Event):
    code: str
    message: str

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


@dataclass(frozen=True)
class Paused(Event):
    timeout_s: float


@dataclass(frozen=True)
class Unpaused(Event):
    pass


@dataclass(frozen=True)
class Resumed(Event):
    pass


def is_later(reply: int, than: int) -> bool:
    """The numbers wrap round."""
    return 0 < (reply - than) % _REPLY_NUMBERS < _REPLY_NUMBERS // 2


def read_json(data: str | bytes) -> dict[str, Any]:
    """Raises `CallFailedError` for a message that ends the call."""
    try:
        message = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        raise CallFailedError("the server sent a message that is not JSON") from error
    match message:
        case {"type": "error", "error": dict(problem)}:
            kind = CallRefusedError if problem.get("code") in _FULL_CODES else CallFailedError
            hint = problem.get("retry_after_s")
            retry_after_s = hint if isinstance(hint, int | float) else None
            raise kind(f"{problem.get('code')}: {problem.get('message')}", problem.get("code"), retry_after_s)
        case {"type": "session.closed"}:
            raise CallFailedError(f"the server closed the call: {message.get('reason')}", message.get("reason"))
        case {"type": str()}:
            return dict(message)
    raise CallFailedError("the server sent a message without a type")


def _decode_base64(text: str) -> Samples:
    try:
        return np.frombuffer(binascii.a2b_base64(text), "<f4")
    except (TypeError, ValueError) as error:
        raise CallFailedError(f"the server sent malformed audio: {error}") from error


class Parser:
    """Holds what a unit's deltas have said so far, and the call's one Opus decoder."""

    def __init__(self, formats: Mapping[str, Any]) -> None:
        self._opus = SpeechDecoder() if formats.get("output") == "opus" else None
        self._packet_samples = formats.get("frame_ms", 0) * OUTPUT_RATE // 1000
        self._unit: int | None = None
        self._announced = (-1, 0)  # over WebRTC: a reply, and its samples so far
        self._jitter = Jitter()
        self._spoke = False
        self._samples = 0
        self._metrics: dict[str, float] = {}

    def frame(self, kind: int, reply: int, body: bytes) -> Iterator[Event]:
        if kind == PCM16 and len(body) % 2 == 0:
            audio = Audio(len(body) // 2, partial(decode_pcm16, body), reply)
        elif kind == OPUS and self._opus:
            audio = Audio(self._packet_samples, partial(self._opus.decode, body), reply)
        else:
            raise CallFailedError(f"the server sent a malformed frame of kind {kind}")
        self._samples += audio.sample_count
        yield audio

    def message(self, message: Mapping[str, Any]) -> Iterator[Event]:
        """A type that it does not know yields nothing."""
        try:
            match message["type"]:
                case "response.output.delta":
                    yield from self._delta(message)
                case "session.queued" | "session.queue_update":
                    yield Queued(message["position"], message["queue_length"], message.get("estimated_wait_s"))
                case "session.warning":
                    yield Notice(message["code"], message["message"])
                case "input.transcript":
                    yield Transcript(message["item_id"], message["text"], message["final"], _followers(message))
                case "response.tool_call":
                    yield ToolCall(message["tool_call_id"], message["name"], message["arguments"])
                case "playback.buffered":
                    yield self._on_track(message["reply"], round(message["audio_ms"] * OUTPUT_RATE / 1000))
                case "playback.lead":
                    allowance_s = self._jitter.allowance_s(_transit_s(message))
                    yield Lead(message["reply"], message["lead_ms"] + 1000 * allowance_s)
                case "playback.duck":
                    yield Duck(message["reply"])
                case "playback.unduck":
                    yield Unduck(message["reply"])
                case "playback.flush":
                    yield Flush(int(message["reply"]))
                case "response.truncated":
                    yield Truncated(message["reply"], message["text"], message["played_ms"], message.get("response_id"))
                case "session.paused":
                    yield Paused(message["timeout_s"])
                case "session.unpaused":
                    yield Unpaused()
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise CallFailedError(f"the server sent a malformed {message['type']}: {error!r}") from error

    def _on_track(self, reply: int, total: int) -> Audio:
        """Audio that a WebRTC track will bring."""
        count = total - (self._announced[1] if self._announced[0] == reply else 0)
        self._announced, self._samples = (reply, total), self._samples + count
        return Audio(count, lambda: np.zeros(0, np.float32), reply)

    def _delta(self, delta: Mapping[str, Any]) -> Iterator[Event]:
        kind, reply = delta["kind"], delta.get("reply")
        if "chunk_index" in delta:
            self._unit, self._spoke, self._metrics = int(delta["chunk_index"]), False, {}
            self._jitter.add(_transit_s(delta))
            if "text" not in delta and "audio" not in delta:  # so the frames before it came beside the units
                self._samples = 0
        metrics = {
            name: value for name, value in (delta.get("metrics") or {}).items() if isinstance(value, int | float)
        }
        if kind == "text" and delta["text"]:
            yield Text(delta["text"], reply, metrics, delta.get("response_id"), _followers(delta))
        if audio := delta.get("audio"):
            count = len(audio) * 3 // 4 // 4  # base64 of float32; the floor drops its padding
            self._samples += count
            yield Audio(count, partial(_decode_base64, audio), reply)
        self._spoke |= kind in ("text", "audio", "speak")
        self._metrics |= metrics
        if delta.get("unit_done"):
            if self._unit is None:
                raise CallFailedError("the first delta of a unit had no chunk_index")
            yield UnitDone(self._unit, self._spoke, self._samples, dict(self._metrics))
            self._unit = None
        if self._unit is None:
            self._samples = 0
        if kind == "listen" and "text" in delta:
            yield TurnEnd(reply, delta.get("incomplete") is True)


def _transit_s(message: Mapping[str, Any]) -> float:
    """NaN, which `Jitter` ignores, for a message without its time of sending."""
    sent_s = message.get("server_send_ts")
    return time.perf_counter() - sent_s if isinstance(sent_s, int | float) else math.nan


def _followers(message: Mapping[str, Any]) -> tuple[str | int, ...]:
    later = message.get("before", {})
    return tuple(later[name] for name in ("response_id", "text") if name in later)
