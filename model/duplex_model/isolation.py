"""Work that cannot be cut into short jobs, such as decoding a caller's file. A server runs it in a worker process."""

import asyncio
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Bounds:
    what: str  # is being worked on, as a refusal names it
    cpu_seconds: float
    memory_bytes: int | None
    urgent: bool = True  # for a live call; otherwise it gets only the cores that are spare


class Runner(Protocol):
    async def __call__(self, work: Callable[[], T], bounds: Bounds) -> T:
        """`work` must survive pickling. Raises what it does, `BadInputError` beyond a bound, or `EngineFaultError`."""


async def _in_thread(work: Callable[[], T], bounds: Bounds) -> T:
    """For a program that uses a model by itself, and so chooses its own input."""
    return await asyncio.to_thread(work)


RUNNER: ContextVar[Runner] = ContextVar("runner", default=_in_thread)


async def isolated(work: Callable[[], T], bounds: Bounds) -> T:
    return await RUNNER.get()(work, bounds)
