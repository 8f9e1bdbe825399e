"""The HTTP server: uvicorn, on connections that have been accepted elsewhere."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from duplex_server import limits
from duplex_server.auth.origins import network_of
from duplex_server.auth.tls import Certificate
from duplex_server.transports import parsers
from duplex_server.transports.connections import STATE_NAME, Connection, ConnectionTable
from duplex_server.transports.listener import accept_forever

_KEEP_ALIVE_S = 65  # longer than most proxies keep a connection, or they would now and then use one as it closes


class _Handshake:
    """A connection's `Reader` until it has a protocol."""

    def __init__(self, client: socket.socket, connection: Connection, server: uvicorn.Server) -> None:
        self._client, self._connection, self._handed_over = client, connection, False
        self.task = asyncio.create_task(self._run(server))
        self.task.add_done_callback(self._on_done)

    def parse_held(self) -> None:
        pass

    def abort(self) -> None:
        self.task.cancel()

    async def _run(self, server: uvicorn.Server) -> None:
        tls = server.config.ssl
        with suppress(OSError):  # a timeout too
            async with asyncio.timeout(limits.REQUEST_TIMEOUT_S):
                if tls and not await _peek(self._client):  # a silent connection need not have the state of TLS
                    return
                self._handed_over = True
                await asyncio.get_running_loop().connect_accepted_socket(
                    partial(parsers.Http, server.config, server.server_state, {STATE_NAME: self._connection}),
                    self._client,
                    ssl=tls,
                    ssl_shutdown_timeout=limits.REQUEST_TIMEOUT_S if tls else None,
                )

    def _on_done(self, _: object) -> None:
        del self.task  # whose error refers back to this
        if not self._handed_over:  # or else the event loop closes it
            self._client.close()
        if (table := self._connection.table) and self._connection.reader is self:
            table.remove(self._connection)


async def _peek(client: socket.socket) -> bytes:
    """Waits for the first byte, and leaves it unread. Empty if the client has closed."""
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(client.fileno(), readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(client.fileno())
    return client.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, certificate: Certificate | None, on_dropped: Callable[[str], None]) -> None:
        """`on_dropped` is told of each connection that is closed for room, and given the name of the limit."""
        logging.getLogger("uvicorn.error").addFilter(_is_server_error)
        config = uvicorn.Config(
            app,
            ssl_certfile=certificate.chain if certificate else None,
            ssl_keyfile=certificate.key if certificate else None,
            lifespan="off",
            log_config=None,
            access_log=False,
            http=parsers.Http,
            h11_max_incomplete_event_size=limits.HEADER_BYTES,
            ws=parsers.WebSocket,
            ws_max_size=limits.SOCKET_MESSAGE_BYTES,
            ws_ping_interval=limits.PING_INTERVAL_S,
            ws_ping_timeout=limits.PING_TIMEOUT_S,
            ws_per_message_deflate=False,  # it would spend the loop's time on every frame of audio
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)
        self._handshakes: set[asyncio.Task[None]] = set()
        self._on_dropped = on_dropped

    async def start(self) -> None:
        """It binds no port. Its connections come through `adopt`."""
        self.config.load()
        self.connections = ConnectionTable(self._on_dropped)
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
        connection = None
        with suppress(OSError):  # the client has gone already
            connection = self.connections.open(network_of(client.getpeername()[0]))
        if not connection:
            client.close()
            return
        connection.reader = handshake = _Handshake(client, connection, self)
        self._handshakes.add(handshake.task)
        handshake.task.add_done_callback(self._handshakes.discard)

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
