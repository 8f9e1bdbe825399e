"""One whole server that gets its calls from the gateway, and reports to it. It knows nothing of Ray."""

import asyncio
import base64
import fcntl
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote

from starlette.requests import HTTPConnection
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from duplex_model.engine import EngineInfo
from duplex_model.errors import StartupError
from duplex_server import limits
from duplex_server.agents.catalogue import Agents
from duplex_server.auth.access import Access, Credential, Redeem
from duplex_server.auth.keys import Key, Owner
from duplex_server.cluster.reports import (
    CLAIMS_HEADER,
    END_CALLS,
    OWNER_HEADER,
    REPORTS_PATH,
    TICKET_HEADER,
    ReplicaConfig,
    Report,
    address_of,
)
from duplex_server.coordinator.admission import OnQueued
from duplex_server.coordinator.coordinator import Coordinator
from duplex_server.coordinator.overload import OverloadControl
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.frontend.front_end import FrontEndConfig
from duplex_server.options import ServerOptions
from duplex_server.server import Server
from duplex_server.transports.listener import listen

log = logging.getLogger(__name__)

_REPORT_S = 1.0
_DRAIN_FILE_EVERY_S = 0.5
_NOTICE_S = 0.5  # for a report to reach the gateway, and for the calls that it had sent by then to arrive


class Replica:
    """Making one raises `StartupError`. Call `start`, and always `stop`."""

    def __init__(self, config: ReplicaConfig, key: str, host: str) -> None:
        self.name = secrets.token_hex(4)
        self._gateway, self._key, self._host = config.gateway, key, host
        self._access, self._coordinator = _GatewayOnly(ServerOptions(api_key=key)), _TicketCoordinator()
        front_ends = FrontEndConfig(config.options, self._access, None, Agents.load(config.options))
        self._server = Server(front_ends, config.choice, config.factory_of, self._coordinator)
        self._parts = AsyncExitStack()
        self._running: asyncio.Task[None] | None = None
        self._failure: tuple[str, str] | None = None
        self._drain_file = config.drain_file
        self._leaving: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Returns once calls are admitted. Raises `StartupError`."""
        lock = self._parts.enter_context(_open_lock(self._drain_file)) if self._drain_file else None
        listener = self._parts.enter_context(listen(self._host, 0, self._access))
        self._parts.callback(asyncio.create_task(self._keep_reporting(address_of(listener))).cancel)
        self._parts.push_async_callback(self._server.close)
        try:
            await self._server.start(listener)
        except StartupError as error:
            self._failure = error.cause, error.fix
            raise
        self._running = asyncio.create_task(self._server.keep_running())
        if lock and self._drain_file:
            await asyncio.to_thread(fcntl.flock, lock, fcntl.LOCK_SH)  # whoever made the file waits for this lock
            self._parts.callback(asyncio.create_task(self._leave_when_exists(self._drain_file)).cancel)
        self._coordinator.changed.set()

    def check(self) -> None:
        """Raises `StartupError` if the engine has died and cannot start again."""
        if self._running and self._running.done() and not self._leaving:
            self._running.result()

    async def stop(self) -> None:
        """Lets calls finish first."""
        self._leaving = self._leaving or asyncio.create_task(self._leave())
        await self._leaving

    async def _leave_when_exists(self, drain_file: Path) -> None:
        """Kubernetes stops a pod without a word to Serve, so the pod's preStop hook makes this file."""
        while not await asyncio.to_thread(drain_file.exists):  # noqa: ASYNC110 (another process makes it)
            await asyncio.sleep(_DRAIN_FILE_EVERY_S)
        log.info("The replica drains, since %s exists.", drain_file)
        self._leaving = self._leaving or asyncio.create_task(self._leave())

    async def _leave(self) -> None:
        self._coordinator.changed.set()
        try:
            await asyncio.sleep(_NOTICE_S)
            if self._running:
                self._running.cancel()
                await self._server.drain()
        finally:
            await self._parts.aclose()

    async def _keep_reporting(self, address: str) -> None:
        url, headers = f"ws://{self._gateway}{REPORTS_PATH}", {"Authorization": f"Bearer {self._key}"}
        warned = False
        while True:
            try:
                async with connect(url, additional_headers=headers, proxy=None, close_timeout=1) as gateway:
                    warned = False
                    listening = asyncio.create_task(self._await_end_command(gateway))
                    try:
                        await self._report_to(gateway, address)
                    finally:
                        listening.cancel()
            except (OSError, WebSocketException) as error:
                if not warned:
                    log.warning(
                        "The gateway at %s takes no reports (%s). It is tried each second.", self._gateway, error
                    )
                warned = True
            self._coordinator.ended.clear()  # a gateway forgets a replica's tickets with its connection
            await asyncio.sleep(_REPORT_S)

    async def _await_end_command(self, gateway: ClientConnection) -> None:
        with suppress(WebSocketException):
            if await gateway.recv() == END_CALLS:
                self._server.end_calls(Cause.SHUTDOWN)

    async def _report_to(self, gateway: ClientConnection, address: str) -> None:
        coordinator, describe = self._coordinator, self._server.front_ends.local.context.describe
        while True:
            coordinator.changed.clear()
            status, ended, coordinator.ended = await coordinator.status(), coordinator.ended, []
            report = Report(
                name=self.name,
                address=address,
                engine=describe(status.engine) if status.engine and not self._leaving else None,
                limit=status.limit,
                overloaded=status.overloaded,
                calls=coordinator.held,
                ended=ended,
                failure=self._failure,
            )
            await gateway.send(report.model_dump_json())
            with suppress(TimeoutError):
                async with asyncio.timeout(_REPORT_S):
                    await coordinator.changed.wait()


