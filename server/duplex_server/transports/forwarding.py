"""Joins a client's connection to a call in another front end.

A resumed connection, or a sideband, may reach any front end. Its TLS state cannot move, so that front end relays
its messages. It reads one side only as fast as the other takes them, so the call's limits reach the client.
"""

import asyncio
import pickle
import socket
import struct
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import Socket

_LENGTH = struct.Struct("<I")
_GOING_AWAY = 1001


class ForwardedSocket:
    """A `Socket` over a stream between two of our processes. It carries messages, and last a close code."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer = reader, writer
        self._length: int | None = None  # kept, since a read may be cancelled between its two steps

    async def receive(self) -> Any:
        try:
            if self._length is None:
                (self._length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            data, self._length = await self._reader.readexactly(self._length), None
        except (asyncio.IncompleteReadError, OSError):
            raise EndOfCallError(Cause.DISCONNECTED) from None
        return pickle.loads(data)

    async def send(self, message: object) -> None:
        data = pickle.dumps(message)
        try:
            self.writer.write(_LENGTH.pack(len(data)) + data)
            await self.writer.drain()
        except (OSError, RuntimeError):  # uvloop raises the latter once the stream has closed
            raise EndOfCallError(Cause.DISCONNECTED) from None

    async def close(self, code: int) -> None:
        with suppress(EndOfCallError):
            await self.send(code)

    async def refuse(self, refusal: EndOfCallError) -> None:
        """`forward` raises it."""
        with suppress(EndOfCallError):
            await self.send(refusal)


async def forward(
    client: Socket, call_id: str, header: object, route_socket: Callable[[socket.socket, str], None]
) -> bool:
    """Returns when either side has closed: False if the other front end sent nothing at all."""
    ours, theirs = socket.socketpair()
    route_socket(theirs, call_id[: limits.NAME_CHARACTERS])
    answered, message = False, None
    async with _stream(ours) as call:
        inward = asyncio.create_task(_copy_inward(client, call, header))
        try:
            with suppress(EndOfCallError, TimeoutError):
                while not isinstance(message := await call.receive(), int | EndOfCallError):
                    answered = True
                    async with asyncio.timeout(limits.SEND_TIMEOUT_S + 5):  # the call gives up first
                        await client.send(message)
                if isinstance(message, int):
                    await client.close(message)
                    return True
        finally:
            inward.cancel()
    if isinstance(message, EndOfCallError):
        raise message
    if answered:
        await client.close(_GOING_AWAY)
    return answered


@asynccontextmanager
async def accept(end: socket.socket) -> AsyncIterator[tuple[ForwardedSocket, Any]]:
    """The other end of `forward`. Yields the socket and the header, which is None if the sender has gone."""
    async with _stream(end) as forwarded:
        header = None
        with suppress(EndOfCallError):
            header = await forwarded.receive()
        yield forwarded, header


@asynccontextmanager
async def _stream(end: socket.socket) -> AsyncIterator[ForwardedSocket]:
    stream = ForwardedSocket(*await asyncio.open_unix_connection(sock=end))
    try:
        yield stream
    finally:
        stream.writer.close()


async def _copy_inward(client: Socket, call: ForwardedSocket, header: object) -> None:
    with suppress(EndOfCallError):
        await call.send(header)
        while True:
            await call.send(await client.receive())
    with suppress(OSError, RuntimeError):
        call.writer.write_eof()
