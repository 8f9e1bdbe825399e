"""A whole churn run on one server."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from duplex_bench.client.address import Address, ask_status
from duplex_bench.errors import BenchError
from duplex_bench.load.call_setup import CallOpener, clock
from duplex_bench.load.gauges import CACHED_VOICES, Gauges
from duplex_bench.load.runner import Runner, read_sources
from duplex_bench.load.workers import Wait, calls_by_process, run_jobs
from duplex_bench.results.report import SCRIPTED_NOTE, Launch, Reading
from duplex_bench.results.spread import Spread
from duplex_bench.simulation.plan import Plan
from duplex_bench.suites.churn import result
from duplex_bench.suites.churn.callers import FULL_SECONDS, PERIODS, Tally, run_slots


def measure(address: Address, launch: Launch | None, plan: Plan, progress: Callable[[str], None]) -> result.Result:
    server, gauges, readings = ask_status(address), Gauges(address), list[Reading]()
    slots, needed = server.engine.get("max_calls", 0), plan.calls + -(-plan.calls // 8)
    if server.other_calls:
        raise BenchError(f"Churn needs the server to itself, and it holds other calls: {server.other_calls}.")
    if slots < needed:
        raise BenchError(f"An aborted call may keep its slot, so this needs --max-calls {needed}, not {slots}.")
    plan = replace(plan, warmup_s=0, start="full" if server.engine.get("name") == "minicpmo" else "fresh")
    plan = Runner(address, server, progress).completed(plan)
    opener = CallOpener(address, plan, read_sources(plan), server.free_slots)
    asyncio.run(_fill_voice_cache(replace(opener, plan=replace(plan, start="fresh"))))
    before = gauges.at_rest()

    def read_gauges(opened: int, start_s: float, wait: Wait) -> None:
        progress(f"{opened} of {plan.calls} calls are open. The run takes {plan.seconds} s.")
        count = max(PERIODS, min(plan.seconds, FULL_SECONDS))
        for at_s in (plan.seconds * (index + 0.5) / count for index in range(count)):
            if wait(start_s + at_s):
                break
            with suppress(BenchError):  # the calls report a server that is gone
                readings.append(Reading(round(clock() - start_s, 3), gauges.read()))

    tally, after = Tally(), dict[str, float]()
    for share in run_jobs([partial(run_slots, opener, places) for places in calls_by_process(plan)], read_gauges):
        tally.add(share)
    with suppress(BenchError):
        after = gauges.idle_again(before)
    notes = [SCRIPTED_NOTE] * server.scripted
    if not gauges.sees_workers:
        notes.append("The server was not found on this machine, so its worker processes' memory is left out.")
    if 100 * tally.counts["late_sends"] > tally.counts["sends"]:
        notes.append(
            "Over 1% of the messages were sent late: this machine was too busy, or the server stopped reading."
        )
    return result.Result(
        churn_format_version=result.FORMAT_VERSION,
        server=server,
        launch=launch,
        plan=plan,
        notes=notes,
        checks=list(result.checks(plan, tally, readings, before, after)),
        counts=dict(tally.counts),
        misses=result.misses(tally),
        lag_ms=Spread.of_counts(result.all_lags(tally)),
        troubles=dict(tally.troubles),
        periods=result.periods(plan, tally, readings),
        idle_before=before,
        idle_after=after,
        readings=readings,
    )


async def _fill_voice_cache(opener: CallOpener) -> None:
    for number in range(CACHED_VOICES):
        log = opener.new_log(number, own_voice=True)
        if not (caller := await opener.open(log)):
            raise BenchError(f"A first call could not be opened: {log.reason}")
        await caller.connection.close()
