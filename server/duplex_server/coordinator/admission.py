"""Decides who gets one of the engine's slots, and who waits for one."""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from duplex_model.engine import Engine
from duplex_server import limits
from duplex_server.auth.keys import ANYONE, Owner
from duplex_server.errors import RESTART_RETRY_S, Cause, EndOfCallError
from duplex_server.events import Queued

_UPDATE_S = 3.0
_FIRST_HOLD_S = 60.0
_LONGEST_RETRY_S = 15
_WHY_CLOSED = {Cause.ENGINE_LOST: "The engine is restarting."}  # how it failed is not for strangers


@dataclass(eq=False)
class _Ticket:
    engine: Engine | None = None  # once it has a slot
    refusal: EndOfCallError | None = None
    moved: asyncio.Event = field(default_factory=asyncio.Event)


class Admission:
    """A slot is held from the handshake on, so that a caller who was let in never finds the engine full."""

    def __init__(self, max_queue: int = 0, on_wait: Callable[[float], None] = lambda seconds: None) -> None:
        self.engine: Engine | None = None  # None while it loads, and once the server is stopping
        self.why_closed = "The server is loading."
        self.calls = 0
        self._max_queue, self._on_wait = max_queue, on_wait
        self._queue: list[_Ticket] = []
        self._by_owner: Counter[str] = Counter()  # waiting or not
        self._hold_s = _FIRST_HOLD_S  # a moving average
        self._freed = asyncio.Event()

    @property
    def waiting(self) -> int:
        return len(self._queue)

    def ready_engine(self) -> Engine:
        if self.engine is None:
            raise EndOfCallError(Cause.NOT_READY, f"{self.why_closed} Try again when /readyz says so.", RESTART_RETRY_S)
        return self.engine

    @asynccontextmanager
    async def slot(
        self, owner: Owner = ANYONE, tell: Callable[[Queued], Awaitable[None]] | None = None
    ) -> AsyncIterator[Engine]:
        """First come, first served. Raises `EndOfCallError`."""
        self._check_room(owner)
        ticket, clock = _Ticket(), asyncio.get_running_loop().time
        self._queue.append(ticket)
        self._by_owner[owner.name] += 1
        self._hand_out()
        began = clock()
        try:
            engine = await self._wait(ticket, tell)
            self._on_wait(clock() - began)
            began = clock()
            yield engine
        finally:
            self._by_owner -= Counter([owner.name])
            if ticket.engine:
                self.calls -= 1
                self._hold_s += (clock() - began - self._hold_s) / 16
                self._freed.set()
            elif ticket in self._queue:
                self._queue.remove(ticket)
            self._hand_out()

    def open(self, engine: Engine) -> None:
        """Also for an engine whose number of slots has changed."""
        self.engine = engine
        if self.calls < engine.info.max_calls:
            self._hand_out()

    def close(self, refusal: EndOfCallError) -> None:
        """Admits nobody until there is an engine again."""
        self.engine, self.why_closed = None, _WHY_CLOSED.get(refusal.cause, str(refusal))
        waiting, self._queue = self._queue, []
        for ticket in waiting:
            ticket.refusal = refusal
            ticket.moved.set()

    async def emptied(self) -> None:
        while self.calls:
            self._freed.clear()
            await self._freed.wait()

    def _check_room(self, owner: Owner) -> None:
        slots = self.ready_engine().info.max_calls
        if owner.max_calls and self._by_owner[owner.name] >= owner.max_calls:
            reason = f"This key is at its limit of calls ({owner.max_calls})."
            raise EndOfCallError(Cause.KEY_LIMIT, reason, self._retry_s(owner.max_calls))
        if self.calls >= slots and len(self._queue) >= self._max_queue:
            queue = f" and of waiting callers ({self._max_queue})" if self._max_queue else ""
            reason = f"The server is at its limit of calls ({slots}){queue}."
            raise EndOfCallError(Cause.FULL, reason, self._retry_s(slots))

    def _hand_out(self) -> None:
        for ticket in self._queue:
            ticket.moved.set()
        while self.engine and self._queue and self.calls < self.engine.info.max_calls:
            self._queue.pop(0).engine = self.engine
            self.calls += 1

    async def _wait(self, ticket: _Ticket, tell: Callable[[Queued], Awaitable[None]] | None) -> Engine:
        clock = asyncio.get_running_loop().time
        deadline, told = clock() + limits.QUEUE_TIMEOUT_S, (0, -math.inf)
        while not ticket.engine:
            if ticket.refusal:
                raise EndOfCallError(ticket.refusal.cause, str(ticket.refusal), ticket.refusal.retry_after_s)
            slots, position = self.ready_engine().info.max_calls, self._queue.index(ticket) + 1
            if clock() >= deadline:
                reason = f"No slot came free within the limit of {limits.QUEUE_TIMEOUT_S:g} s."
                raise EndOfCallError(Cause.FULL, reason, self._retry_s(slots))
            ticket.moved.clear()
            if position != told[0] or clock() >= told[1] + _UPDATE_S:
                told = position, clock()
                if tell:
                    await tell(Queued(position, len(self._queue), round(position * self._turnover_s(slots), 1)))
            with suppress(TimeoutError):
                async with asyncio.timeout_at(min(deadline, told[1] + _UPDATE_S)):
                    await ticket.moved.wait()
        return ticket.engine

    def _retry_s(self, slots: int) -> int:
        return min(max(1, math.ceil(self._turnover_s(slots))), _LONGEST_RETRY_S)

    def _turnover_s(self, slots: int) -> float:
        return self._hold_s / max(1, slots)  # a cluster's door has none while calls from before its start hold them all
