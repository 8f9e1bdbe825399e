"""The connections on which a backend follows and steers a call. A slow or broken one never harms that call."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from duplex_model.history import Item
from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import Ended, Event, Message, ProtocolName, Request, SidebandProtocol, Socket, WireProtocol
from duplex_server.protocols.openai.protocol import OpenAIProtocol
from duplex_server.protocols.wire_json import check_size
from duplex_server.session.task_scope import TaskScope
from duplex_server.transports.rate_limiter import RateLimiter

Handle = Callable[[Callable[[], Iterable[Request]]], Awaitable[None]]
"""Decodes and performs one message's requests, between two of the caller's."""

_CLOSE_TIMEOUT_S = 5.0


class _Sideband:
    def __init__(self, socket: Socket, protocol: SidebandProtocol) -> None:
        self.socket, self.protocol, self.tasks = socket, protocol, TaskScope()
        self._unsent: deque[str | bytes] = deque()
        self._bytes = 0
        self._changed = asyncio.Event()

    def put(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if message.to != "caller" and not self.tasks.over:
                self._unsent.append(message.data)
                self._bytes += len(message.data)
                self._changed.set()
        if self._bytes > limits.SIDEBAND_BYTES:
            self._unsent.clear()
            self.tasks.end(EndOfCallError(Cause.STALLED))

    async def write(self) -> None:
        while True:
            await self.flush()
            self._changed.clear()
            await self._changed.wait()

    async def flush(self) -> None:
        while self._unsent:
            self._bytes -= len(data := self._unsent.popleft())
            await self.socket.send(data)


class Sidebands:
    """One that speaks the call's protocol shares its state, and so its ids. Any call can be seen as OpenAI Realtime."""

    def __init__(self, protocol: WireProtocol) -> None:
        self._protocol = protocol
        self._view: OpenAIProtocol | None = None  # of a call in another protocol
        self._attached: list[_Sideband] = []

    @property
    def any_attached(self) -> bool:
        return bool(self._attached)

    def protocol_for(self, name: ProtocolName, new_view: Callable[[], OpenAIProtocol]) -> SidebandProtocol:
        """Raises `EndOfCallError`."""
        if len(self._attached) >= limits.SIDEBANDS:
            raise EndOfCallError(Cause.BAD_REQUEST, f"The call is at its limit of {limits.SIDEBANDS} sidebands.")
        if name == self._protocol.name and isinstance(self._protocol, SidebandProtocol):
            return self._protocol
        if name != "openai":
            raise EndOfCallError(Cause.BAD_REQUEST, "That is no Live session. Attach at /v1/realtime?call_id=ID.")
        self._view = self._view or new_view()
        return self._view

    async def serve(self, socket: Socket, protocol: SidebandProtocol, handle: Handle, limiter: RateLimiter) -> None:
        """Returns when either the call or the sideband has ended."""
        self._attached.append(sideband := _Sideband(socket, protocol))
        sideband.put(protocol.greet_sideband())
        sideband.tasks.spawn(sideband.write())
        sideband.tasks.spawn(_read(socket, protocol, handle, limiter))
        try:
            await sideband.tasks.wait()
        finally:
            self._attached.remove(sideband)
            end = await sideband.tasks.close()
        with suppress(EndOfCallError, TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                await sideband.flush()
        with suppress(TimeoutError):
            code = protocol.close_code(end.cause if end else Cause.SHUTDOWN)
            await asyncio.wait_for(socket.close(code), _CLOSE_TIMEOUT_S)

    def on_encoded(self, event: Event, messages: Sequence[Message]) -> None:
        """`messages` are the event in the call's own protocol."""
        viewed = self._view.encode(event) if self._view else []
        for sideband in self._attached:
            sideband.put(viewed if sideband.protocol is self._view else messages)
            if isinstance(event, Ended):
                sideband.tasks.end(EndOfCallError(event.cause))

    def on_item(self, item: Item | None) -> None:
        """The session has added it for a protocol whose clients keep no list of items."""
        if item and self._view:
            messages = self._view.show_item(item)
            for sideband in self._attached:
                sideband.put(messages if sideband.protocol is self._view else ())


async def _read(socket: Socket, protocol: SidebandProtocol, handle: Handle, limiter: RateLimiter) -> None:
    while True:
        message = await socket.receive()
        check_size(len(message.encode() if isinstance(message, str) else message))  # or it would end the call
        await limiter.wait_if_large(len(message))
        await handle(partial(protocol.decode_sideband, message))
        await limiter.spend(len(message), is_audio=False)
