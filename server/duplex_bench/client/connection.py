"""One call's connection: encoded messages in, events out, over as many sockets as resuming takes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from ssl import SSLContext
from typing import Any, NamedTuple

import orjson
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from duplex_bench.client.address import Address
from duplex_bench.client.events import HEADER, IMAGE, Event, Parser, Queued, Resumed, read_json
from duplex_bench.errors import CallFailedError, CallRefusedError

OPEN_TIMEOUT_S = 120.0  # many calls may open at once, and each has a prompt to feed
CLOSE_TIMEOUT_S = 2.0
ACK_INTERVAL_S = 1.0
SILENCE_S = 3.0  # after which a socket counts as dead
RESUME_WITHIN_S = 30.0
STALE_S = 2.0  # a picture or a player's position is not repeated after this long
_RETRY_S = 0.25
_LAST_TRIES_FROM_S = 27.0  # since the latest message; then an attempt that hangs must not use up the time that is left
_LAST_TRY_S = 0.75
_MAX_MESSAGE_BYTES = 128 * 2**20
_MAX_EVENTS = 256  # beyond these the socket is left unread
_MAX_KEPT_BYTES = 32 * 2**20  # beyond these a sender waits, so that no speech is dropped
_LEAST_BYTES = 512  # what a small message counts as


@dataclass
class Traffic:
    """Bytes of WebSocket frames, with their headers."""

    up: int = 0
    down: int = 0


class _Sent(NamedTuple):
    seq: int
    data: bytes
    text: bool
    stale_s: float | None  # when it is no longer worth repeating

    @property
    def cost(self) -> int:
        return max(len(self.data), _LEAST_BYTES)

    def is_fresh(self, now_s: float) -> bool:
        return self.stale_s is None or now_s < self.stale_s


def leave_queue(queued: Queued) -> None:
    """For a measurement, a call that has to wait is one that was not admitted."""
    raise CallRefusedError("the server is full, and put the call in its queue", "queued", queued.estimated_wait_s)


class _TimedSocket(ClientConnection):
    """Notes when it last read. A unit's last event comes behind 25 frames, whose parsing is no part of its lag."""

    read_s = 0.0

    def data_received(self, data: bytes) -> None:
        self.read_s = time.perf_counter()
        super().data_received(data)


def open_socket(address: Address, url: str, ssl: SSLContext | None = None) -> connect:
    tls: dict[str, Any] = {"ssl": ssl} if ssl else {}
    return connect(
        url,
        additional_headers=address.headers,
        create_connection=_TimedSocket,
        compression=None,
        proxy=None if address.loopback else True,
        open_timeout=OPEN_TIMEOUT_S,
        close_timeout=CLOSE_TIMEOUT_S,
        ping_interval=None,  # a pong waits behind unread audio
        max_size=_MAX_MESSAGE_BYTES,
        **tls,
    )


def _framed(size: int) -> int:
    return size + (2 if size < 126 else 4 if size < 2**16 else 10)


