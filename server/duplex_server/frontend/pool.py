"""Spreads connections over the front ends, and replaces one that dies or hangs.

The main process accepts every connection, and passes its socket on before the first byte is read. It serves them itself
only while it has no other front end: on a small machine, while the engine loads, or if all the others have died.
"""

import asyncio
import logging
import math
import socket
from collections import Counter, deque
from contextlib import suppress
from functools import partial

from duplex_model.engine import EngineInfo
from duplex_model.errors import EngineFaultError, StartupError
from duplex_model.resources import usable_cores
from duplex_server.coordinator.coordinator import Coordinator
from duplex_server.coordinator.recognisers import RecogniserInfo
from duplex_server.engine.client import EngineProcess
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.frontend.front_end import CLOSE_TIMEOUT_S, FrontEnd, FrontEndConfig
from duplex_server.ipc.process import ChildProcess
from duplex_server.ipc.rpc import Peer
from duplex_server.telemetry import logs

log = logging.getLogger(__name__)

_CALLS_PER_FRONT_END = 8  # a browser's call takes about 3% of a core by WebSocket, and more by WebRTC
_START_TIMEOUT_S = 120.0
_CONNECT_TIMEOUT_S = 5.0
_RESTART_S = 1.0
_SUSPECT_S = 3  # without its vitals, a front end is given no connections
_HUNG_S = 15
_CONNECTING_S = 1.0  # for which a new connection counts as a call


