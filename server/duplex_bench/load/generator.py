"""The load generator: runs a plan's calls in worker processes, and reads the server's gauges meanwhile."""

import asyncio
import gc
import itertools
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection as Pipe
from typing import TypeVar

from duplex_bench.client.address import ask_metrics
from duplex_bench.client.connection import Connection
from duplex_bench.client.events import Queued
from duplex_bench.errors import BenchError, CallFailedError, CallRefusedError
from duplex_bench.load.call_setup import RETRY_S, CallOpener, clock
from duplex_bench.load.gauges import Gauges
from duplex_bench.results.overload import METRICS
from duplex_bench.results.report import Reading
from duplex_bench.simulation.call_log import CallLog
from duplex_bench.simulation.caller import Caller
from duplex_bench.simulation.plan import Plan

_CALLS_PER_PROCESS = 32  # browser callers then take about a third of a core
_WEBRTC_CALLS_PER_PROCESS = 8
_LEAD_S = 0.1  # for the start time to reach every worker
_VISIT_SECONDS = 6
_LONGEST_BACKOFF_S = 8
_ARRIVAL_S = 3  # within which the callers of an overload arrive


@dataclass(frozen=True)
class Worker:
    """A job's pipe to the parent. All workers open their calls, then all fill their contexts, then all start."""

    _pipe: Pipe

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
    share = _WEBRTC_CALLS_PER_PROCESS if plan.webrtc else _CALLS_PER_PROCESS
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


def _work(pipe: Pipe) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    with asyncio.Runner(loop_factory=_new_loop) as runner:
        pipe.send(runner.run(pipe.recv()(Worker(pipe))))


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


_Share = tuple[list[CallLog], float]
"""A worker's logs, and the cores that it used during the run."""


def run_load(opener: CallOpener, on_start: Callable[[int, float], None]) -> tuple[list[CallLog], list[Reading], float]:
    """Returns the log of every call and then of every visit, the readings, and the cores that the generator used.

    `on_start` is given how many calls opened, and when the run starts.
    """
    plan, gauges, readings = opener.plan, Gauges(opener.address), list[Reading]()

    def read_gauges(opened: int, start_s: float, wait: Wait) -> None:
        on_start(opened, start_s)
        with suppress(BenchError):
            gauges.read()  # the workers' CPU use counts from here
        for second in range(1, plan.units + 1):
            if wait(start_s + second):
                break
            with suppress(BenchError):  # the calls report a server that is gone
                metrics = ask_metrics(opener.address, METRICS) if plan.overload else {}
                readings.append(Reading(round(clock() - start_s, 3), gauges.read(), metrics))

    if plan.overload:  # the counters' values before the run
        readings.append(Reading(0, {}, ask_metrics(opener.address, METRICS)))
    job = _offer_calls if plan.overload else _run_calls
    jobs: list[Job[_Share]] = [partial(job, opener, calls) for calls in calls_by_process(plan)]
    jobs += [partial(_run_visits, opener)] * bool(plan.visitors)
    shares = run_jobs([partial(_with_webrtc, each) for each in jobs] if plan.webrtc else jobs, read_gauges)
    logs = sorted((log for share, _ in shares for log in share), key=lambda log: log.call)
    return logs, readings, round(sum(cores for _, cores in shares), 3)


async def _with_webrtc(job: Job[_Share], worker: Worker) -> _Share:
    for name in ("duplex_bench.client.webrtc", "httpcore"):  # or a first call would import them during the run
        import_module(name)
    return await job(worker)


async def _cores_used(*calls: Awaitable[None]) -> float:
    began_s, cpu_s = clock(), time.process_time()
    await asyncio.gather(*calls)
    return (time.process_time() - cpu_s) / max(1.0, clock() - began_s)


async def _run_calls(opener: CallOpener, calls: range, worker: Worker) -> _Share:
    logs = [opener.new_log(call, own_voice=opener.plan.own_voices) for call in calls]
    callers, start_s = await worker.open_calls([(opener, log) for log in logs])
    return logs, await _cores_used(*(caller.run(start_s) for caller in callers if caller))


async def _offer_calls(opener: CallOpener, calls: range, worker: Worker) -> _Share:
    """Each caller keeps trying to get in, and streams from its admission to the end of the run."""
    plan, logs = opener.plan, [opener.new_log(call, own_voice=opener.plan.own_voices) for call in calls]
    _, start_s = await worker.open_calls([])

    async def get_in(log: CallLog) -> Connection:
        def on_queued(_: Queued) -> None:
            log.outcome, log.reason, log.was_queued = "queued", "", True

        while True:
            try:
                return await opener.connect(log, on_queued)
            except CallRefusedError as error:
                log.fail(error)
                log.refusals += 1
                backoff_s = max(min(2**log.refusals, _LONGEST_BACKOFF_S), error.retry_after_s or 0)
                await asyncio.sleep(backoff_s * (1 + plan.phase_s(log.call) / 2))

    async def call(log: CallLog) -> None:
        log.fail(CallFailedError("the server did not admit, queue or refuse the call"))
        await asyncio.sleep(start_s + _ARRIVAL_S * plan.phase_s(log.call) - clock())
        try:
            async with asyncio.timeout(start_s + plan.seconds - 1 - clock()):  # later, no unit would be measured
                connection = await get_in(log)
        except TimeoutError:
            pass
        except CallFailedError as error:
            log.fail(error)
        else:
            log.outcome, log.reason, log.admitted_s = "completed", "", clock() - start_s
            await opener.caller(connection, log).run(start_s)

    return logs, await _cores_used(*map(call, logs))


async def _run_visits(opener: CallOpener, worker: Worker) -> _Share:
    """Until the run ends, each visitor is replaced as soon as it leaves."""
    plan, logs, numbers = opener.plan, list[CallLog](), itertools.count(opener.plan.calls)
    brief = replace(opener, plan=replace(plan, seconds=_VISIT_SECONDS, warmup_s=0, start="fresh"))
    _, start_s = await worker.open_calls([])

    async def visit(slot: int) -> None:
        await asyncio.sleep(start_s + _VISIT_SECONDS * slot / plan.visitors - clock())
        while clock() < start_s + plan.units - 1:
            number = next(numbers)
            logs.append(log := brief.new_log(number, own_voice=number % 2 == 1))
            if caller := await brief.open(log):
                await caller.run(clock())
            if log.outcome != "completed":
                await asyncio.sleep(RETRY_S)

    return logs, await _cores_used(*map(visit, range(plan.visitors)))
