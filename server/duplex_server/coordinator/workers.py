"""Worker processes that each hold a copy of one model, and share its jobs."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from duplex_model.errors import EngineFaultError
from duplex_server.ipc.worker import ModelWorker, Worker

STUCK_S = 120.0
_MOST_FAILURES = 3
_FIRST_LOAD_S = 1800.0  # with a download


class ModelWorkers:
    """A job gives None if its worker fails."""

    def __init__(self, workers: Sequence[ModelWorker] = ()) -> None:
        self._workers = workers
        self._jobs: Counter[tuple[str, ModelWorker]] = Counter()
        self._failures: Counter[ModelWorker] = Counter()  # in a row

    @property
    def ready(self) -> int:
        return sum(worker.ready.is_set() for worker in self._workers)

    async def _run_soon(self, method: str, most_jobs: int, *arguments: object) -> Any:
        """For a result that is of no use late: it is None if every worker has `most_jobs` of them."""
        worker = self._least_busy(method)
        if not worker or self._jobs[method, worker] >= most_jobs:
            return None
        return await asyncio.shield(self._start(method, worker, *arguments))

    def _least_busy(self, method: str, but: Sequence[ModelWorker] = ()) -> ModelWorker | None:
        able = (worker for worker in self._workers if worker.ready.is_set() and worker not in but)
        return min(able, key=lambda worker: self._jobs[method, worker], default=None)

    def _start(self, method: str, worker: ModelWorker, *arguments: object) -> asyncio.Task[Any]:
        """The worker is busy until the job is done, even if its call has ended."""

        async def run() -> Any:
            try:
                async with asyncio.timeout(STUCK_S):
                    result = await worker.call(method, *arguments)
            except (TimeoutError, EngineFaultError) as error:
                self._failures[worker] += 1
                if isinstance(error, TimeoutError) or self._failures[worker] >= _MOST_FAILURES:
                    del self._failures[worker]
                    await worker.kill()  # and so replaced. One that fails at once would draw most of the work
                return None
            finally:
                self._jobs[method, worker] -= 1
            del self._failures[worker]
            return result

        self._jobs[method, worker] += 1
        return asyncio.create_task(run())


@asynccontextmanager
async def running(workers: Sequence[Worker]) -> AsyncIterator[None]:
    """Starts them all, and again each one that dies. Raises `StartupError`."""
    async with AsyncExitStack() as stack:
        for worker in workers:
            stack.push_async_callback(worker.kill)
        outcomes = await asyncio.gather(*(worker.start(_FIRST_LOAD_S) for worker in workers), return_exceptions=True)
        if error := next(filter(None, outcomes), None):
            raise error
        for worker in workers:
            stack.callback(asyncio.create_task(worker.keep_alive()).cancel)
        yield
