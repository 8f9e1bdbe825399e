"""What a call yields. `reply` is a spoken turn's number, or None without the `audio` and `playback` extensions."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from duplex_model.engine import Samples

_REPLY_NUMBERS = 2**16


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


@dataclass(frozen=True)
class Audio(Event):
    sample_count: int
    _decode: Callable[[], Samples] = field(compare=False, repr=False)  # a load test never needs most of its sound
    reply: int | None = None

    @cached_property
    def samples(self) -> Samples:
        """Mono at 24 kHz."""
        return self._decode()


@dataclass(frozen=True)
class TurnEnd(Event):
    reply: int | None = None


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


@dataclass(frozen=True)
class ToolCall(Event):
    tool_call_id: str
    name: str
    arguments: str  # JSON, as the model wrote it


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
