"""What differs between telephone providers. All of them stream µ-law at 8 kHz, and play what they are sent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from duplex_server.protocols.wire_json import Json


class IncomingCall(NamedTuple):
    id: str  # the provider's
    caller: str  # a number, if it is known
    dialled: str


@dataclass(frozen=True)
class StreamStarted:
    stream_id: str


@dataclass(frozen=True)
class Media:
    data: bytes


@dataclass(frozen=True)
class KeyPressed:
    key: str


@dataclass(frozen=True)
class MarkReached:
    name: str


@dataclass(frozen=True)
class StreamStopped:
    pass


StreamEvent = StreamStarted | Media | KeyPressed | MarkReached | StreamStopped


class Provider(Protocol):
    """A module of this package."""

    SECRET_OPTION: str  # the field of `ServerOptions`
    ANSWER_TYPE: str
    BUSY: str

    def is_signed(self, secret: str, url: str, headers: Mapping[str, str], form: Sequence[tuple[str, str]]) -> bool: ...

    def incoming_call(self, form: Mapping[str, str]) -> IncomingCall: ...

    def answer(self, stream_url: str) -> str:
        """Has the provider open the stream, and hang up when that closes."""

    def read(self, message: Json) -> StreamEvent | None:
        """Raises `MalformedError`."""

    def media(self, stream_id: str, data: bytes) -> Json: ...

    def mark(self, stream_id: str, name: str) -> Json:
        """It comes back when the audio before it has been played, or cleared."""

    def clear(self, stream_id: str) -> Json: ...
