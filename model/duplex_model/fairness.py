"""Shares work whose cost a caller chooses: live calls first, then the key and the call that have lately used least.

`CALLER` says whom a task works for, and follows its work into other processes. Every shared thread is a `FairExecutor`,
and every other shared resource is behind a `FairQueue`. Both take their order from `Shares`.
"""

import asyncio
import math
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ParamSpec, TypeVar

_MEMORY_S = 6.0  # over which use is averaged
_MOST_LIVE_SHARE = 0.5  # no conversation needs more for long, so a call beyond it waits like a chat
_NEGLIGIBLE_SHARE = 1e-4
_LEAD_SHARE = 0.1
_FOLLOW_UP_S = 0.02  # a reply is a chain of short jobs, and each is submitted within this time of the one before
_LIVE, _BULK, _OTHER = range(3)  # the order in which work goes

T = TypeVar("T")
Args = ParamSpec("Args")


@dataclass(frozen=True)
class Caller:
    key: str = ""  # its name; "" if the server's keys have none
    call: str = ""  # the id of the call or of the request
    live: bool = True  # somebody is waiting in real time
    bulk: bool = field(default=False, compare=False)  # the work is a slice of a long input

    @property
    def party(self) -> tuple[str, str]:
        """Who gets one share. Without a named key, each live call does, and all other requests together."""
        return self.key, self.call if self.live and not self.key else ""


_NOBODY = Caller()
CALLER: ContextVar[Caller] = ContextVar("caller", default=_NOBODY)


@contextmanager
def as_bulk(bulk: bool) -> Iterator[None]:
    """Such work goes after other calls' replies, each of whose short steps would otherwise wait for a whole slice."""
    token = CALLER.set(replace(CALLER.get(), bulk=bulk))
    try:
        yield
    finally:
        CALLER.reset(token)


class Shares:
    """The share of one resource's time that each party and each call has had lately."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._shares: dict[object, tuple[float, float]] = {}  # with the time at which each was right
        self._pruned_size = 0

    def charge(self, caller: Caller, seconds: float) -> None:
        now = self._clock()
        for user in (caller.party, caller):
            self._shares[user] = self._of(user, now) - math.expm1(-seconds / _MEMORY_S), now
        if len(self._shares) > 2 * self._pruned_size:
            self._shares = {u: each for u, each in self._shares.items() if self._of(u, now) > _NEGLIGIBLE_SHARE}
            self._pruned_size = len(self._shares)

    def rank(self, caller: Caller) -> tuple[int, float, float]:
        """The lowest goes first."""
        now = self._clock()
        own = self._of(caller, now)
        kind = _OTHER if not caller.live or own > _MOST_LIVE_SHARE else _BULK if caller.bulk else _LIVE
        return kind, self._of(caller.party, now), own

    def leads(self, first: Caller, second: Caller) -> bool:
        """Whether `first` is so far ahead that `second` should not even get the gaps between its jobs."""
        (first_kind, *firsts), (second_kind, *seconds) = self.rank(first), self.rank(second)
        if first_kind != second_kind:
            return first_kind < second_kind
        level = first.party == second.party
        return seconds[level] > 2 * firsts[level] + _LEAD_SHARE

    def _of(self, user: object, now: float) -> float:
        share, at = self._shares.get(user, (0.0, now))
        return share * math.exp((at - now) / _MEMORY_S)


class FairQueue:
    """A semaphore. With `keeps_one_free`, no party gets all of several places, so another never waits for it."""

    def __init__(self, places: int, *, keeps_one_free: bool = False) -> None:
        self._places, self._most_held = places, max(1, places - keeps_one_free)
        self._shares = Shares(_loop_time)
        self._held: Counter[tuple[str, str]] = Counter()
        self._waiting: dict[asyncio.Future[None], Caller] = {}

    async def acquire(self) -> Callable[[], None]:
        """Returns the function that releases the place. The caller is charged until then."""
        caller, granted = CALLER.get(), asyncio.get_running_loop().create_future()
        self._waiting[granted] = caller
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            if not self._waiting.pop(granted, None):
                self._release(caller, _loop_time())
            raise
        return partial(self._release, caller, _loop_time())

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        release = await self.acquire()
        try:
            yield
        finally:
            release()

    def _release(self, caller: Caller, since: float) -> None:
        self._shares.charge(caller, _loop_time() - since)
        self._held -= Counter([caller.party])
        self._grant()

    def _grant(self) -> None:
        waiting = self._waiting
        while self._held.total() < self._places:
            able = [each for each in waiting if not each.done() and self._held[waiting[each].party] < self._most_held]
            if not able:
                return
            granted = min(able, key=lambda each: self._shares.rank(waiting[each]))
            self._held[waiting.pop(granted).party] += 1
            granted.set_result(None)


class FairExecutor(ThreadPoolExecutor):
    """One thread. A job cannot be stopped once it has begun, so each must be short."""

    def __init__(self, name: str, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(1, name)
        self._clock, self._changed = clock, threading.Condition()
        self._shares = Shares(clock)
        self._waiting: dict[Future[Any], tuple[Caller, Callable[[], object]]] = {}
        self._latest = _NOBODY

    def is_live(self, caller: Caller) -> bool:
        """Whether its jobs are among those that go before a chat's."""
        with self._changed:
            return self._shares.rank(caller)[0] != _OTHER

    def submit(self, job: Callable[Args, T], /, *args: Args.args, **kwargs: Args.kwargs) -> Future[T]:
        result: Future[T] = Future()
        with self._changed:
            self._waiting[result] = CALLER.get(), partial(job, *args, **kwargs)
            self._changed.notify()
        result.add_done_callback(self._forget)
        super().submit(self._run_next)
        return result

    def _forget(self, result: Future[Any]) -> None:
        with self._changed:
            self._waiting.pop(result, None)

    def _run_next(self) -> None:
        with self._changed:
            if not self._changed.wait_for(self._may_go_on, _FOLLOW_UP_S):
                self._latest = _NOBODY
            if not (result := self._first()):
                return
            caller, job = self._waiting.pop(result)
        if not result.set_running_or_notify_cancel():
            return
        began = self._clock()
        try:
            settle = partial(result.set_result, job())
        except BaseException as error:
            settle = partial(result.set_exception, error)
        with self._changed:
            self._shares.charge(caller, self._clock() - began)
            self._latest = caller if caller.call else self._latest
        settle()
        del settle, result, job  # an error's traceback refers to this frame, which would be a reference cycle

    def _first(self) -> Future[Any] | None:
        return min(self._waiting, key=lambda each: self._shares.rank(self._waiting[each][0]), default=None)

    def _may_go_on(self) -> bool:
        first = self._first()
        return not (first and self._latest.call and self._shares.leads(self._latest, self._waiting[first][0]))


def _loop_time() -> float:
    return asyncio.get_running_loop().time()
