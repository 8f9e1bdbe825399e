"""Messages between the server and a process of its own, such as the engine's, over one socket that every call shares.

Both ends always read the socket. A call that is slow is held back by its own `Flow`, so it blocks no other.
"""

import asyncio
import pickle
import socket
import struct
from collections import deque
from collections.abc import Callable
from enum import IntEnum, auto
from typing import Any, Generic, TypeVar, cast

import numpy as np

from duplex_model.engine import (
    INPUT_RATE,
    Audio,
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
from duplex_model.messages import ChatOutput, Piece

WINDOW_BYTES = 512 * 1024  # in flight for one call in one direction, plus the item that crosses this mark
_ITEM_BYTES = 1024  # charged on top of an item's media, so that empty items are bounded too
_MOST_PIECES = 100
_LENGTH = struct.Struct("<Q")


class Kind(IntEnum):
    LOAD = auto()  # to the engine: the factory
    LOADED = auto()  # from it: EngineInfo or StartupError
    OPEN = auto()  # to the engine: the call's id for the log, and CallOptions or a ChatRequest
    OPENED = auto()  # from it: the prompt's Usage
    ITEM = auto()  # either way: an Input or an Output
    CREDIT = auto()  # either way: bytes of items that were taken
    END = auto()  # from the engine: the error that stopped the outputs, or None
    CLOSE = auto()  # to the engine
    CLOSED = auto()  # from it: the call's memory is free
    VITALS = auto()  # from it, once a second: its vitals, and its batches


class Channel(asyncio.Protocol):
    """Pickles are safe here: both ends are our own code, and nobody else has the socket."""

    _transport: asyncio.Transport

    def __init__(self, on_message: Callable[[Kind, int, Any], None]) -> None:
        self.lost = asyncio.Event()
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._unsent: list[bytes] = []

    async def connect(self, end: socket.socket) -> None:
        await self._loop.create_unix_connection(lambda: self, sock=end)

    def send(self, kind: Kind, call: int = 0, payload: object = None) -> None:
        data = pickle.dumps((kind.value, call, payload), pickle.HIGHEST_PROTOCOL)
        if not self._unsent:
            self._loop.call_soon(self._flush)  # one write, and one wake-up, for all that this pass sends
        self._unsent += (_LENGTH.pack(len(data)), data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost.set()

    def data_received(self, data: bytes) -> None:
        buffer = self._received
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            kind, call, payload = pickle.loads(buffer[_LENGTH.size : end])
            del buffer[:end]
            self._on_message(Kind(kind), call, payload)

    def _flush(self) -> None:
        data, self._unsent = b"".join(self._unsent), []
        if data and not self._transport.is_closing():
            self._transport.write(data)


Sent = TypeVar("Sent", bound=Input | Output | ChatOutput)
Received = TypeVar("Received", bound=Input | Output | ChatOutput)


class Flow(Generic[Sent, Received]):
    """One end of one call's items. The sender spends credit, which the other end returns as it takes them."""

    def __init__(self, link: Channel, call: int) -> None:
        self._link = link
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
            self._link.send(Kind.ITEM, self._call, item)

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
            self._link.send(Kind.CREDIT, self._call, self._owed)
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


class UnitGatherer:
    """Joins a second's pieces of sound, for an engine that would only do the same. It spares both ends 24 messages."""

    def __init__(self) -> None:
        self._pieces: list[Audio] = []
        self._samples = 0

    def take(self, item: Input) -> list[Input]:
        """What must be sent now. Any other item keeps its place among the samples."""
        if not isinstance(item, Audio):
            return [*self._joined(), item]
        units, self._samples = divmod(self._samples + len(item.samples), INPUT_RATE)
        if units and self._samples:  # it reaches into the next unit, which must not get an earlier piece's id
            return [*self._joined(), item]
        self._pieces.append(item)
        return self._joined() if units or len(self._pieces) >= _MOST_PIECES else []

    def _joined(self) -> list[Input]:
        pieces, self._pieces = self._pieces, []
        input_id = next((piece.input_id for piece in reversed(pieces) if piece.input_id), None)
        detected = all(piece.speech is not None for piece in pieces)
        speech = tuple(each for piece in pieces for each in piece.speech or ()) if detected else None
        return [Audio(np.concatenate([piece.samples for piece in pieces]), input_id, speech)] if pieces else []


def _cost(item: Input | Output | ChatOutput) -> int:
    match item:
        case Audio(samples):
            return _ITEM_BYTES + samples.nbytes
        case UnitResult(chunk=ReplyChunk(audio=audio)) | ReplyChunk(audio=audio) | Piece(audio=audio) if (
            audio is not None
        ):
            return _ITEM_BYTES + audio.nbytes
        case Frames(images):
            return _ITEM_BYTES + sum(map(len, images))
        case Text(text) | Note(text=text) | Respond(text) | Instruct(str(text)):
            return _ITEM_BYTES + len(text)
        case _:
            return _ITEM_BYTES