def front_end_count(engine: EngineInfo) -> int:
    return max(1, min(math.ceil(engine.max_calls / _CALLS_PER_FRONT_END), 3 * usable_cores() // 4))


class _Child:
    def __init__(self, number: int, coordinator: Coordinator) -> None:
        self.number, self.peer, self._coordinator = number, Peer(coordinator), coordinator
        self.process = ChildProcess(f"Front end {number}", self.peer.channel, self._on_exit)
        self.ready = False
        self.silent_s = self._lost_calls = 0

    async def lost(self) -> None:
        """Waits until the process has died or hung, and makes sure that it is gone."""
        coordinator, name, vitals = self._coordinator, f"frontend{self.number}", None
        while self.silent_s < _HUNG_S and not self.peer.channel.lost.is_set():
            vitals, before = coordinator.vitals.get(name), vitals
            self.silent_s = self.silent_s + 1 if vitals is before else 0
            with suppress(TimeoutError):
                await asyncio.wait_for(self.peer.channel.lost.wait(), 1)
        self.ready = False
        await self.process.kill()
        hung = self.silent_s >= _HUNG_S
        cause = f"Front end {self.number} sent nothing for {_HUNG_S} s." if hung else await self.process.wait()
        log.error("%s It is started again.", cause, extra=logs.fields(lost_calls=self._lost_calls))
        coordinator.vitals.pop(name, None)
        coordinator.count("front_end_restarts")
        for _ in range(self._lost_calls):
            coordinator.count("calls_ended", Cause.FAULT.name.lower())

    def _on_exit(self, ending: str) -> None:
        self._lost_calls = sum(number == self.number for number in self._coordinator.front_end_of.values())
        self.peer.disconnect(ending)  # which frees their slots


class FrontEndPool:
    def __init__(self, config: FrontEndConfig, coordinator: Coordinator) -> None:
        self.local = FrontEnd(config, coordinator, self._route_socket)
        self._config, self._coordinator = config, coordinator
        self._children: dict[int, _Child] = {}
        self._supervisors: list[asyncio.Task[None]] = []
        self._engine: EngineProcess | None = None
        self._connecting: deque[tuple[float, int]] = deque()
        coordinator.calls.ask = self._ask_sessions
        coordinator.publish_lags = partial(self.broadcast, "on_lags")

    async def start_children(self, count: int) -> None:
        """Raises `StartupError`. A single front end is the main process's own."""
        if count == 1:
            return
        starts = [self._start_child(number, count) for number in range(1, count + 1)]
        if error := next(filter(None, await asyncio.gather(*starts, return_exceptions=True)), None):
            raise error
        self._supervisors = [asyncio.create_task(self._supervise(number, count)) for number in self._children]
        log.info("%d front ends carry the calls.", count)

    def on_connection(self, client: socket.socket) -> None:
        """Gives it to the front end with the fewest calls."""
        now = asyncio.get_running_loop().time()
        while self._connecting and self._connecting[0][0] < now - _CONNECTING_S:
            self._connecting.popleft()
        usable = [child for child in self._children.values() if child.ready and child.silent_s < _SUSPECT_S]
        calls = Counter([*self._coordinator.front_end_of.values(), *(number for _, number in self._connecting)])
        for child in sorted(usable, key=lambda child: calls[child.number]):
            if child.process.sockets.send(client, "client"):
                self._connecting.append((now, child.number))
                return
        self.local.on_socket(client, "client")

    @property
    def _models(self) -> tuple[RecogniserInfo | None, str | None]:
        return self._coordinator.recognisers.info, self._coordinator.turn_models.name

    async def connect_engine(self, engine: EngineProcess) -> None:
        self._engine = engine
        self.local.on_socket(engine.new_connection(), "engine")
        local = self.local.connect_engine(engine.info, *self._models)
        await asyncio.gather(local, *(self._connect(child, engine) for child in self._children.values()))

    def on_engine_lost(self, cause: str) -> None:
        self._engine = None
        self.broadcast("on_engine_lost", cause)

    def broadcast(self, method: str, *arguments: object) -> None:
        """Calls a method of every `FrontEnd`."""
        getattr(self.local, method)(*arguments)
        for child in self._children.values():
            child.peer.notify(method, *arguments)

    async def close(self) -> None:
        for task in self._supervisors:
            task.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)
        await asyncio.gather(self.local.close(), *map(_close, self._children.values()))

    async def _ask_sessions(self, number: int, method: str, *arguments: object) -> object:
        if number == 0:
            return self.local.ask_sessions(method, *arguments)
        if not (child := self._children.get(number)):
            return None
        try:
            return await asyncio.wait_for(child.peer.call("ask_sessions", method, *arguments), _CONNECT_TIMEOUT_S)
        except (TimeoutError, EngineFaultError):
            raise EndOfCallError(Cause.NOT_READY, "A front end does not answer. Try again.", 1) from None

    def _route_socket(self, passed: socket.socket, call_id: str) -> None:
        number = self._coordinator.front_end_of.get(call_id)
        if number == 0:
            self.local.on_socket(passed, "forwarded")
            return
        with passed:
            if child := self._children.get(number or 0):
                child.process.sockets.send(passed, "forwarded")

    async def _start_child(self, number: int, count: int) -> None:
        child = _Child(number, self._coordinator)
        await child.process.spawn("duplex_server.frontend.process")
        try:
            child.process.sockets.listen(self._route_socket)
            async with asyncio.timeout(_START_TIMEOUT_S):
                await child.peer.call("load", self._config, number, count)
                self._children[number] = child
                if self._engine:
                    await self._connect(child, self._engine)
        except BaseException as error:
            self._children.pop(number, None)
            await child.process.kill()
            if isinstance(error, EngineFaultError | TimeoutError):
                cause = f"Front end {number} did not start. {error}".strip()
                raise StartupError(cause, "Check the messages above and the free memory.") from None
            raise
        child.ready = True

    async def _connect(self, child: _Child, engine: EngineProcess) -> None:
        """A front end that cannot be connected is killed, and so replaced."""
        with engine.new_connection() as end, suppress(EngineFaultError, TimeoutError):
            if child.process.sockets.send(end, "engine"):
                async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                    await child.peer.call("connect_engine", engine.info, *self._models)
                return
        await child.process.kill()

    async def _supervise(self, number: int, count: int) -> None:
        while True:
            await self._children[number].lost()
            del self._children[number]
            while number not in self._children:
                await asyncio.sleep(_RESTART_S)
                try:
                    await self._start_child(number, count)
                except StartupError as error:
                    log.error("%s", error)
            log.info("Front end %d is ready again.", number)


async def _close(child: _Child) -> None:
    with suppress(EngineFaultError, TimeoutError):
        await asyncio.wait_for(child.peer.call("close"), 2 * CLOSE_TIMEOUT_S)
    await child.process.close()
