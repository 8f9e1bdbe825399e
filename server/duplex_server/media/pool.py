"""Decodes callers' files and encodes speech in worker processes, where a hostile file can harm no call."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar, cast

from duplex_model.engine import Samples
from duplex_model.errors import BadInputError, EngineFaultError, StartupError
from duplex_model.speech.media import read_audio
from duplex_server import limits
from duplex_server.ipc.worker import Worker
from duplex_server.media import files

_WORKERS = 2  # so that one slow file keeps nobody waiting

T = TypeVar("T")


class MediaWorkers:
    """Starts its processes when they are first needed."""

    def __init__(self) -> None:
        self._places = asyncio.Semaphore(_WORKERS)
        self._idle: list[Worker] = []

    async def run(self, work: Callable[[], T], refusal: type[Exception]) -> T:
        """`work` must survive pickling, and so must the `refusal` that it may raise. Cancelling stops the work."""
        async with self._places:
            self._idle = [worker for worker in self._idle if worker.ready.is_set()]
            worker = self._idle.pop() if self._idle else Worker("The media worker", files.Runner)
            try:
                result = await _run_on(worker, work, refusal)
            except BaseException:
                await worker.kill()
                raise
            self._idle.append(worker)
        if isinstance(result, refusal):
            raise result
        return cast(T, result)

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().kill()


class _Run(Protocol):
    async def __call__(self, work: Callable[[], T], refusal: type[Exception]) -> T: ...


class MediaPool:
    """Runs jobs on the workers. Each raises `BadInputError`, or `EngineFaultError` if its worker dies."""

    def __init__(self, run: _Run) -> None:
        self._run = run

    async def run(self, work: Callable[[], T], refusal: type[Exception] = BadInputError) -> T:
        return await self._run(work, refusal)

    async def audio(self, data: bytes, max_seconds: float = limits.MEDIA_SECONDS, *, cut: bool = False) -> Samples:
        """A longer clip is refused, or with `cut` only read that far."""
        return await self.run(partial(read_audio, data, max_seconds=max_seconds, cut=cut))


async def _run_on(worker: Worker, work: Callable[[], object], refusal: type[Exception]) -> object:
    try:
        if not worker.ready.is_set():
            await worker.start()
        return await asyncio.wait_for(worker.call("run", work, refusal), limits.MEDIA_TIMEOUT_S)
    except StartupError as error:
        raise EngineFaultError(error.cause) from None
    except TimeoutError:
        raise BadInputError(f"The file took longer to read than the limit of {limits.MEDIA_TIMEOUT_S:g} s.") from None
