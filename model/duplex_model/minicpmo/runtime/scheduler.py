"""Gathers the requests of all calls into one batch for each stage, earliest deadline first.

Each stage has one batch in flight on its own thread, so a short LLM step never waits behind a second of speech.
Requests that arrive meanwhile form that stage's next batch. The scheduler does not depend on the calls' modes.
"""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Generic, Protocol, TypeVar

from duplex_model.fairness import CALLER, Caller
from duplex_model.minicpmo.cache.pages import PagePool, Pages
from duplex_model.minicpmo.runtime.graphs import StageThread

_HUNG_S = {"cuda": 15, "cpu": 300}
_UNIT_S = 1.0
_STEP_GAP_S = 0.005  # between two requests of one unit
_LONGEST_FETCH_S = 10  # then the batch takes the room, from any call
_REST = 4  # after a slice, in times its own length

Request = TypeVar("Request")
Result = TypeVar("Result")
_In = TypeVar("_In", contravariant=True)
_Out = TypeVar("_Out", covariant=True)


class Stage(Protocol[_In, _Out]):
    @property
    def thread(self) -> StageThread: ...

    @property
    def pools(self) -> Mapping[str, PagePool]: ...

    @property
    def limits(self) -> Sequence[int]:
        """What one batch can hold, such as rows, tokens and pages. Any single request must fit."""

    def cost(self, request: _In) -> Sequence[int]:
        """What a request takes of each limit."""

    def plan(self, batch: Sequence[_In]) -> Callable[[], Sequence[_Out]]:
        """Does the batch's bookkeeping on the event loop, and returns the device work for the stage's thread.

        Only this method may touch pages: a call can close, and free them, while the work is running.
        """


@dataclass
class _Queued(Generic[Request, Result]):
    deadline: float
    request: Request
    result: asyncio.Future[Result]


