"""The HTTP server, with bounds on what a connection can hold before and after the application sees it."""

import asyncio
import logging
import resource
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import Frame

from duplex_server import limits
from duplex_server.auth.tls import Certificate
from duplex_server.transports.listener import accept_forever

_GRACE_S = 5  # so that the application, which can name the cause, is first to give up on a reader
_KEEP_ALIVE_S = 65  # longer than most proxies keep a connection, or they would now and then use one as it closes
_SMALL_FRAME_BYTES = 64
_SLICE_BYTES = 4096
_FRAMES_AT_ONCE = 500  # a few milliseconds of parsing
_LINES_AT_ONCE = 8192  # more than JSON within its limits has
_LAST_BYTES = 2**18  # that may be on their way when a socket is closed


class _WriteTimeout:
    """uvicorn waits for ever for a request's headers, and to flush a connection that it has closed."""

    transport: asyncio.Transport
    _unsent = _stalled_s = 0

    def check(self) -> None:
        """Called once a second."""
        before, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        self._stalled_s = self._stalled_s + 1 if 0 < before <= self._unsent else 0
        if self._stalled_s > limits.SEND_TIMEOUT_S + _GRACE_S:
            self.transport.abort()


class _Http(_WriteTimeout, H11Protocol):
    _waited_s = 0

    def data_received(self, data: bytes) -> None:
        if data.count(b"\r\n") > _LINES_AT_ONCE:  # a body in tiny chunks, each of which takes time
            self.transport.abort()
        else:
            super().data_received(data)

    def send_400_response(self, msg: str) -> None:
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        else:
            self.transport.close()

    def on_response_complete(self) -> None:
        self._waited_s = 0
        super().on_response_complete()

    def check(self) -> None:
        super().check()
        answered = (self.cycle is None or self.cycle.response_complete) and not self._unsent
        self._waited_s = self._waited_s + 1 if answered and not self.timeout_keep_alive_task else 0
        if self._waited_s > limits.REQUEST_TIMEOUT_S:
            self.transport.abort()


class _WebSocket(_WriteTimeout, WebSocketsSansIOProtocol):
    """Pings, fragments and whatever follows a refusal never reach the application, and so neither its limits."""

    _control_frames = _parsed = _late_bytes = 0
    _unparsed = b""

    def check(self) -> None:
        super().check()
        self._control_frames = 0

    def data_received(self, data: bytes) -> None:
        self._late_bytes += len(data) if self.close_sent else 0
        if self._late_bytes > _LAST_BYTES:
            self._stop_reading()
        elif self._unparsed:
            self._unparsed += data
        else:
            self._parse(data)

    def keepalive_timeout(self) -> None:
        if self.read_paused and not self.close_sent:  # the answer may be behind input that we are holding back
            self.pong_timer = self.loop.call_later(limits.PING_TIMEOUT_S, self.keepalive_timeout)
        else:
            super().keepalive_timeout()

    def handle_text(self, event: Frame) -> None:
        if self._count_frame(seen=not self.close_sent):
            super().handle_text(event)

    def handle_bytes(self, event: Frame) -> None:
        if self._count_frame(seen=not self.close_sent):
            super().handle_bytes(event)

    def handle_cont(self, event: Frame) -> None:
        if self._count_frame(seen=not self.close_sent and (event.fin or len(event.data) >= _SMALL_FRAME_BYTES)):
            super().handle_cont(event)

    def handle_ping(self) -> None:
        if self._count_frame(seen=False):
            super().handle_ping()

    def handle_pong(self, event: Frame) -> None:
        if self._count_frame(seen=False):
            super().handle_pong(event)

    @property
    def _is_done(self) -> bool:
        return self._late_bytes > _LAST_BYTES or self.transport.is_closing()

    def _stop_reading(self) -> None:
        """Closing at once would send a reset, which could cost the client the reason that it was given."""
        self._late_bytes = _LAST_BYTES + 1
        if not self.transport.is_closing():
            self.transport.pause_reading()
            self.loop.call_later(2, self.transport.close)

    def _parse(self, data: bytes) -> None:
        """One read can hold tens of thousands of frames, so other calls get their turn in between."""
        self._parsed = start = 0
        while start < len(data) and self._parsed < _FRAMES_AT_ONCE and not self._is_done:
            super().data_received(data[start : (start := start + _SLICE_BYTES)])
        self._unparsed = b"" if self._is_done else data[start:]
        if self._unparsed:
            self.loop.call_later(0.01, lambda: self._parse(self._unparsed))

    def _count_frame(self, *, seen: bool) -> bool:
        self._parsed, self._control_frames = self._parsed + 1, self._control_frames + (not seen)
        if self._control_frames == limits.EVENTS_PER_S and not seen:
            self._stop_reading() if self.close_sent else self.transport.abort()
        return self._control_frames < limits.EVENTS_PER_S


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, certificate: Certificate | None) -> None:
        logging.getLogger("uvicorn.error").addFilter(_is_server_error)
        _allow_descriptors(2 * limits.CONNECTIONS)
        config = uvicorn.Config(
            app,
            ssl_certfile=certificate.chain if certificate else None,
            ssl_keyfile=certificate.key if certificate else None,
            lifespan="off",
            log_config=None,
            access_log=False,
            http=_Http,
            ws=_WebSocket,
            ws_max_size=limits.SOCKET_MESSAGE_BYTES,
            ws_ping_interval=limits.PING_INTERVAL_S,
            ws_ping_timeout=limits.PING_TIMEOUT_S,
            ws_per_message_deflate=False,  # it would spend the loop's time on every frame of audio
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)
        self._handshakes: set[asyncio.Task[None]] = set()

    @property
    def connections(self) -> int:
        return len(self.server_state.connections) + len(self._handshakes)

    async def start(self) -> None:
        """It binds no port. Its connections come through `adopt`."""
        self.config.load()
        self._serving = asyncio.create_task(self.serve([]))
        await asyncio.sleep(0)

    async def stop(self) -> None:
        self.should_exit = True
        for task in self._handshakes:
            task.cancel()
        await self._serving

    @asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        await self.start()
        accepting = asyncio.create_task(accept_forever(listener, self.adopt))
        try:
            yield
        finally:
            accepting.cancel()
            await self.stop()

    def adopt(self, client: socket.socket) -> None:
        """Serves a connection that has been accepted, and not yet read."""
        if self.connections >= limits.CONNECTIONS:
            client.close()
        else:
            self._handshakes.add(task := asyncio.create_task(self._handshake(client)))
            task.add_done_callback(self._handshakes.discard)

    async def _handshake(self, client: socket.socket) -> None:
        tls = self.config.ssl
        with suppress(OSError):  # a failed one has closed the socket
            await asyncio.get_running_loop().connect_accepted_socket(
                partial(_Http, self.config, self.server_state, {}),
                client,
                ssl=tls,
                ssl_handshake_timeout=limits.REQUEST_TIMEOUT_S if tls else None,
            )

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to its owner, since uvicorn would drop the calls without their closing events."""
        yield

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # there are ten a second
            connections: list[Any] = list(self.server_state.connections)
            for connection in connections:
                connection.check()
        return await super().on_tick(counter)


def _is_server_error(record: logging.LogRecord) -> bool:
    """Garbage from the internet is answered, and is no error of the server's."""
    return not str(record.msg).startswith(("Invalid HTTP request", "Invalid UTF-8", "Unsupported upgrade"))


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
