"""Processes of the load generator, which each open their calls and then start together."""

import asyncio
import gc
import multiprocessing
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import TypeVar

from duplex_bench.dialling import clock
from duplex_bench.errors import BenchError

_LEAD_S = 0.1  # for the start time to reach every worker

Outcome = TypeVar("Outcome")
Ready = Callable[[int], Awaitable[float]]
"""Takes how many calls a worker has opened, and returns the run's start once all workers are ready."""
Job = Callable[[Ready], Coroutine[None, None, Outcome]]
Wait = Callable[[float], bool]
"""Waits until a moment, and says whether the first job has ended, in which case it returns early."""


def run_jobs(jobs: Sequence[Job[Outcome]], meanwhile: Callable[[int, float, Wait], None]) -> list[Outcome]:
    """`meanwhile` is given how many calls opened, and the run's start."""
    context = multiprocessing.get_context("spawn")
    with ExitStack() as cleanup:
        pipes = []
        for job in jobs:
            ours, theirs = context.Pipe()
            worker = context.Process(target=_work, args=(theirs, job))
            worker.start()
            cleanup.callback(worker.join)
            cleanup.callback(worker.kill)
            theirs.close()
            pipes.append(cleanup.enter_context(ours))
        try:
            opened = sum(pipe.recv() for pipe in pipes)
            start_s = clock() + _LEAD_S
            for pipe in pipes:
                pipe.send(start_s)
            meanwhile(opened, start_s, lambda until_s: pipes[0].poll(max(0.0, until_s - clock())))
            return [pipe.recv() for pipe in pipes]
        except (EOFError, ConnectionError) as error:
            raise BenchError("A process of the load generator died, so the run has no result.") from error


def _work(pipe: Connection, job: Job[Outcome]) -> None:
    async def ready(opened: int) -> float:
        gc.freeze()  # a full collection of the imports' objects would delay a send
        pipe.send(opened)
        return float(await asyncio.to_thread(pipe.recv))  # the loop must go on answering pings

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    with asyncio.Runner(loop_factory=_new_loop) as runner:
        pipe.send(runner.run(job(ready)))


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()
