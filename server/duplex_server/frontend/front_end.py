"""One front end: an HTTP server, its sessions and a channel to the engine.

The main process has one, and starts more in processes of their own if it needs them.
"""

import asyncio
import gc
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

from duplex_model.engine import EngineInfo, Notice
from duplex_server.agents.catalogue import Agents
from duplex_server.app import create_app
from duplex_server.auth.access import Access
from duplex_server.auth.tls import Certificate
from duplex_server.coordinator.coordinator import Coordinator, RemoteCoordinator
from duplex_server.coordinator.recognisers import RecogniserInfo
from duplex_server.engine.client import EngineClient
from duplex_server.errors import STOPPING, Cause
from duplex_server.options import ServerOptions
from duplex_server.session.context import ServerContext
from duplex_server.session.manager import SessionManager
from duplex_server.telemetry.playout import RecentLags
from duplex_server.transports.http_server import HttpServer
from duplex_server.turn_taking.audio_input import AudioModels

CLOSE_TIMEOUT_S = 10.0
_CALL_LIBRARIES = ("av", "pywebrtc_audio", "soxr")  # a first import in a call would stall all the others

SocketKind = Literal["client", "forwarded", "engine"]


@dataclass(frozen=True)
class FrontEndConfig:
    options: ServerOptions
    access: Access
    certificate: Certificate | None
    agents: Agents = Agents()  # noqa: RUF009


class FrontEnd:
    def __init__(
        self,
        config: FrontEndConfig,
        coordinator: Coordinator | RemoteCoordinator,
        route_socket: Callable[[socket.socket, str], None],
        number: int = 0,
        count: int = 1,
    ) -> None:
        self.context = ServerContext(config.options, coordinator, number, count)
        self.context.use_agents(config.agents)
        self.sessions = SessionManager(self.context, route_socket)
        self._http = HttpServer(
            create_app(self.sessions, config.access),
            config.certificate,
            partial(coordinator.count, "connections_dropped"),
        )
        self._engine_sockets: asyncio.Queue[socket.socket] = asyncio.Queue()
        self._engine: EngineClient | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        """Raises `StartupError`."""
        await self._http.start()
        self._spawn(self._report_vitals())
        await self.context.recordings.start()
        self.context.audio_models = AudioModels.load()
        for name in filter(find_spec, _CALL_LIBRARIES):
            import_module(name)
        gc.freeze()  # a full collection would otherwise walk every imported module in mid-call

    async def close(self) -> None:
        """Waits for the calls that `end_all` has ended, and then stops."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.sessions.all_closed(), CLOSE_TIMEOUT_S)
        self.on_engine_lost(STOPPING)  # which ends the HTTP chats
        await asyncio.gather(self._http.stop(), self.context.recordings.close())
        if self.context.agents_client:
            await self.context.agents_client.close()
        for task in self._tasks:
            task.cancel()

    def on_socket(self, passed: socket.socket, kind: SocketKind) -> None:
        if kind == "engine":
            self._engine_sockets.put_nowait(passed)
        elif kind == "forwarded":
            self._spawn(self.sessions.on_forwarded(passed))
        else:
            self._http.adopt(passed)

    async def connect_engine(self, info: EngineInfo, recogniser: RecogniserInfo | None, turn_model: str | None) -> None:
        """Its socket comes through `on_socket`."""
        engine = EngineClient()
        await engine.channel.connect(await self._engine_sockets.get())
        engine.info, self.context.recogniser, self.context.turn_model = info, recogniser, turn_model
        self._engine = self.context.engine = engine
        self._spawn(_fail_if_cut_off(engine))

    def on_engine_lost(self, cause: str) -> None:
        if self._engine:
            self._engine.fail(cause)
            self._engine.channel.close()

    def on_lags(self, lags: RecentLags) -> None:
        self.context.lags = lags

    def ask_sessions(self, method: str, *arguments: object) -> object:
        return getattr(self.sessions, method)(*arguments)

    def warn_all(self, notice: Notice) -> None:
        self.sessions.warn_all(notice)

    def end_all(self, cause: Cause, message: str, retry_after_s: int | None) -> None:
        self.sessions.end_all(cause, message, retry_after_s)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _report_vitals(self) -> None:
        context = self.context
        while True:
            vitals = await context.monitor.measure(
                lambda: context.name != "server" and not self._http.connections.count
            )
            context.coordinator.on_vitals(
                context.name, {**vitals, f"{context.name}_connections": self._http.connections.count}
            )


async def _fail_if_cut_off(engine: EngineClient) -> None:
    await engine.channel.lost.wait()
    await asyncio.sleep(2)  # the main process usually knows the cause, and reports it sooner
    engine.fail("The connection to the engine is lost.")
