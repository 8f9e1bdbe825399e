"""Spreads a run's calls over worker processes, which open them all and then start together."""

import asyncio
import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from duplex_bench.address import Address, ask_status
from duplex_bench.dialling import Dialler, clock
from duplex_bench.errors import BenchError
from duplex_bench.ledger import Ledger
from duplex_bench.plan import Plan
from duplex_bench.tape import Tape

CALLS_PER_PROCESS = 32
_LEAD_S = 0.1  # for the start time to reach every worker


@dataclass(frozen=True)
class Reading:
    """The server's vitals at one moment."""

    at_s: float  # after the run's start
    vitals: dict[str, float]


def default_processes(plan: Plan) -> int:
    share = CALLS_PER_PROCESS // 2 if plan.extensions else CALLS_PER_PROCESS  # Opus and echoes cost more
    return min(-(-plan.calls // share), os.cpu_count() or 1)


def run_load(
    address: Address, plan: Plan, tapes: Sequence[Tape], on_start: Callable[[int, float], None]
) -> tuple[list[Ledger], list[Reading]]:
    """Returns a ledger for every call and then every visit, in order.

    `on_start` is told how many calls opened, and when the run starts.
    """
    context = multiprocessing.get_context("spawn")
    shares = [range(first, plan.calls, plan.processes) for first in range(plan.processes)]
    with ExitStack() as cleanup:
        pipes = []
        for calls in [*shares, None] if plan.visitors else shares:
            ours, theirs = context.Pipe()
            worker = context.Process(target=_work, args=(theirs, Dialler(address, plan, tapes), calls))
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
            on_start(opened, start_s)
            readings = _read_vitals(address, start_s, plan.units, until=pipes[0])
            ledgers: list[Ledger] = [ledger for pipe in pipes for ledger in pipe.recv()]
        except (EOFError, ConnectionError) as error:
            raise BenchError("A process of the load generator died, so the run has no result.") from error
    return sorted(ledgers, key=lambda ledger: ledger.call), readings


def _read_vitals(address: Address, start_s: float, seconds: int, until: Connection) -> list[Reading]:
    readings = []
    for second in range(1, seconds + 1):
        if until.poll(max(0.0, start_s + second - clock())):
            break
        with suppress(BenchError):  # the calls report a server that is gone
            readings.append(Reading(round(clock() - start_s, 3), ask_status(address).vitals))
    return readings


def _work(pipe: Connection, dialler: Dialler, calls: range | None) -> None:
    """Holds `calls`, or else makes the visits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    with asyncio.Runner(loop_factory=_new_loop) as runner:
        pipe.send(runner.run(_hold_calls(pipe, dialler, calls)))


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


async def _hold_calls(pipe: Connection, dialler: Dialler, calls: range | None) -> list[Ledger]:
    ledgers = [dialler.ledger(call, own_voice=dialler.plan.own_voices) for call in calls or ()]
    callers = [caller for caller in await asyncio.gather(*map(dialler.dial, ledgers)) if caller]
    gc.freeze()  # a full collection of the imports' objects would delay a send
    pipe.send(len(callers))
    start_s = await asyncio.to_thread(pipe.recv)  # the loop must go on answering pings
    if calls is None:
        return await dialler.visits(start_s)
    await asyncio.gather(*(caller.run(start_s) for caller in callers))
    return ledgers
