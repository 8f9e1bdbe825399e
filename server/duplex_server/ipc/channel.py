"""Sends messages, and open sockets, between two of the server's own processes.

Both use pickles, which is safe here: each end is our own code, and nobody else has the sockets.
"""

import asyncio
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any, cast

_LENGTH = struct.Struct("<Q")
_LABEL_BYTES = 2048


class Channel(asyncio.Protocol):
    """A stream of messages without flow control. `send` never waits, so its users must bound what they send."""

    _transport: asyncio.Transport

    def __init__(self, on_message: Callable[..., None]) -> None:
        """`on_message` gets the arguments of the other end's `send`."""
        self.lost = asyncio.Event()
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._unsent: list[bytes] = []

    async def connect(self, end: socket.socket) -> None:
        await self._loop.create_unix_connection(lambda: self, sock=end)

    def send(self, *message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        if not self._unsent:
            self._loop.call_soon(self.flush)  # one write, and one wake-up, for all that this pass sends
        self._unsent += (_LENGTH.pack(len(data)), data)

    def close(self) -> None:
        self.flush()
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
            message = pickle.loads(buffer[_LENGTH.size : end])
            del buffer[:end]
            self._on_message(*message)

    def flush(self) -> None:
        """Writes now what would be written at the end of this pass."""
        data, self._unsent = b"".join(self._unsent), []
        if data and not self._transport.is_closing():
            self._transport.write(data)


class SocketChannel:
    """Passes open sockets, each with a small label, over one end of a pair of datagram sockets."""

    def __init__(self, end: socket.socket) -> None:
        self._end, self._loop = end, asyncio.get_running_loop()
        end.setblocking(False)

    def listen(self, on_socket: Callable[[socket.socket, Any], object]) -> None:
        def receive() -> None:
            label, descriptors, *_ = socket.recv_fds(self._end, _LABEL_BYTES, 1)
            for descriptor in descriptors:  # none if this process has too many open files
                (passed := socket.socket(fileno=descriptor)).set_inheritable(False)
                on_socket(passed, pickle.loads(label))

        self._loop.add_reader(self._end.fileno(), receive)

    def send(self, passed: socket.socket, label: object = None) -> bool:
        """Closes this process's copy. Returns False, and keeps it, if the other process has gone or is far behind."""
        try:
            socket.send_fds(self._end, [pickle.dumps(label)], [passed.fileno()])
        except OSError:
            return False
        passed.close()
        return True

    def close(self) -> None:
        self._loop.remove_reader(self._end.fileno())
        self._end.close()