class Scheduler:
    def __init__(self) -> None:
        self._waiting: dict[Stage[Any, Any], list[_Queued[Any, Any]]] = {}
        self._workers: set[asyncio.Task[None]] = set()
        self._batches: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self._running: dict[StageThread, int] = {}  # the seconds for which each batch has been in flight
        self._live_requests, self._latest_live = 0, (Caller(), -math.inf)
        self._next_slice_at: dict[Caller, float] = {}
        self._fetching = asyncio.Lock()

    def take_batches(self) -> dict[str, Counter[int]]:
        batches, self._batches = self._batches, defaultdict(Counter)
        return dict(batches)

    def check_progress(self) -> None:
        """To be called once a second. Raises `TimeoutError` if a batch has hung."""
        for thread in self._running:
            self._running[thread] += 1
            if self._running[thread] > (limit_s := _HUNG_S["cuda" if thread.device.type == "cuda" else "cpu"]):
                raise TimeoutError(f"A batch of the {thread.name} stage has run for over {limit_s} s.")

    async def submit(self, stage: Stage[Request, Result], request: Request, deadline: float) -> Result:
        """A call has a few requests in a stage at most, so the number of calls bounds the queues."""
        if not (caller := CALLER.get()).live:
            return await self._queue(stage, request, deadline)
        self._live_requests += 1
        try:
            return await self._queue(stage, request, deadline)
        finally:
            self._live_requests -= 1
            self._latest_live = caller, asyncio.get_running_loop().time()

    async def submit_bulk(self, stage: Stage[Request, Result], request: Request, deadline: float) -> Result:
        """For a slice of a long input, which slows every step that shares its batch or waits for it.

        While other calls are in mid-unit, a caller's slices take a fifth of the time at most.
        """
        caller, clock = CALLER.get(), asyncio.get_running_loop().time
        while clock() < self._next_slice_at.get(caller, 0) and self._others_are_working(caller, clock()):  # noqa: ASYNC110
            await asyncio.sleep(_STEP_GAP_S)
        began = clock()
        result = await self._queue(stage, request, deadline)
        self._next_slice_at = {other: at for other, at in self._next_slice_at.items() if at > clock()}
        self._next_slice_at[caller] = clock() + _REST * (clock() - began)
        return result

    def prefetch(self, pages: Pages) -> None:
        """Starts to bring a parked list back, unless others are waiting for room."""
        if not (self._fetching.locked() and pages.pool.is_parked(pages)):
            pages.pool.fetch(pages)

    async def fetch(self, pages: Pages) -> None:
        """Waits for a parked list, so that no batch has to. Calls in mid-unit keep their room meanwhile."""
        pool = pages.pool
        if pool.is_parked(pages):
            deadline = time.monotonic() + _LONGEST_FETCH_S
            async with self._fetching:
                while not pool.fetch(pages) and time.monotonic() < deadline:  # noqa: ASYNC110
                    await asyncio.sleep(_STEP_GAP_S)
        if move := pool.arrival(pages):
            await asyncio.shield(asyncio.wrap_future(move))

    def _others_are_working(self, caller: Caller, now: float) -> bool:
        latest, at = self._latest_live
        return self._live_requests > 0 or (latest != caller and now - at < _STEP_GAP_S)

    async def _queue(self, stage: Stage[Request, Result], request: Request, deadline: float) -> Result:
        if not CALLER.get().live:  # however long a chat has run, it goes after every unit
            deadline = max(deadline, time.monotonic() + _UNIT_S)
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        if stage not in self._waiting:
            self._waiting[stage] = []
            worker = asyncio.create_task(self._drain(stage))
            self._workers.add(worker)
            worker.add_done_callback(self._workers.discard)
        self._waiting[stage].append(_Queued(deadline, request, result))
        try:
            return await result
        finally:
            del result  # a failed future and the traceback of its error would be a reference cycle

    async def idle(self) -> None:
        """Returns once no batch is running."""
        while self._workers:
            await asyncio.wait(self._workers)

    async def _drain(self, stage: Stage[Request, Result]) -> None:
        try:
            while batch := self._next_batch(stage):
                await self._run(stage, batch)
                await asyncio.sleep(0)  # the calls just answered queue their next step in time for the next batch
        finally:
            del self._waiting[stage]

    def _next_batch(self, stage: Stage[Request, Result]) -> list[_Queued[Request, Result]]:
        batch: list[_Queued[Request, Result]] = []
        later = []
        room = stage.limits
        for queued in sorted(self._waiting[stage], key=attrgetter("deadline")):
            if queued.result.cancelled():
                continue
            left = [have - need for have, need in zip(room, stage.cost(queued.request), strict=True)]
            if min(left) >= 0 or not batch:
                batch.append(queued)
                room = left
            else:
                later.append(queued)
        self._waiting[stage] = later
        return batch

    async def _run(self, stage: Stage[Request, Result], batch: list[_Queued[Request, Result]]) -> None:
        self._batches[stage.thread.name][len(batch)] += 1
        self._running[stage.thread] = 0
        try:
            work = stage.plan([queued.request for queued in batch])
            results = await stage.thread.run(partial(after_moves, stage, work))
        except Exception as error:  # only the calls of this batch fail, and the stage goes on
            _fail(batch, error)
        else:
            for queued, result in zip(batch, results, strict=True):
                if not queued.result.cancelled():
                    queued.result.set_result(result)
        finally:
            del self._running[stage.thread]
            for pool in stage.pools.values():
                pool.end_batch()


def after_moves(stage: Stage[Request, Result], work: Callable[[], Sequence[Result]]) -> Sequence[Result]:
    for pool in stage.pools.values():
        pool.wait()
    return work()


def _fail(batch: list[_Queued[Request, Result]], error: Exception) -> None:
    """Empties `batch`, which the error's traceback refers to."""
    while batch:
        if not (result := batch.pop(0).result).cancelled():
            result.set_exception(error)
