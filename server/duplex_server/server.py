"""Starts, drains and stops a server: one engine, its coordinator and its front ends."""

import asyncio
import logging
import secrets
import signal
import socket
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, suppress

from duplex_model.engine import Notice
from duplex_model.errors import StartupError
from duplex_server.agents.catalogue import Agents
from duplex_server.agents.signed_http import SignedClient
from duplex_server.agents.webhooks import Webhooks
from duplex_server.auth.access import Access
from duplex_server.coordinator import recognisers, turn_models
from duplex_server.coordinator.coordinator import Coordinator
from duplex_server.engine.client import EngineFactory, EngineProcess
from duplex_server.engine.selection import EngineChoice
from duplex_server.errors import RESTART_RETRY_S, STOPPING, Cause, EndOfCallError
from duplex_server.frontend.front_end import FrontEndConfig
from duplex_server.frontend.pool import FrontEndPool, front_end_count
from duplex_server.options import ServerOptions
from duplex_server.transports.listener import accept_forever, certificate_and_banner, listen
from duplex_server.transports.webrtc import ice_servers

log = logging.getLogger(__name__)

_RELOAD_S = 300.0
_STEADY_S = 60.0
_RESTART_DELAYS_S = (0, 2, 10, 30, 60)


async def serve(
    options: ServerOptions, choice: EngineChoice, factory_of: Callable[[EngineChoice], EngineFactory]
) -> None:
    """Returns after SIGINT or SIGTERM. Raises `StartupError`, also if an engine that has died cannot start again."""
    signals = Signals()
    key = secrets.token_urlsafe(16) if options.share else None
    access, agents = Access(options, key), Agents.load(options)
    with listen(options.host, options.port, access) as listener:
        options = await ice_servers.checked(options)
        certificate, banner = certificate_and_banner(listener, options, key)
        server = Server(FrontEndConfig(options, access, certificate, agents), choice, factory_of)
        try:
            log.info("Loading the engine; port %d answers /readyz meanwhile", listener.getsockname()[1])
            if await run_until(signals.stop, server.start(listener)):
                print(banner, flush=True)
                await run_until(signals.stop, server.keep_running())
                if server.coordinator.admission.calls and not signals.force.is_set():
                    log.info("Calls may go on for %g s. A second signal ends them now.", options.drain_seconds)
                    await run_until(signals.force, server.drain())
        finally:
            await server.close()