class Connection:
    """`send` and `receive` raise `CallFailedError` once the call has ended."""

    def __init__(self, socket: ClientConnection, reconnect: Callable[[], Awaitable[ClientConnection]] | None) -> None:
        self.created: dict[str, Any] = {}  # the server's `session.created`
        self.granted: dict[str, Any] = {}
        self.traffic = Traffic()
        self.on_event: Callable[[Event], object] | None = None  # sees each event as it arrives
        self._socket, self._reconnect = socket, reconnect
        self._loop = asyncio.get_running_loop()
        self._parser = Parser({})
        self._events: asyncio.Queue[Event | None] = asyncio.Queue(_MAX_EVENTS)  # None only wakes a receiver
        self._tasks: list[asyncio.Task[None]] = []
        self._token: str | None = None  # None: the call cannot be resumed
        self._kept: list[_Sent] = []  # until the server acknowledges them
        self._kept_bytes = 0
        self._has_room = asyncio.Event()
        self._heard_at = self._loop.time()
        self._sent_seq = self._received_seq = 0
        self._online = True
        self.closed = False
        self._end: CallFailedError | None = None

    @classmethod
    async def open(
        cls,
        address: Address,
        video: bool,
        payload: Mapping[str, object],
        ssl: SSLContext | None = None,
        *,
        half_duplex: bool = False,
        on_queued: Callable[[Queued], object] | None = leave_queue,
    ) -> "Connection":
        url = address.realtime_url(video, half_duplex)
        init = orjson.dumps({"type": "session.init", "payload": payload})
        try:
            connection = cls(
                await open_socket(address, url, ssl), partial(open_socket, address, f"{url}&resume=1", ssl)
            )
        except (OSError, WebSocketException) as error:
            raise CallFailedError(f"could not connect: {error}") from error
        try:
            await connection._handshake(init, on_queued)
        except BaseException:
            await connection.close()
            raise
        return connection

    async def send(self, message: bytes, *, perishable: bool = False) -> None:
        """Takes a JSON object. After a break, a `perishable` one is repeated only while it is fresh."""
        await self._wait_for_room()
        self._sent_seq += 1
        if self._token:
            message = b'{"seq":%d,%b' % (self._sent_seq, message[1:])
        await self._send(message, True, perishable)

    async def send_frame(self, kind: int, body: bytes) -> None:
        await self._wait_for_room()
        self._sent_seq += 1
        await self._send(HEADER.pack(kind, 0, 0, self._sent_seq % 2**32) + body, False, kind == IMAGE)

    async def receive(self) -> Event:
        """The events that came before the call's end are given first."""
        while not (self._end and self._events.empty()):
            if event := await self._events.get():
                return event
        self._wake()  # another task may be waiting too
        raise self._end

    async def close(self, *, goodbye: bool = True) -> None:
        """Waits for the server's own close, so that a call that follows finds this one's slot free."""
        if self.closed:
            return
        self.closed = True
        try:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if not goodbye:
                return
            with suppress(CallFailedError, ConnectionClosed, TimeoutError):
                async with asyncio.timeout(CLOSE_TIMEOUT_S):
                    await self._write(orjson.dumps({"type": "session.close", "reason": "user_stop"}))
                    while True:
                        await self._next_json()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._socket.close(), CLOSE_TIMEOUT_S)
        finally:
            self._socket.transport.abort()
            self._finish(CallFailedError("the call was closed", "user_stop"))

    async def _handshake(self, init: bytes, on_queued: Callable[[Queued], object] | None) -> None:
        try:
            async with asyncio.timeout(OPEN_TIMEOUT_S) as timeout:
                while (message := await self._next_json())["type"] != "session.created":
                    if message["type"] == "session.queue_done":
                        await self.send(init)
                    for event in self._parser.message(message):
                        if not isinstance(event, Queued):
                            await self._events.put(event)
                            continue
                        timeout.reschedule(self._loop.time() + OPEN_TIMEOUT_S)  # the server limits this wait
                        if on_queued:
                            on_queued(event)
        except TimeoutError:
            raise CallFailedError(f"no session.created within {OPEN_TIMEOUT_S:g} s") from None
        except ConnectionClosed as error:
            raise CallFailedError(f"the connection ended: {error}") from error
        self.created, self.granted = message, message.get("extensions") or {}
        self._parser = Parser(self.granted.get("audio") or {})
        self._token, self._received_seq = message.get("resume_token"), message.get("seq", 0)
        self._tasks.append(asyncio.create_task(self._read()))
        if self._token:
            self._tasks.append(asyncio.create_task(self._acknowledge()))

    async def _wait_for_room(self) -> None:
        while self._kept_bytes > _MAX_KEPT_BYTES and not self._end:
            self._has_room.clear()
            await self._has_room.wait()

    async def _send(self, data: bytes, text: bool, perishable: bool) -> None:
        if self._end:
            raise self._end
        if self._token:
            self._kept.append(_Sent(self._sent_seq, data, text, self._loop.time() + STALE_S if perishable else None))
            self._kept_bytes += self._kept[-1].cost
        try:
            if self._online:
                await self._write(data, text)
        except ConnectionClosed as error:
            if not self._token:
                raise self._end or CallFailedError(f"the connection ended: {error}") from error

    async def _write(self, data: bytes, text: bool = True) -> None:
        self.traffic.up += _framed(len(data)) + 4  # a client's frames also have a mask
        await self._socket.send(data, text=text)

    async def _next(self) -> str | bytes:
        data, self._heard_at = await self._socket.recv(), self._loop.time()
        self.traffic.down += _framed(len(data) if data.isascii() or isinstance(data, bytes) else len(data.encode()))
        return data

    async def _next_json(self) -> dict[str, Any]:
        while isinstance(data := await self._next(), bytes):
            pass
        return read_json(data)

    async def _read(self) -> None:
        try:
            while True:
                try:
                    async with asyncio.timeout(SILENCE_S if self._token else None):
                        data = await self._next()
                except (ConnectionClosed, TimeoutError) as error:
                    if not self._token:
                        raise CallFailedError(f"the connection ended: {error}") from error
                    await self._resume()
                    await self._deliver([Resumed()])
                else:
                    await self._deliver(self._parse(data))
        except CallFailedError as error:
            self._finish(error)
        except Exception as error:  # the receiver would otherwise wait for ever
            self._finish(CallFailedError(f"the server's message could not be read: {error!r}"))

    def _parse(self, data: str | bytes) -> Iterable[Event]:
        if isinstance(data, bytes):
            kind, _, reply, seq = HEADER.unpack_from(data)
            return self._parser.frame(kind, reply, data[HEADER.size :]) if self._is_new(seq) else ()
        message = read_json(data)
        if message["type"] == "session.ack":
            self._forget(message["seq"])
            return ()
        return self._parser.message(message) if self._is_new(message.get("seq")) else ()

    def _is_new(self, seq: int | None) -> bool:
        if seq is None or not self._token:
            return True
        is_new, self._received_seq = seq > self._received_seq, max(seq, self._received_seq)
        return is_new

    async def _deliver(self, events: Iterable[Event]) -> None:
        read_s = self._socket.read_s if isinstance(self._socket, _TimedSocket) else None
        for parsed in events:
            event = replace(parsed, received_s=read_s) if read_s else parsed
            if self.on_event:
                self.on_event(event)
            await self._events.put(event)

    def _finish(self, end: CallFailedError) -> None:
        self._end = self._end or end
        self._has_room.set()
        self._wake()

    def _wake(self) -> None:
        if self._events.empty():
            self._events.put_nowait(None)

    def _forget(self, acknowledged: int) -> None:
        now_s = self._loop.time()
        self._kept = [sent for sent in self._kept if sent.seq > acknowledged and sent.is_fresh(now_s)]
        self._kept_bytes = sum(sent.cost for sent in self._kept)
        self._has_room.set()

    async def _acknowledge(self) -> None:
        while not self._end:  # the first goes at once, since the server watches for a cut only from then on
            if self._online:
                with suppress(ConnectionClosed):  # the reader resumes
                    await self._write_ack()
            await asyncio.sleep(ACK_INTERVAL_S)

    async def _write_ack(self) -> None:
        await self._write(b'{"type":"session.ack","seq":%d}' % self._received_seq)

    async def _resume(self) -> None:
        self._online = False
        try:
            async with asyncio.timeout(RESUME_WITHIN_S):
                while not self._online:
                    self._socket.transport.abort()
                    try:
                        await self._try_resume()
                    except (OSError, WebSocketException):
                        await asyncio.sleep(_RETRY_S)
        except TimeoutError:
            lost = f"the connection ended, and no other could be made within {RESUME_WITHIN_S:g} s"
            lost += ", so what was sent meanwhile is lost"
            raise CallFailedError(lost, "resume_failed") from None

    async def _try_resume(self) -> None:
        assert self._reconnect  # without one, the server grants no resume
        left_s = self._heard_at + _LAST_TRIES_FROM_S - self._loop.time()
        self._socket = await asyncio.wait_for(self._reconnect(), min(SILENCE_S, max(left_s, _LAST_TRY_S)))
        names = {"session_id": self.created.get("session_id"), "resume_token": self._token}
        await self._write(orjson.dumps({"type": "session.resume", **names, "last_seq": self._received_seq}))
        async with asyncio.timeout(SILENCE_S):  # if the answer is lost, the same token works again
            while (message := await self._next_json())["type"] != "session.resumed":
                pass
        self._token, repeated = message["resume_token"], message["last_seq"]
        self._forget(repeated)
        await self._write_ack()  # which ends the old token
        while waiting := [sent for sent in self._kept if sent.seq > repeated]:  # more may be added meanwhile
            for sent in waiting:
                async with asyncio.timeout(SILENCE_S):  # this connection may be cut too
                    await self._write(sent.data, sent.text)
            repeated = waiting[-1].seq
        self._online = True
