"""Worker processes for work whose cost a caller chooses. A job is bounded, and is stopped with its caller."""

import asyncio
import resource
import signal
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

import psutil

from duplex_model.errors import BadInputError, EngineFaultError, StartupError
from duplex_model.fairness import CALLER, FairQueue
from duplex_model.isolation import Bounds
from duplex_model.resources import usable_cores
from duplex_server.ipc.worker import Worker, vitals_of, yield_cpu
from duplex_server.telemetry.memory import release_free_memory

_BACKGROUND_NICENESS = 10  # a tenth of a busy core
_HUNG = 20  # times a job's CPU time, by the clock
_IDLE_S = 5.0
_SLOW_S = 0.2  # of CPU time. A camera's frame takes a tenth of that
_REMEMBERED_CALLERS = 4096
_GRACE_S = 0.25  # for a cancelled job to finish by itself, since a new process costs more than that

T = TypeVar("T")


class WorkerPool:
    """Starts its processes when they are needed, and stops them when they have been idle."""

    def __init__(self, size: int, *, background: bool = True) -> None:
        self._make = partial(_Jobs, _BACKGROUND_NICENESS * background)
        self.workers: set[Worker] = set()
        self._queue, self._kept = FairQueue(size, keeps_one_free=True), 0
        self._idle: dict[Worker, asyncio.TimerHandle] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._latest_function: object = None

    async def keep_ready(self, count: int) -> None:
        """From now on this many stay, so that a job does not wait for a process to start. Raises `StartupError`."""
        self._kept = count
        await asyncio.gather(*(self._add_idle() for _ in range(count - len(self.workers))))

    async def run(self, work: Callable[[], T], bounds: Bounds, on_spent: Callable[[float], None] = lambda _: None) -> T:
        """A `Runner`. `on_spent` is given the job's CPU time, unless it is cancelled or its worker fails."""
        release = await self._queue.acquire()
        worker, self._latest_function = self._take(), work.func if isinstance(work, partial) else None
        job = self._spawn(_run_on(worker, work, bounds, on_spent))
        try:
            result = await asyncio.shield(job)
        finally:
            self._spawn(self._take_back(worker, job)).add_done_callback(lambda _: release())
            del job  # a failed task and the traceback of its error would be a reference cycle
        if isinstance(result, Exception):
            try:
                raise result
            finally:
                del result
        return cast(T, result)

    async def close(self) -> None:
        self._kept = 0
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*map(self._stop, list(self.workers)))

    def _take(self) -> Worker:
        while self._idle:
            worker, timer = self._idle.popitem()
            timer.cancel()
            if worker.ready.is_set():
                return worker
            self.workers.discard(worker)
        return self._new_worker()

    def _new_worker(self) -> Worker:
        self.workers.add(worker := Worker("A worker process", self._make))
        return worker

    async def _add_idle(self) -> None:
        worker = self._new_worker()
        try:
            await worker.start()
            with suppress(EngineFaultError):  # `_take` passes over a worker that has died
                await worker.call("import_module_of", self._latest_function)
        except StartupError:
            await self._stop(worker)
            raise
        self._rest(worker)

    async def _take_back(self, worker: Worker, job: asyncio.Task[object]) -> None:
        """The job's caller holds its place until a stopped worker has been replaced."""
        await asyncio.wait([job], timeout=_GRACE_S)
        if not (job.cancel() or job.cancelled() or job.exception()):
            self._rest(worker)
            return
        await asyncio.wait([job])
        await self._stop(worker)
        if len(self.workers) < self._kept:
            with suppress(StartupError):  # the next job tries again, and reports it
                await self._add_idle()

    def _rest(self, worker: Worker) -> None:
        self._idle[worker] = asyncio.get_running_loop().call_later(_IDLE_S, self._retire, worker)

    def _retire(self, worker: Worker) -> None:
        if len(self.workers) > self._kept:
            del self._idle[worker]
            self.workers.discard(worker)
            self._spawn(worker.kill())

    async def _stop(self, worker: Worker) -> None:
        if timer := self._idle.pop(worker, None):
            timer.cancel()
        await worker.kill()
        self.workers.discard(worker)

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


