"""The load generator's processes. They all open their calls, then all fill their contexts, then all start."""

import asyncio
import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import TypeVar

from duplex_bench.errors import BenchError
from duplex_bench.load.call_setup import CallOpener, clock
from duplex_bench.simulation.call_log import CallLog
from duplex_bench.simulation.caller import Caller
from duplex_bench.simulation.plan import Plan

_CALLS_PER_PROCESS = 32
_LEAD_S = 0.1  # for the start time to reach every worker


@dataclass(frozen=True)
class Worker:
    """A job's end of the pipe to the parent process."""

    _pipe: Connection

    async def open_calls(self, calls: Sequence[tuple[CallOpener, CallLog]]) -> tuple[list[Caller | None], float]:
        """Every job calls this once. Returns the callers that are ready, and the run's start."""
        all_open = asyncio.Barrier(len(calls) + 1)

        async def pass_barrier() -> None:
            await all_open.wait()
            await everywhere

        async def wait_for_other_workers() -> None:
            await all_open.wait()
            await self._meet(0)

        everywhere = asyncio.create_task(wait_for_other_workers())
        callers = await asyncio.gather(*(opener.open(log, pass_barrier) for opener, log in calls))
        await everywhere
        gc.freeze()  # a full collection of the imports' objects would delay a send
        return callers, await self._meet(sum(caller is not None for caller in callers))

    async def _meet(self, opened: int) -> float:
        self._pipe.send(opened)
        return float(await asyncio.to_thread(self._pipe.recv))  # the loop must go on answering pings


Outcome = TypeVar("Outcome")
Job = Callable[[Worker], Coroutine[None, None, Outcome]]
Wait = Callable[[float], bool]
"""Waits until a moment, and says whether every job has ended, in which case it may return early."""


def default_processes(plan: Plan) -> int:
    share = _CALLS_PER_PROCESS // 2 if plan.extensions else _CALLS_PER_PROCESS  # Opus and echoes cost more
    return min(-(-plan.calls // share), os.cpu_count() or 1)


def calls_by_process(plan: Plan) -> list[range]:
    return [range(first, plan.calls, plan.processes) for first in range(plan.processes)]


def run_jobs(jobs: Sequence[Job[Outcome]], meanwhile: Callable[[int, float, Wait], None]) -> list[Outcome]:
    """Runs each job in a process. `meanwhile` is given how many calls opened, and the run's start."""
    context = multiprocessing.get_context("spawn")
    with ExitStack() as cleanup:
        pipes = []
        for _ in jobs:
            ours, theirs = context.Pipe()
            worker = context.Process(target=_work, args=(theirs,))
            worker.start()
            cleanup.callback(worker.join)
            cleanup.callback(worker.kill)
            theirs.close()
            pipes.append(cleanup.enter_context(ours))
        try:
            for pipe, job in zip(pipes, jobs, strict=True):  # as an argument, a large job would serialise the starts
                pipe.send(job)
            for _ in ("calls are open", "contexts are filled"):
                opened, start_s = sum(pipe.recv() for pipe in pipes), clock() + _LEAD_S
                for pipe in pipes:
                    pipe.send(start_s)
            meanwhile(opened, start_s, lambda until_s: all(pipe.poll(max(0.0, until_s - clock())) for pipe in pipes))
            return [pipe.recv() for pipe in pipes]
        except (EOFError, ConnectionError) as error:
            raise BenchError("A process of the load generator died, so the run has no result.") from error


def _work(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    with asyncio.Runner(loop_factory=_new_loop) as runner:
        pipe.send(runner.run(pipe.recv()(Worker(pipe))))


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()