class Server:
    """Call `start`, then `keep_running` while it should serve, perhaps `drain`, and always `close`."""

    _reload_s: float

    def __init__(
        self,
        config: FrontEndConfig,
        choice: EngineChoice,
        factory_of: Callable[[EngineChoice], EngineFactory],
        coordinator: Coordinator | None = None,
    ) -> None:
        self.coordinator = coordinator or Coordinator(config.options.max_queue)
        self.front_ends = FrontEndPool(config, self.coordinator)
        self.engine: EngineProcess | None = None
        self._options, self._choice, self._factory_of = config.options, choice, factory_of
        self._agents, self._parts, self._recognisers = config.agents, AsyncExitStack(), AsyncExitStack()
        if config.agents.key:
            self.coordinator.calls.webhooks = webhooks = Webhooks(SignedClient(config.agents.key))
            self._parts.push_async_callback(webhooks.close)  # last, when every call has ended

    async def start(self, listener: socket.socket) -> None:
        """Returns once calls are admitted. Raises `StartupError`."""
        coordinator, front_ends, parts = self.coordinator, self.front_ends, self._parts
        parts.push_async_callback(coordinator.media.close)
        parts.push_async_callback(self._close_engine)
        pools = await parts.enter_async_context(AsyncExitStack())
        await pools.enter_async_context(self._recognisers)
        parts.push_async_callback(front_ends.close)
        await front_ends.local.start()
        parts.callback(asyncio.create_task(accept_forever(listener, front_ends.on_connection)).cancel)
        began, models = time.monotonic(), front_ends.local.context.audio_models
        recognises = models.new_detector is not None and not self._options.no_recogniser
        self._choice = self._choice.recognising(recognises)
        engine = await self._load()
        self._reload_s = max(_RELOAD_S, 2 * (time.monotonic() - began))
        self._choice = self._choice.like(engine.info)
        for warning in models.warnings():
            log.warning("%s", warning)
        if recognises:
            await self._open_recognisers(engine)
        if models.new_detector:
            ends = turn_models.open_pool(self._choice.turn_model, engine.info.max_calls)
            coordinator.turn_models = await pools.enter_async_context(ends)
        recogniser = coordinator.recognisers.info
        await self._agents.check(engine, recogniser.languages if recogniser else None)
        await front_ends.start_children(self._options.front_ends or front_end_count(engine.info))
        parts.callback(asyncio.create_task(coordinator.keep_limit_updated()).cancel)
        await self._open(engine)

    async def keep_running(self) -> None:
        """Starts the engine again whenever it dies or hangs. Raises `StartupError` if that keeps failing."""
        clock, delays = asyncio.get_running_loop().time, iter(_RESTART_DELAYS_S)
        while True:
            ready_at = clock()
            await self._until_lost()
            if clock() - ready_at > _STEADY_S:
                delays = iter(_RESTART_DELAYS_S)
            engine = await self._restart(delays)
            if self._choice.minicpmo.recognises and not engine.info.whisper:  # the GPU has no room for it any more
                await self._open_recognisers(engine)
            await self._open(engine)
            log.info("The engine is ready again.")

    async def drain(self) -> None:
        """Admits no more calls, and returns when the last has ended or `--drain-seconds` are up."""
        within_s = self._options.drain_seconds
        watching = asyncio.create_task(self._until_lost())
        self.coordinator.close(EndOfCallError(Cause.NOT_READY, STOPPING, RESTART_RETRY_S))
        warning = Notice("server_stopping", f"{STOPPING} The call ends within {within_s:g} s.")
        self.front_ends.broadcast("warn_all", warning)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.coordinator.admission.emptied(), within_s)
        finally:
            watching.cancel()

    def end_calls(self, cause: Cause, message: str = "", retry_after_s: int | None = None) -> None:
        """Also admits no more."""
        self.coordinator.close(EndOfCallError(cause, message or STOPPING, retry_after_s))
        self.front_ends.broadcast("end_all", cause, message, retry_after_s)

    async def close(self) -> None:
        self.end_calls(Cause.SHUTDOWN)
        await self._parts.aclose()

    async def _load(self) -> EngineProcess:
        self.engine = await EngineProcess.start(self._factory_of(self._choice), self._on_engine_vitals)
        return self.engine

    async def _open_recognisers(self, engine: EngineProcess) -> None:
        await self._recognisers.aclose()
        self._choice = choice = self._choice.recognising(engine.info.whisper is not None)
        pool = recognisers.open_pool(choice.asr_model, choice.asr_language, engine.info, lambda: self.engine)
        self.coordinator.recognisers = await self._recognisers.enter_async_context(pool)

    async def _open(self, engine: EngineProcess) -> None:
        await self.front_ends.connect_engine(engine)
        self.coordinator.open(engine.info)

    def _on_engine_vitals(self, vitals: Mapping[str, float], batches: Mapping[str, Mapping[int, int]]) -> None:
        self.coordinator.on_vitals("engine", vitals)
        self.coordinator.metrics.on_batches(batches)

    async def _until_lost(self) -> None:
        if not (engine := self.engine):
            return
        log.error("%s", cause := await engine.lost())
        self.coordinator.count("engine_restarts")
        self.end_calls(Cause.ENGINE_LOST, cause, RESTART_RETRY_S)
        self.front_ends.on_engine_lost(cause)
        self.engine = None
        await engine.kill()
        self.coordinator.vitals.pop("engine", None)

    async def _restart(self, delays_s: Iterator[int]) -> EngineProcess:
        """An engine that dies soon after it has loaded goes on with the same delays, and then keeps to the longest."""
        for attempt in range(1, len(_RESTART_DELAYS_S) + 1):
            await asyncio.sleep(next(delays_s, _RESTART_DELAYS_S[-1]))
            try:
                async with asyncio.timeout(self._reload_s):
                    return await self._load()
            except TimeoutError:
                error = StartupError(f"The engine did not load within {self._reload_s:.0f} s.", "Check the GPU.")
            except StartupError as failure:
                error = failure
            if attempt < len(_RESTART_DELAYS_S):
                log.error("%s", error)
        raise error

    async def _close_engine(self) -> None:
        if self.engine:
            await self.engine.close()


class Signals:
    """SIGTERM asks the server to `stop`. Ctrl-C, or any second signal, also sets `force`, which ends the calls."""

    def __init__(self) -> None:
        self.stop, self.force = asyncio.Event(), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGINT or self.stop.is_set():
            self.force.set()
        self.stop.set()


async def run_until(stop: asyncio.Event, work: Awaitable[None]) -> bool:
    """False if `stop` came first and cancelled `work`."""
    task, stopping = asyncio.ensure_future(work), asyncio.create_task(stop.wait())
    await asyncio.wait([task, stopping], return_when=asyncio.FIRST_COMPLETED)
    stopping.cancel()
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return not task.cancelled()