class EngineWorkers:
    """An engine's two pools, so that other work never takes a worker or a core from a live call's."""

    def __init__(self) -> None:
        self.live = WorkerPool(max(2, usable_cores() // 4), background=False)
        self._background = WorkerPool(2)
        self._latest_cpu_s: dict[object, float] = {}  # of each call's and each party's urgent jobs, oldest first

    async def run(self, work: Callable[[], T], bounds: Bounds) -> T:
        """After a slow job, a call's next runs in the background. Its first job goes by its key's latest."""
        caller, latest = CALLER.get(), self._latest_cpu_s
        if not (bounds.urgent and caller.live):
            return await self._background.run(work, bounds)

        def remember(cpu_s: float) -> None:
            for user in (caller, caller.party):
                latest.pop(user, None)
                latest[user] = cpu_s
            while len(latest) > _REMEMBERED_CALLERS:
                del latest[next(iter(latest))]

        is_slow = latest.get(caller, latest.get(caller.party, 0)) > _SLOW_S
        return await (self._background if is_slow else self.live).run(work, bounds, remember)

    def vitals(self) -> dict[str, float]:
        return vitals_of("engine_workers", self.live.workers | self._background.workers)

    async def close(self) -> None:
        await asyncio.gather(self.live.close(), self._background.close())


async def _run_on(
    worker: Worker, work: Callable[[], object], bounds: Bounds, on_spent: Callable[[float], None]
) -> object:
    try:
        if not worker.ready.is_set():
            await worker.start()
        result, cpu_s = await asyncio.wait_for(worker.call("run", work, bounds), _HUNG * bounds.cpu_seconds)
    except StartupError as error:
        raise EngineFaultError(error.cause) from None
    except (TimeoutError, EngineFaultError) as error:
        if isinstance(error, EngineFaultError) and not worker.died_of(signal.SIGPROF):
            raise
        on_spent(bounds.cpu_seconds)
        raise BadInputError(f"{bounds.what} took longer to read than the limit of {bounds.cpu_seconds:g} s.") from None
    on_spent(cpu_s)
    return result


class _Jobs:
    """In the worker's process."""

    def __init__(self, niceness: int) -> None:
        yield_cpu(niceness)

    def import_module_of(self, function: object) -> None:
        """Unpickling it has done that, which takes far longer than a usual job."""

    def run(self, work: Callable[[], object], bounds: Bounds) -> tuple[object, float]:
        """Returns the result and its CPU time."""
        began_s = time.process_time()
        return self._bounded(work, bounds), time.process_time() - began_s

    def _bounded(self, work: Callable[[], object], bounds: Bounds) -> object:
        """Returns the project's own errors, since the worker is still sound after one."""
        before = resource.getrlimit(resource.RLIMIT_DATA)
        if bounds.memory_bytes and sys.platform == "linux" and before[0] == resource.RLIM_INFINITY:
            most_bytes = psutil.Process().memory_info().data + bounds.memory_bytes
            resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, before[1]))
        signal.setitimer(signal.ITIMER_PROF, bounds.cpu_seconds)  # its signal ends the process, also inside a decoder
        try:
            return work()
        except MemoryError:
            if not bounds.memory_bytes:
                raise
            return BadInputError(f"{bounds.what} needs more memory than the limit of {bounds.memory_bytes >> 20} MiB.")
        except Exception as error:
            if not type(error).__module__.startswith("duplex_"):
                raise
            error.__context__ = error.__cause__ = None
            return error.with_traceback(None)  # which would hold on to what was decoded
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            resource.setrlimit(resource.RLIMIT_DATA, before)
            asyncio.get_running_loop().call_later(0.01, release_free_memory)  # once the result has been sent
