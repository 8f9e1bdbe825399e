"""One whole server that takes its callers from the door, and reports to it. It knows nothing of Ray."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from urllib.parse import unquote

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from duplex_model.engine import Engine
from duplex_model.errors import StartupError
from duplex_server import limits
from duplex_server.app import create_app
from duplex_server.auth.access import Access
from duplex_server.auth.keys import ANYONE, Key, Owner
from duplex_server.cluster.reports import END_CALLS, OWNER_HEADER, REPORTS_PATH, TICKET_HEADER, Plan, Report, address_of
from duplex_server.coordinator.admission import Admission
from duplex_server.coordinator.node import Node
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import Queued
from duplex_server.options import ServerOptions
from duplex_server.server import listen
from duplex_server.telemetry import logs
from duplex_server.transports.http_server import HttpServer

log = logging.getLogger(__name__)

_REPORT_S = 1.0
_NOTICE_S = 0.5  # for a report to reach the door, and for the calls that it had sent by then to arrive
_TICKET: ContextVar[str] = ContextVar("ticket", default="")


class Replica:
    """Call `start`, and always `stop`."""

    def __init__(self, plan: Plan, key: str, host: str) -> None:
        self.name = secrets.token_hex(4)
        self._plan, self._key, self._host = plan, key, host
        self._node = Node(plan.options, plan.choice, plan.factory_of)
        self._tickets = self._node.sessions.admission = _Tickets()
        self._parts = AsyncExitStack()
        self._running: asyncio.Task[None] | None = None
        self._failure: tuple[str, str] | None = None
        self._leaving = False

    async def start(self) -> None:
        """Returns once calls are admitted. Raises `StartupError`."""
        access, parts = _DoorOnly(ServerOptions(api_key=self._key)), self._parts
        listener = parts.enter_context(listen(self._host, 0, access))
        parts.callback(asyncio.create_task(self._keep_reporting(address_of(listener))).cancel)
        http = HttpServer(self._tickets.around(create_app(self._node.sessions, access)), None)
        await parts.enter_async_context(http.serving(listener))
        parts.push_async_callback(self._node.close)
        try:
            await self._node.start()
        except StartupError as error:
            self._failure = error.cause, error.fix
            raise
        self._running = asyncio.create_task(self._node.keep_running())
        self._tickets.changed.set()

    def check(self) -> None:
        """Raises `StartupError` if the engine has died and cannot start again."""
        if self._running and self._running.done() and not self._leaving:
            self._running.result()

    async def stop(self) -> None:
        """Lets calls finish first."""
        self._leaving = True
        self._tickets.changed.set()
        try:
            await asyncio.sleep(_NOTICE_S)
            if self._running:
                self._running.cancel()
                await self._node.drain()
        finally:
            await self._parts.aclose()

    async def _keep_reporting(self, address: str) -> None:
        url, headers = f"ws://{self._plan.door}{REPORTS_PATH}", {"Authorization": f"Bearer {self._key}"}
        warned = False
        while True:
            try:
                async with connect(url, additional_headers=headers, proxy=None, close_timeout=1) as door:
                    warned = False
                    obeying = asyncio.create_task(self._obey(door))
                    try:
                        await self._report_to(door, address)
                    finally:
                        obeying.cancel()
            except (OSError, WebSocketException) as error:
                if not warned:
                    log.warning(
                        "The door at %s takes no reports (%s). It is tried each second.", self._plan.door, error
                    )
                warned = True
            self._tickets.ended.clear()  # a door forgets a replica's tickets with its connection
            await asyncio.sleep(_REPORT_S)

    async def _obey(self, door: ClientConnection) -> None:
        with suppress(WebSocketException):
            if await door.recv() == END_CALLS:
                self._node.sessions.end_all(Cause.SHUTDOWN)

    async def _report_to(self, door: ClientConnection, address: str) -> None:
        tickets, board = self._tickets, self._node.sessions
        while True:
            tickets.changed.clear()
            ended, tickets.ended = tickets.ended, []
            engine = board.ears.describe(tickets.engine.info) if tickets.engine and not self._leaving else None
            report = Report(
                name=self.name, address=address, engine=engine, calls=tickets.held, ended=ended, failure=self._failure
            )
            await door.send(report.model_dump_json())
            with suppress(TimeoutError):
                async with asyncio.timeout(_REPORT_S):
                    await tickets.changed.wait()


class _Tickets(Admission):
    """Notes which of the door's tickets hold a slot. Its own queue only bridges a slot that is about to be freed."""

    def __init__(self) -> None:
        super().__init__(max_queue=limits.CONNECTIONS)
        self.held: dict[str, str] = {}
        self.ended: list[str] = []
        self.changed = asyncio.Event()

    def around(self, app: ASGIApp) -> ASGIApp:
        async def noted(scope: Scope, receive: Receive, send: Send) -> None:
            _TICKET.set(HTTPConnection(scope).headers.get(TICKET_HEADER, ""))
            try:
                await app(scope, receive, send)
            finally:
                self._end()  # also for a call that never got a slot

        return noted

    @asynccontextmanager
    async def slot(
        self, owner: Owner = ANYONE, tell: Callable[[Queued], Awaitable[None]] | None = None
    ) -> AsyncIterator[Engine]:
        ticket = _TICKET.get()
        try:
            async with super().slot(owner) as engine:
                self.held[ticket] = logs.CALL_ID.get() or ""
                self.changed.set()
                yield engine
        finally:
            self.held.pop(ticket, None)
            self._end()
            await asyncio.sleep(0)  # the report leaves before the goodbye, so a caller who redials at once finds room

    def close(self, refusal: EndOfCallError) -> None:
        super().close(refusal)
        self.changed.set()

    def _end(self) -> None:
        if ticket := _TICKET.get():
            self.ended.append(ticket)
            self.changed.set()


class _DoorOnly(Access):
    """The door has checked the caller, and says whose key it was."""

    def key_of(self, connection: HTTPConnection) -> Key | None:
        key = super().key_of(connection)
        return key and replace(key, owner=Owner(unquote(connection.headers.get(OWNER_HEADER, ""))))
