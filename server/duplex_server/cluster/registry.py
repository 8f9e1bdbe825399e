"""The gateway's record of which replicas there are, and who holds each of their slots. It does no I/O."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

from duplex_model.engine import EngineInfo
from duplex_server.auth.keys import Owner
from duplex_server.cluster.reports import Report
from duplex_server.coordinator.admission import Admission, OnQueued
from duplex_server.errors import RESTART_RETRY_S, Cause, EndOfCallError

T = TypeVar("T")

_LAST_EVENTS_S = 2.0  # the closing events of its calls may still be on their way


@dataclass(eq=False)
class Member:
    """A replica, for as long as its reports come."""

    report: Report
    tickets: dict[str, asyncio.Event] = field(default_factory=dict)  # that this gateway gave out; set at the call's end
    lost: asyncio.Event = field(default_factory=asyncio.Event)
    reached: bool = False  # its reports show only that it reaches the gateway

    @property
    def engine(self) -> EngineInfo | None:
        """While it can be given calls."""
        return self.report.engine if self.reached else None

    @property
    def calls(self) -> int:
        """A replica may also hold calls from before this gateway's start."""
        return len(self.tickets.keys() | self.report.calls.keys())

    @property
    def free_slots(self) -> int:
        return max(0, self.engine.max_calls - self.calls) if self.engine else 0

    @property
    def room(self) -> int:
        """The free slots that its load lets it use."""
        limit = self.report.limit
        return self.free_slots if limit is None else max(0, min(self.free_slots, limit - self.calls))


@dataclass(frozen=True)
class Place:
    member: Member
    ticket: str
    ended: asyncio.Event


def replica_lost() -> EndOfCallError:
    return EndOfCallError(Cause.ENGINE_LOST, "The replica that held this call has stopped.", 1)


async def unless_lost(member: Member, work: Awaitable[T]) -> T:
    """Raises `EndOfCallError` if the replica is lost first. A machine that has failed closes no connection."""
    task, lost = asyncio.ensure_future(work), asyncio.create_task(member.lost.wait())
    try:
        await asyncio.wait([task, lost], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([task], timeout=_LAST_EVENTS_S)
    finally:
        lost.cancel()
        task.cancel()
        await asyncio.wait([task])
    if task.cancelled():
        raise replica_lost()
    return task.result()


class ReplicaRegistry:
    """Gives one `Admission` the slots of all replicas, so that it keeps the queue and the keys' limits."""

    def __init__(self, admission: Admission) -> None:
        self.members: list[Member] = []
        self.changed = asyncio.Event()
        self._admission = admission
        self._placed = 0
        self._info: EngineInfo | None = None
        self._closed = False

    @property
    def ready(self) -> int:
        return sum(member.engine is not None for member in self.members)

    def vitals(self) -> Mapping[str, float]:
        return {"replicas": len(self.members), "ready_replicas": self.ready}

    def join(self, report: Report) -> Member:
        self.members.append(member := Member(report))
        self.update(member, report)
        return member

    def update(self, member: Member, report: Report) -> None:
        member.report, self._info = report, report.engine or self._info
        for ticket in report.ended:
            if ended := member.tickets.get(ticket):
                ended.set()
        self._refresh()

    def set_reached(self, member: Member, reached: bool) -> None:
        member.reached = reached
        self._refresh()

    def lose(self, member: Member) -> None:
        self.members.remove(member)
        for ended in (member.lost, *member.tickets.values()):
            ended.set()
        self._refresh()

    def close(self) -> None:
        """No report opens the admission again."""
        self._closed = True

    def holder_of(self, call_id: str) -> Member | None:
        return next((member for member in self.members if call_id in member.report.calls.values()), None)

    @asynccontextmanager
    async def place(self, owner: Owner, on_queued: OnQueued | None = None) -> AsyncIterator[Place]:
        """A slot on the replica with the most room. Raises `EndOfCallError`."""
        async with self._admission.slot(owner, on_queued):
            member = max(self.members, key=lambda member: member.room, default=None)
            if not (member and member.room):  # it has left since the slot was handed out
                raise EndOfCallError(Cause.NOT_READY, "The replica has just stopped. Try again.", 1)
            ticket = secrets.token_hex(8)
            member.tickets[ticket] = asyncio.Event()
            self._placed += 1
            try:
                yield Place(member, ticket, member.tickets[ticket])
            finally:
                del member.tickets[ticket]
                self._placed -= 1
                self._refresh()

    def _refresh(self) -> None:
        self.changed.set()
        if self._closed:
            return
        if ready := [member for member in self.members if member.engine]:
            assert self._info
            info = replace(self._info, max_calls=self._placed + sum(member.free_slots for member in ready))
            overloaded = all(member.report.overloaded or not member.free_slots for member in ready)
            limit = self._placed + sum(member.room for member in ready)
            self._admission.open(info, limit, overloaded=overloaded and limit < info.max_calls)
        else:
            self._admission.close(EndOfCallError(Cause.NOT_READY, "No replica is ready.", RESTART_RETRY_S))
