"""Decides who gets one of the engine's slots, who waits for one and who is refused."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from duplex_model.engine import EngineInfo
from duplex_server import limits
from duplex_server.auth.keys import ANYONE, Owner
from duplex_server.errors import RESTART_RETRY_S, Cause, EndOfCallError
from duplex_server.events import Queued

_UPDATE_S = 3.0
_FIRST_HOLD_S = 60.0
_LONGEST_RETRY_S = 15
_WHY_CLOSED = {Cause.ENGINE_LOST: "The engine is restarting."}  # how it failed is not for strangers

OnQueued = Callable[[Queued], object]


@dataclass(eq=False)
class _Waiter:
    admitted: bool = False
    refusal: EndOfCallError | None = None
    moved: asyncio.Event = field(default_factory=asyncio.Event)


class Admission:
    """A slot is held from the handshake on, so that a caller who was let in never finds the engine full."""

    def __init__(self, max_queue: int = 0, on_wait: Callable[[float], None] = lambda seconds: None) -> None:
        self.engine: EngineInfo | None = None  # None while it loads, and once the server is stopping
        self.why_closed = "The server is loading."
        self.calls = 0
        self.limit = 0  # the calls that may be live now, which the load can hold below the engine's slots
        self.overloaded = False
        self._max_queue, self._on_wait = max_queue, on_wait
        self._queue: list[_Waiter] = []
        self._by_owner: Counter[str] = Counter()  # waiting or not
        self._hold_s = _FIRST_HOLD_S  # a moving average
        self._freed = asyncio.Event()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @property
    def free_slots(self) -> int:
        """With those that a rising limit will soon reach."""
        slots = self.limit if self.overloaded or not self.engine else self.engine.max_calls
        return slots - self.calls - self.waiting

    def ready_engine(self) -> EngineInfo:
        if self.engine is None:
            raise EndOfCallError(Cause.NOT_READY, f"{self.why_closed} Try again when /readyz says so.", RESTART_RETRY_S)
        return self.engine

    @asynccontextmanager
    async def slot(self, owner: Owner = ANYONE, on_queued: OnQueued | None = None) -> AsyncIterator[None]:
        """First come, first served. Raises `EndOfCallError`."""
        self._check_room(owner)
        waiter, clock = _Waiter(), asyncio.get_running_loop().time
        self._queue.append(waiter)
        self._by_owner[owner.name] += 1
        self._admit()
        began = clock()
        try:
            if not waiter.admitted:
                await self._wait(waiter, on_queued)
                self._on_wait(clock() - began)
            began = clock()
            yield
        finally:
            self._by_owner -= Counter([owner.name])
            if waiter.admitted:
                self.calls -= 1
                self._hold_s += (clock() - began - self._hold_s) / 16
                self._freed.set()
            elif waiter in self._queue:
                self._queue.remove(waiter)
            self._admit()

    def open(self, engine: EngineInfo, limit: int | None = None, *, overloaded: bool = False) -> None:
        """Also changes the limit. Calls beyond a lower one go on."""
        self.engine, self.overloaded = engine, overloaded
        self.limit = engine.max_calls if limit is None else limit
        if self.calls < self.limit:
            self._admit()

    def close(self, refusal: EndOfCallError) -> None:
        """Refuses the queue, and admits nobody until it is opened again."""
        self.engine, self.why_closed = None, _WHY_CLOSED.get(refusal.cause, str(refusal))
        self.limit, self.overloaded = 0, False
        waiting, self._queue = self._queue, []
        for waiter in waiting:
            waiter.refusal = refusal
            waiter.moved.set()

    async def emptied(self) -> None:
        while self.calls:
            self._freed.clear()
            await self._freed.wait()

    def _check_room(self, owner: Owner) -> None:
        slots = self.ready_engine().max_calls
        if owner.max_calls and self._by_owner[owner.name] >= owner.max_calls:
            reason = f"This key is at its limit of calls ({owner.max_calls})."
            raise EndOfCallError(Cause.KEY_LIMIT, reason, self._retry_s(owner.max_calls))
        unopened = 0 if self.overloaded else max(0, slots - self.calls)  # slots that a rising limit will soon reach
        if self.calls >= self.limit and len(self._queue) >= self._max_queue + unopened:
            queue = f" and of waiting callers ({self._max_queue})" if self._max_queue else ""
            load = " under its present load" if self.overloaded and self.calls < slots else ""
            reason = f"The server is at its limit of calls{load} ({self.limit if load else slots}){queue}."
            raise EndOfCallError(Cause.FULL, reason, self._retry_s(self.limit))

    def _admit(self) -> None:
        for waiter in self._queue:
            waiter.moved.set()
        while self._queue and self.calls < self.limit:
            self._queue.pop(0).admitted = True
            self.calls += 1

    async def _wait(self, waiter: _Waiter, on_queued: OnQueued | None) -> None:
        clock = asyncio.get_running_loop().time
        deadline, sent_position, sent_at = clock() + limits.QUEUE_TIMEOUT_S, 0, -math.inf
        while not waiter.admitted:
            if refusal := waiter.refusal:
                raise EndOfCallError(refusal.cause, str(refusal), refusal.retry_after_s)
            if clock() >= deadline:
                reason = f"No slot came free within the limit of {limits.QUEUE_TIMEOUT_S:g} s."
                raise EndOfCallError(Cause.FULL, reason, self._retry_s(self.limit))
            waiter.moved.clear()
            position = self._queue.index(waiter) + 1
            if position != sent_position or clock() >= sent_at + _UPDATE_S:
                sent_position, sent_at = position, clock()
                if on_queued:
                    on_queued(Queued(position, len(self._queue), round(position * self._turnover_s(self.limit), 1)))
            with suppress(TimeoutError):
                async with asyncio.timeout_at(min(deadline, sent_at + _UPDATE_S)):
                    await waiter.moved.wait()

    def _retry_s(self, slots: int) -> int:
        return min(max(1, math.ceil(self._turnover_s(slots))), _LONGEST_RETRY_S)

    def _turnover_s(self, slots: int) -> float:
        return self._hold_s / max(1, slots)  # a gateway has none while calls from before its start hold them all
