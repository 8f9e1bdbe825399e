"""One engine and all that serves it, from loading to the last goodbye. It knows nothing of ports or signals."""

import asyncio
import gc
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from duplex_model.errors import StartupError
from duplex_server.engine.client import EngineFactory, EngineProcess
from duplex_server.engine.selection import EngineChoice, EngineName
from duplex_server.errors import RESTART_RETRY_S, Cause
from duplex_server.options import ServerOptions
from duplex_server.session.manager import SessionManager
from duplex_server.turn_taking.ears import open_ears
from duplex_server.turn_taking.listener import EarOptions

log = logging.getLogger(__name__)

_GOODBYES_TIMEOUT_S = 10.0
_RELOAD_S = 300.0
_STEADY_S = 60.0
_RESTART_DELAYS_S = (0, 2, 10, 30, 60)


class Node:
    """Call `start`, then `keep_running` while it should serve, perhaps `drain`, and always `close`."""

    _engine: EngineProcess
    _reload_s: float

    def __init__(
        self, options: ServerOptions, choice: EngineChoice, factory_of: Callable[[EngineChoice], EngineFactory]
    ) -> None:
        self.sessions = SessionManager(options)
        self._choice, self._factory_of = choice, factory_of
        self._parts = AsyncExitStack()

    async def start(self) -> None:
        """Returns once calls are admitted. Raises `StartupError`."""
        board, choice, parts = self.sessions, self._choice, self._parts
        parts.push_async_callback(board.media.close)
        parts.push_async_callback(board.recordings.close)
        await board.recordings.start()
        parts.callback(asyncio.create_task(self._feel_pulse()).cancel)
        began = time.monotonic()
        await self._load()
        self._reload_s = max(_RELOAD_S, 2 * (time.monotonic() - began))
        parts.push_async_callback(lambda: self._engine.close())
        if self._engine.info.name in tuple(EngineName):  # or a GPU that has failed would quietly give the CPU engine
            self._choice = replace(choice, name=EngineName(self._engine.info.name), reason="It ran before.")
        ears = EarOptions(choice.asr_model, choice.asr_language, recognise=not board.options.no_recogniser)
        board.ears = await parts.enter_async_context(open_ears(ears, self._engine.info))
        gc.freeze()
        board.engine = board.admission.engine = self._engine

    async def keep_running(self) -> None:
        """Starts the engine again whenever it dies or hangs. Raises `StartupError` if that keeps failing."""
        board, clock = self.sessions, asyncio.get_running_loop().time
        delays = iter(_RESTART_DELAYS_S)
        while True:
            ready_at = clock()
            await self._until_lost()
            if clock() - ready_at > _STEADY_S:
                delays = iter(_RESTART_DELAYS_S)
            await self._restart(delays)
            board.engine = board.admission.engine = self._engine
            log.info("The engine is ready again.")

    async def drain(self) -> None:
        """Admits no more calls, and lets those under way go on for as long as the options say."""
        board = self.sessions
        watching = asyncio.create_task(self._until_lost()) if board.engine else None
        try:
            await board.drain(board.options.drain_seconds)
        finally:
            if watching:
                watching.cancel()

    async def close(self) -> None:
        self.sessions.end_all(Cause.SHUTDOWN)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.sessions.said_goodbye(), _GOODBYES_TIMEOUT_S)
        await self._parts.aclose()

    async def _load(self) -> None:
        self._engine = await EngineProcess.start(self._factory_of(self._choice), self.sessions.metrics.add_batches)

    async def _until_lost(self) -> None:
        board, cause = self.sessions, await self._engine.lost()
        log.error("%s", cause)
        board.metrics.engine_restarts.inc()
        board.engine = None
        board.end_all(Cause.ENGINE_LOST, cause, RESTART_RETRY_S)
        await self._engine.kill()

    async def _restart(self, delays_s: Iterator[int]) -> None:
        """An engine that dies soon after it has loaded goes on with the same delays, and then keeps to the longest."""
        for attempt in range(1, len(_RESTART_DELAYS_S) + 1):
            await asyncio.sleep(next(delays_s, _RESTART_DELAYS_S[-1]))
            try:
                async with asyncio.timeout(self._reload_s):
                    await self._load()
                return
            except TimeoutError:
                error = StartupError(f"The engine did not load within {self._reload_s:.0f} s.", "Check the GPU.")
            except StartupError as failure:
                error = failure
            if attempt == len(_RESTART_DELAYS_S):
                raise error
            log.error("%s", error)

    async def _feel_pulse(self) -> None:
        while True:
            self.sessions.vitals = await self.sessions.pulse.beat()
