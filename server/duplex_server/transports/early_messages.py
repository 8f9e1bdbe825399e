"""Buffers what a client sends while it waits for a slot."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import WireProtocol

_LEAST_BYTES = 2 * limits.EARLY_BYTES // limits.EVENT_BURST  # so that what is kept cannot count as a flood


class EarlyMessages:
    """Only a socket that is read shows that its caller has left. So a queued one is, and its messages are kept."""

    def __init__(self, receive: Callable[[], Awaitable[str | bytes]], protocol: WireProtocol) -> None:
        self._receive, self._protocol = receive, protocol
        self.kept: deque[str | bytes] = deque()
        self._reader: asyncio.Task[None] | None = None

    def start(self, spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]) -> None:
        """The task raises `EndOfCallError` if the caller leaves."""
        self._reader = self._reader or spawn(self._read())

    async def stop(self) -> None:
        if self._reader:
            self._reader.cancel()
            await asyncio.wait([self._reader])

    async def receive(self) -> str | bytes:
        """For after `stop`: what was kept, and then the socket's own."""
        return self.kept.popleft() if self.kept else await self._receive()

    async def _read(self) -> None:
        room = limits.EARLY_BYTES
        while room > 0:
            self.kept.append(message := await self._receive())
            room -= max(len(message), _LEAST_BYTES)
            if self._protocol.hangs_up(message):
                raise EndOfCallError(Cause.HUNG_UP)
