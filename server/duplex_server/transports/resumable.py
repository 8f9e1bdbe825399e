"""The client connection. It buffers sent events, so that a client can reconnect and resume."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from duplex_model.engine import Notice
from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import Event, Message, Resumed, Socket, WireProtocol

_CLOSE_TIMEOUT_S = 5.0


class ReplayBuffer:
    """The messages that the caller has not acknowledged. Of speech, only the newest is worth sending again."""

    def __init__(self) -> None:
        self._events: deque[Message] = deque()
        self._speech: deque[Message] = deque()
        self._event_bytes, self._speech_s = 0, 0.0
        self.lost_seq = 0  # the last event that there was no room for

    def add(self, message: Message) -> None:
        if message.speech_s:
            self._speech.append(message)
            self._speech_s += message.speech_s
            while self._speech_s > limits.REPEATED_SPEECH_S + 1e-6:
                self._speech_s -= self._speech.popleft().speech_s
        elif message.seq:
            self._events.append(message)
            self._event_bytes += len(message.data)
            while self._event_bytes > limits.BACKLOG_BYTES:
                self.lost_seq = self._events[0].seq
                self._event_bytes -= len(self._events.popleft().data)

    def acknowledge(self, seq: int) -> None:
        while self._events and self._events[0].seq <= seq:
            self._event_bytes -= len(self._events.popleft().data)
        while self._speech and self._speech[0].seq <= seq:
            self._speech_s -= self._speech.popleft().speech_s

    def messages(self) -> list[Message]:
        return sorted([*self._events, *self._speech], key=lambda message: message.seq)


class ResumableConnection:
    """Messages leave in the order of their numbers. After `make_resumable`, a lost socket does not end the call."""

    def __init__(
        self, socket: Socket, protocol: WireProtocol, on_encoded: Callable[[Event, list[Message]], None]
    ) -> None:
        self._socket: Socket | None = socket
        self._protocol, self._on_encoded = protocol, on_encoded
        self._sending = asyncio.Lock()
        self._unsent: list[Message] = []
        self._waits: set[asyncio.Timeout] = set()  # on the present socket
        self._changed = asyncio.Event()  # replaced by a new one with each change of socket
        self._buffer: ReplayBuffer | None = None
        self._token = ""
        self._used_token = ""  # it holds until the caller is known to have the next
        self._newest: Socket | None = None  # of those that have asked to take over
        self._heard_on: Socket | None = None  # the source of the latest message
        self._acknowledges = False
        self._waiting_since: float | None = None

    @property
    def waiting_s(self) -> float:
        """For how long the next message has been awaited."""
        return 0 if self._waiting_since is None else asyncio.get_running_loop().time() - self._waiting_since

    @property
    def silent_s(self) -> float:
        """For how long nothing has come from a caller who should send something each second."""
        return self.waiting_s if self._acknowledges else 0

    @property
    def unreachable(self) -> bool:
        """Whether the caller seems unreachable. TCP can take minutes to say so."""
        return self._socket is None or self.silent_s > limits.QUIET_S

    def make_resumable(self) -> str:
        """Returns the token that resumes the call."""
        self._buffer, self._token = ReplayBuffer(), secrets.token_urlsafe(24)
        return self._token

    def acknowledge(self, seq: int) -> None:
        if self._buffer:
            self._acknowledges = True
            self._buffer.acknowledge(seq)
            if self._heard_on is self._newest:
                self._used_token = ""

    async def receive(self) -> str | bytes:
        """Raises `EndOfCallError` once the caller has gone for good."""
        if self._socket and not self._buffer:
            return await self._socket.receive()
        self._waiting_since = asyncio.get_running_loop().time()
        while True:
            if socket := self._socket:
                async with self._using(socket, None):
                    message = await socket.receive()
                    self._waiting_since, self._heard_on = None, socket
                    return message
            else:
                try:
                    async with asyncio.timeout(limits.RESUME_TIMEOUT_S):
                        await self._changed.wait()
                except TimeoutError:
                    raise EndOfCallError(Cause.DISCONNECTED) from None

    def queue(self, event: Event) -> None:
        """Encodes the event now, so that it shows the call's present state however long `flush` takes."""
        self._on_encoded(event, encoded := list(self._protocol.encode(event)))
        messages = [message for message in encoded if message.to != "sideband"]
        self._unsent += messages
        if self._buffer:
            for message in messages:
                self._buffer.add(message)

    async def flush(self) -> None:
        async with self._sending:
            await self._write()

    def accept_token(self, token: str) -> bool:
        """If it is true, `take_over` must follow.

        A repeated request gets the same new token, so it does not matter which of the answers reaches the caller.
        """
        if _matches(token, self._token):
            self._used_token, self._token = token, secrets.token_urlsafe(24)
        return _matches(token, self._used_token)

    async def take_over(self, socket: Socket, last_seq: int, on_resumed: Callable[[float], None]) -> None:
        """`on_resumed` is called, once the socket is the call's, with the seconds of speech that are sent again."""
        assert self._buffer
        old, self._newest = self._socket, socket
        self._switch(None)  # which frees the lock of a send that is stuck
        async with self._sending:
            if socket is self._newest:
                self._switch(socket)
                if self._waiting_since is not None:
                    self._waiting_since = asyncio.get_running_loop().time()
                self._buffer.acknowledge(last_seq)
                missed = self._buffer.messages()
                on_resumed(sum(message.speech_s for message in missed))
                self._unsent = [*self._protocol.encode(Resumed(self._token)), *missed]
                if last_seq < self._buffer.lost_seq:
                    self.queue(Notice("events_lost", "Some events were too old to be repeated."))
                await self._write()
        if old:
            with suppress(TimeoutError):
                await asyncio.wait_for(old.close(self._protocol.close_code(Cause.DISCONNECTED)), _CLOSE_TIMEOUT_S)

    async def next_check(self) -> None:
        """Waits until the socket is lost or replaced, or the caller has been silent for too long, or a second."""
        left_s = limits.QUIET_S - self.silent_s
        with suppress(TimeoutError):
            async with asyncio.timeout(left_s + 0.01 if 0 <= left_s < 1 else 1):
                await self._changed.wait()

    async def until_released(self, socket: Socket) -> None:
        while self._socket is socket:
            await self._changed.wait()

    async def close(self, last: Event, cause: Cause) -> None:
        with suppress(EndOfCallError, TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                self.queue(last)
                await self.flush()
                if self._socket:
                    await self._socket.close(self._protocol.close_code(cause))
        self._switch(None)

    async def _write(self) -> None:
        messages, self._unsent = self._unsent, []
        if socket := self._socket:
            async with self._using(socket, limits.SEND_TIMEOUT_S):
                for message in messages:
                    await socket.send(message.data)

    @asynccontextmanager
    async def _using(self, socket: Socket, timeout_s: float | None) -> AsyncIterator[None]:
        """Ends the work inside quietly if the socket is lost or replaced and the call outlives it."""
        try:
            async with asyncio.timeout(timeout_s) as wait:
                self._waits.add(wait)
                try:
                    yield
                finally:
                    self._waits.discard(wait)
        except TimeoutError:
            if socket is self._socket:
                reason = f"The caller read nothing within the limit of {limits.SEND_TIMEOUT_S:g} s."
                raise EndOfCallError(Cause.STALLED, reason) from None
        except EndOfCallError:
            if not self._buffer:
                raise
            if socket is self._socket:
                self._switch(None)

    def _switch(self, socket: Socket | None) -> None:
        self._socket = socket
        self._changed.set()
        self._changed = asyncio.Event()
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(0)
        self._waits.clear()


def _matches(offered: str, token: str) -> bool:
    return bool(token) and secrets.compare_digest(offered.encode(), token.encode())
