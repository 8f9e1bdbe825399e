"""What the engine's process and its clients send each other. Each message is a `Kind`, a call's number and a payload.

All calls of a client share one channel. A slow call is held back by its own `Flow`, so it blocks no other.
"""

import asyncio
from collections import deque
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Generic, TypeVar

from duplex_model.engine import (
    Audio,
    CallOptions,
    Frames,
    Input,
    Instruct,
    Note,
    Output,
    ReplyChunk,
    Respond,
    Text,
    UnitResult,
)
from duplex_model.messages import ChatOutput, ChatRequest, Piece
from duplex_model.speech.whisper import WhisperRequest
from duplex_server.ipc.channel import Channel

WINDOW_BYTES = 512 * 1024  # in flight for one call in one direction, plus the item that crosses this mark
_ITEM_BYTES = 1024  # charged on top of an item's media, so that empty items are bounded too


@dataclass(frozen=True)
class OptionsCheck:
    options: CallOptions


OpenRequest = CallOptions | ChatRequest | OptionsCheck | WhisperRequest


class Kind(IntEnum):
    LOAD = auto()  # to the engine: the factory
    LOADED = auto()  # from it: EngineInfo or StartupError
    VITALS = auto()  # from it, once a second: its vitals, and its batches
    OPEN = auto()  # to the engine: the call's id for the log, its Caller, and an OpenRequest
    OPENED = auto()  # from it: the prompt's Usage, or what Whisper has Decoded
    ITEM = auto()  # either way: an Input or an Output
    CREDIT = auto()  # either way: bytes of items that were read
    END = auto()  # from the engine: the error that stopped the outputs, or None
    CLOSE = auto()  # to the engine
    CLOSED = auto()  # from it: the call's memory is free


Sent = TypeVar("Sent", bound=Input | Output | ChatOutput)
Received = TypeVar("Received", bound=Input | Output | ChatOutput)


class Flow(Generic[Sent, Received]):
    """One end of one call's items. The sender spends credit, which the other end returns as it reads them."""

    def __init__(self, channel: Channel, call: int) -> None:
        self._channel = channel
        self._call = call
        self._credit = WINDOW_BYTES
        self._owed = 0
        self._inbox: deque[Received] = deque()
        self._ended = False
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()

    async def put(self, item: Sent) -> None:
        """Waits for credit. An item for a flow that has ended is dropped."""
        while self._credit <= 0 and not self._ended:
            self._writable.clear()
            await self._writable.wait()
        if not self._ended:
            self._credit -= _cost(item)
            self._channel.send(Kind.ITEM, self._call, item)

    async def get(self) -> Received | None:
        """None once the flow has ended and every item has been taken."""
        while not self._inbox:
            if self._ended:
                return None
            self._readable.clear()
            await self._readable.wait()
        item = self._inbox.popleft()
        self._owed += _cost(item)
        if self._owed >= WINDOW_BYTES // 2:
            self._channel.send(Kind.CREDIT, self._call, self._owed)
            self._owed = 0
        return item

    def deliver(self, item: Received) -> None:
        if not self._ended:
            self._inbox.append(item)
            self._readable.set()

    def grant(self, credit: int) -> None:
        self._credit += credit
        self._writable.set()

    def end(self) -> None:
        self._ended = True
        self._readable.set()
        self._writable.set()


def _cost(item: Input | Output | ChatOutput) -> int:
    match item:
        case Audio(samples):
            return _ITEM_BYTES + samples.nbytes
        case UnitResult(chunk=ReplyChunk() as chunk):
            return _cost(chunk)
        case ReplyChunk(audio=audio) | Piece(audio=audio) if audio is not None:
            return _ITEM_BYTES + audio.nbytes
        case Frames(images):
            return _ITEM_BYTES + sum(map(len, images))
        case Text(text) | Note(text=text) | Respond(text) | Instruct(str(text)):
            return _ITEM_BYTES + len(text)
        case _:
            return _ITEM_BYTES
