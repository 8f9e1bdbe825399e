"""Shares the listeners among all calls."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from duplex_model.engine import EngineInfo, Samples
from duplex_model.errors import BadInputError, EngineFaultError
from duplex_model.resources import usable_cores
from duplex_model.speech.partial_transcript import PartialTranscript
from duplex_server.ipc.worker import Worker
from duplex_server.turn_taking.listener import Abilities, EarOptions, Finding, Listener, Sound

_CORES_PER_LISTENER = 4
_MOST_LISTENERS = 8
_STUCK_S = 3.0  # over a piece of sound, which takes a millisecond
_PLACES = {"glimpse": 2, "transcribe": 8}  # the jobs that one listener may have


class Remote(Protocol):
    """Calls the methods of a `Listener`."""

    def ask(self, method: str, *arguments: object) -> Awaitable[Any]: ...

    def tell(self, method: str, *arguments: object) -> None: ...

    async def kill(self) -> None: ...


class Ears:
    def __init__(self, listeners: Sequence[Remote] = (), abilities: Abilities | None = None) -> None:
        self._listeners, self.abilities = listeners, abilities or Abilities()
        self._jobs: Counter[tuple[str, Remote]] = Counter()
        self._microphones: dict[int, Remote] = {}
        self._numbers = itertools.count()

    def describe(self, engine: EngineInfo) -> EngineInfo:
        """What a caller gets from that engine on this server."""
        if not (name := self.abilities.recogniser):
            return engine
        return replace(engine, transcripts=True, details={"recogniser": name, **engine.details})

    def check_language(self, language: str | None) -> None:
        if self.abilities.recogniser and language not in (None, "auto", *self.abilities.languages):
            raise BadInputError(f"The recogniser has no language {str(language)[:16]!r}. Give a code such as en or zh.")

    def new_microphone(self) -> int:
        return next(self._numbers)

    async def hear(self, microphone: int, sound: Sound) -> Finding | None:
        """None if the listener has failed. A call has one such job at a time, so their number is bounded."""
        if microphone not in self._microphones:
            listener = self._microphones[microphone] = self._least_busy("hear")
            self._jobs["hear", listener] += 1
        listener = self._microphones[microphone]
        try:
            async with asyncio.timeout(_STUCK_S):
                finding: Finding = await listener.ask("hear", microphone, sound)
        except TimeoutError:
            await listener.kill()
        except EngineFaultError:
            pass
        else:
            return finding
        return None

    def forget(self, microphone: int) -> None:
        if listener := self._microphones.pop(microphone, None):
            self._jobs["hear", listener] -= 1
            listener.tell("forget", microphone)

    async def glimpse(self, samples: Samples, language: str | None) -> PartialTranscript | None:
        """None if the recogniser is overloaded or has failed."""
        glimpse: PartialTranscript | None = await self._recognise("glimpse", samples, language)
        return glimpse

    async def transcribe(self, samples: Samples, language: str | None) -> str | None:
        """None if the recogniser is overloaded or has failed."""
        text: str | None = await self._recognise("transcribe", samples, language)
        return text

    def _least_busy(self, job: str) -> Remote:
        return min(self._listeners, key=lambda listener: self._jobs[job, listener])

    async def _recognise(self, job: str, samples: Samples, language: str | None) -> Any:
        listener = self._least_busy(job)
        if self._jobs[job, listener] >= _PLACES[job]:
            return None
        self._jobs[job, listener] += 1
        return await asyncio.shield(self._finish(job, listener, samples, language))  # also if its call ends

    async def _finish(self, job: str, listener: Remote, *arguments: object) -> Any:
        try:
            return await listener.ask(job, *arguments)
        except EngineFaultError:
            return None
        finally:
            self._jobs[job, listener] -= 1


@asynccontextmanager
async def open_ears(options: EarOptions, engine: EngineInfo) -> AsyncIterator[Ears]:
    """Raises `StartupError`."""
    count = min(max(1, usable_cores() // _CORES_PER_LISTENER), _MOST_LISTENERS)
    makers = (partial(Listener.load, options, engine, quietly=number > 0) for number in range(count))
    workers = [Worker("A listening process", make) for make in makers]
    async with AsyncExitStack() as stack:
        for worker in workers:
            stack.push_async_callback(worker.kill)
        for outcome in await asyncio.gather(*(worker.start() for worker in workers), return_exceptions=True):
            if outcome is not None:
                raise outcome
        for worker in workers:
            stack.callback(asyncio.create_task(worker.keep_alive()).cancel)
        abilities = await asyncio.gather(*(worker.ask("abilities") for worker in workers))
        # A download can fail for one and then succeed for another.
        yield Ears(workers, min(abilities, key=lambda each: each.recogniser is not None))
