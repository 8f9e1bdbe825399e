"""Spreads a run's calls over worker processes, and reads the server's vitals meanwhile."""

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from duplex_bench.address import Address, ask_status
from duplex_bench.dialling import Dialler, clock
from duplex_bench.errors import BenchError
from duplex_bench.ledger import Ledger
from duplex_bench.plan import Plan
from duplex_bench.tape import Tape
from duplex_bench.workers import Job, Ready, Wait, run_jobs

CALLS_PER_PROCESS = 32


@dataclass(frozen=True)
class Reading:
    """The server's vitals at one moment."""

    at_s: float  # after the run's start
    vitals: dict[str, float]


def default_processes(plan: Plan) -> int:
    share = CALLS_PER_PROCESS // 2 if plan.extensions else CALLS_PER_PROCESS  # Opus and echoes cost more
    return min(-(-plan.calls // share), os.cpu_count() or 1)


def shares(plan: Plan) -> list[range]:
    """The calls of each process."""
    return [range(first, plan.calls, plan.processes) for first in range(plan.processes)]


def run_load(
    address: Address, plan: Plan, tapes: Sequence[Tape], on_start: Callable[[int, float], None]
) -> tuple[list[Ledger], list[Reading]]:
    """Returns a ledger for every call and then every visit, in order.

    `on_start` is told how many calls opened, and when the run starts.
    """
    dialler, readings = Dialler(address, plan, tapes), list[Reading]()

    def read_vitals(opened: int, start_s: float, wait: Wait) -> None:
        on_start(opened, start_s)
        for second in range(1, plan.units + 1):
            if wait(start_s + second):
                break
            with suppress(BenchError):  # the calls report a server that is gone
                readings.append(Reading(round(clock() - start_s, 3), ask_status(address).vitals))

    jobs: list[Job[list[Ledger]]] = [partial(_hold_calls, dialler, calls) for calls in shares(plan)]
    if plan.visitors:
        jobs.append(partial(_visit, dialler))
    ledgers = [ledger for share in run_jobs(jobs, read_vitals) for ledger in share]
    return sorted(ledgers, key=lambda ledger: ledger.call), readings


async def _hold_calls(dialler: Dialler, calls: range, ready: Ready) -> list[Ledger]:
    ledgers = [dialler.ledger(call, own_voice=dialler.plan.own_voices) for call in calls]
    callers = [caller for caller in await asyncio.gather(*map(dialler.dial, ledgers)) if caller]
    start_s = await ready(len(callers))
    await asyncio.gather(*(caller.run(start_s) for caller in callers))
    return ledgers


async def _visit(dialler: Dialler, ready: Ready) -> list[Ledger]:
    return await dialler.visits(await ready(0))