def _open_lock(drain_file: Path) -> BinaryIO:
    try:
        return Path(f"{drain_file}.lock").open("ab")
    except OSError as error:
        cause = f"{drain_file}.lock cannot be written: {error.strerror}."
        raise StartupError(cause, "Put drain_file in a folder that this user may write in.") from None


@dataclass(frozen=True)
class _TicketOwner(Owner):
    ticket: str = ""


class _GatewayOnly(Access):
    """The gateway has checked the caller. It says whose key it was, and the call's ticket and claims."""

    async def caller_of(self, connection: HTTPConnection, *, resuming: bool) -> Credential:
        owner, _ = await super().caller_of(connection, resuming=resuming)
        return Credential(owner, base64.b64decode(connection.headers.get(CLAIMS_HEADER, "")))

    async def stream_of(self, connection: HTTPConnection, token: str, redeem: Redeem) -> Credential:
        return await self.caller_of(connection, resuming=False)

    def _find_key(self, connection: HTTPConnection) -> Key | None:
        key, headers = super()._find_key(connection), connection.headers
        owner = _TicketOwner(unquote(headers.get(OWNER_HEADER, "")), ticket=headers.get(TICKET_HEADER, ""))
        return key and replace(key, owner=owner)


class _TicketCoordinator(Coordinator):
    """Notes which of the gateway's tickets hold a slot. Its own queue only bridges a slot that is about to be freed."""

    def __init__(self) -> None:
        super().__init__(max_queue=limits.CONNECTIONS)
        self.held: dict[str, str] = {}
        self.ended: list[str] = []
        self.changed = asyncio.Event()

    @asynccontextmanager
    async def slot(
        self, owner: Owner, call_id: str, front_end: int = 0, on_queued: OnQueued | None = None
    ) -> AsyncIterator[None]:
        ticket = owner.ticket if isinstance(owner, _TicketOwner) else ""
        try:
            async with super().slot(owner, call_id, front_end):
                self.held[ticket] = call_id
                self.changed.set()
                yield
        finally:
            self.held.pop(ticket, None)
            self.ended.append(ticket)
            self.changed.set()
            await asyncio.sleep(0)  # the report leaves before the call closes, so a caller who redials finds room

    def _apply_limit(self, engine: EngineInfo, control: OverloadControl) -> None:
        """The gateway applies it, since a caller whom it has placed here could not be moved."""
        self.admission.open(engine)

    def close(self, refusal: EndOfCallError) -> None:
        super().close(refusal)
        self.changed.set()
