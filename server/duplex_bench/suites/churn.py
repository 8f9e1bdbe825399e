"""The churn suite: calls keep ending and being replaced, and the server's memory must stay flat."""

import asyncio
import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median

from rich.console import Console

from duplex_bench.client.address import Address, ServerStatus, ask_status
from duplex_bench.errors import BenchError
from duplex_bench.load.call_setup import CallOpener, clock
from duplex_bench.load.gauges import CACHED_VOICES, MIB, Check, Gauges, back_to_idle, flat_memory
from duplex_bench.load.generator import Wait, Worker, calls_by_process, run_jobs
from duplex_bench.load.runner import Runner, read_sources
from duplex_bench.render.summary import Facts, listed, pairs, server_conditions
from duplex_bench.render.terminal import gauges_table, show_notes, show_suite
from duplex_bench.results import report
from duplex_bench.results.report import Launch, Misses, Reading
from duplex_bench.results.spread import Spread
from duplex_bench.simulation.call_log import CallLog
from duplex_bench.simulation.caller import BROWSER_EXTENSIONS, Caller
from duplex_bench.simulation.plan import Plan

PERIODS = 8
FULL_SECONDS = 480
_SHORTEST_S, _LONGEST_S = 10, 170  # in a run of FULL_SECONDS or more
_MOST_REASONS = 32
FORMAT_VERSION = 1
ALLOWED_BYTES = 32 * MIB
_FEWEST_LIVE = 0.9


@dataclass(frozen=True)
class CallSpec:
    """What one call will be like."""

    number: int
    seconds: int
    full: bool
    own_voice: bool
    aborts: bool
    resumable: bool  # then the server keeps an aborted call for a while


def call_specs(plan: Plan, slot: int) -> Iterator[CallSpec]:
    """The first is already under way, so that calls end at an even rate from the start."""
    scale = min(1, plan.seconds / FULL_SECONDS)
    for turn in itertools.count():
        number = slot + turn * plan.calls
        rng, kind = random.Random(f"{plan.seed}/{number}/life"), (slot + turn) % 8
        seconds = scale * rng.uniform(_SHORTEST_S, _LONGEST_S) * (1 if turn else rng.random())
        full, own_voice = plan.start == "full" and rng.random() < 0.5, rng.random() < 0.25
        yield CallSpec(number, max(1, round(seconds)), full, own_voice, aborts=kind in (1, 5), resumable=kind != 1)


@dataclass
class Totals:
    counts: Counter[str] = field(default_factory=Counter)
    lags_ms: list[Counter[int]] = field(default_factory=lambda: [Counter() for _ in range(PERIODS)])
    troubles: Counter[str] = field(default_factory=Counter)

    @property
    def lag_ms(self) -> Spread | None:
        return Spread.of_counts(sum(self.lags_ms, Counter[int]()))

    @property
    def misses(self) -> Misses:
        return Misses.of(self.counts["due"], self.lag_ms.count if self.lag_ms else 0, self.counts["late"])

    def count(self, spec: CallSpec, log: CallLog, began_s: float, run_seconds: int) -> None:
        answered = [(unit, unit.lag_ms) for unit in log.units if unit.lag_ms is not None]
        for unit, lag_ms in answered:
            period = min(int((began_s + unit.sent_s) * PERIODS / run_seconds), PERIODS - 1)
            self.lags_ms[period][round(lag_ms)] += 1
        ending = log.outcome if log.outcome != "completed" else "aborted" if spec.aborts else "goodbye"
        self.counts[ending] += 1
        self.counts.update(
            full=int(spec.full),
            new_voices=int(spec.own_voice),
            due=spec.seconds,
            late=sum(lag_ms > report.MISS_MS for _, lag_ms in answered),
            spoken=sum(unit.speaks for unit, _ in answered),
            evictions=report.evictions(log.units),
            flushes=log.events["Flush"],
            sends=len(log.send_delays_ms),
            late_sends=sum(delay_ms > report.LATE_SEND_MS for delay_ms in log.send_delays_ms),
        )
        self._note(log.warnings + Counter([f"{log.outcome}: {log.reason}"] if log.reason else []))

    def add(self, other: "Totals") -> None:
        self.counts.update(other.counts)
        for ours, theirs in zip(self.lags_ms, other.lags_ms, strict=True):
            ours.update(theirs)
        self._note(other.troubles)

    def _note(self, troubles: Counter[str]) -> None:
        self.troubles = Counter(dict((self.troubles + troubles).most_common(_MOST_REASONS)))


async def run_slots(opener: CallOpener, slots: range, worker: Worker) -> Totals:
    plan, totals = opener.plan, Totals()

    def prepare(spec: CallSpec) -> tuple[CallOpener, CallLog]:
        own_plan = replace(plan, seconds=spec.seconds, start="full" if spec.full else "fresh")
        extensions = {name: asked for name, asked in BROWSER_EXTENSIONS.items() if spec.resumable or name != "resume"}
        own = replace(opener, plan=own_plan, extensions=extensions)
        return own, own.new_log(spec.number, own_voice=spec.own_voice)

    async def run_slot(queue: Iterator[CallSpec], spec: CallSpec, log: CallLog, caller: Caller | None) -> None:
        while True:
            began_s = max(start_s, clock())
            if caller:
                await caller.run(began_s, goodbye=not spec.aborts)
            totals.count(spec, log, began_s - start_s, plan.seconds)
            if log.outcome != "completed":
                await asyncio.sleep(1)
            if (left_s := int(start_s + plan.seconds - clock())) < 1:
                return
            spec = next(queue)
            own, log = prepare(spec := replace(spec, seconds=min(spec.seconds, left_s)))
            caller = await own.open(log)

    queues = [call_specs(plan, slot) for slot in slots]
    firsts = [next(queue) for queue in queues]
    calls = list(map(prepare, firsts))
    callers, start_s = await worker.open_calls(calls)
    await asyncio.gather(*map(run_slot, queues, firsts, (log for _, log in calls), callers))
    return totals


@dataclass(frozen=True)
class Period:
    until_s: float
    lag_ms: Spread | None
    vitals: dict[str, float]  # medians


@dataclass(frozen=True)
class Result:
    churn_format_version: int
    server: ServerStatus
    launch: Launch | None
    plan: Plan
    notes: list[str]
    checks: list[Check]
    counts: dict[str, int]
    misses: Misses
    lag_ms: Spread | None
    troubles: dict[str, int]
    periods: list[Period]
    idle_before: dict[str, float]
    idle_after: dict[str, float]
    readings: list[Reading]


def medians(readings: Sequence[Reading], from_s: float, until_s: float) -> dict[str, float]:
    within = [reading.vitals for reading in readings if from_s < reading.at_s <= until_s]
    return {name: median(values) for name, values in report.series(within).items()}


def periods(plan: Plan, totals: Totals, readings: Sequence[Reading]) -> list[Period]:
    length_s = plan.seconds / PERIODS
    return [
        Period(length_s * (i + 1), Spread.of_counts(lags), medians(readings, length_s * i, length_s * (i + 1)))
        for i, lags in enumerate(totals.lags_ms)
    ]


def checks(
    plan: Plan, totals: Totals, readings: Sequence[Reading], before: dict[str, float], after: dict[str, float]
) -> Iterator[Check]:
    counts, missed, quarter_s = totals.counts, totals.misses, plan.seconds / 4
    lags = f", lag p50 {lag.p50:.0f} ms and p99 {lag.p99:.0f} ms" if (lag := totals.lag_ms) else ""
    yield Check("At most 1% of units miss", f"{missed.total} of {missed.due} missed{lags}", missed.share <= 0.01)
    yield Check(
        "No call is refused or fails",
        f"{counts['goodbye']} calls said goodbye, {counts['aborted']} aborted, "
        f"{counts['refused']} were refused, {counts['failed']} failed",
        not (counts["refused"] or counts["failed"]),
    )
    live = (missed.due - missed.unanswered) / plan.seconds
    name = f"On average {_FEWEST_LIVE:.0%} of the slots send audio in real time"
    yield Check(name, f"{live:.1f} of {plan.calls} live", live >= _FEWEST_LIVE * plan.calls)
    if plan.start == "full":
        yield Check("Windows are crossed", f"{counts['evictions']} evictions", counts["evictions"] > 0)
    early, late = medians(readings, quarter_s, 2 * quarter_s), medians(readings, 3 * quarter_s, plan.seconds)
    yield flat_memory(early, late, ALLOWED_BYTES, "from the second quarter to the last")
    yield back_to_idle(before, after)


def measure(address: Address, launch: Launch | None, plan: Plan, progress: Callable[[str], None]) -> Result:
    server, gauges, readings = ask_status(address), Gauges(address), list[Reading]()
    slots, needed = server.engine.get("max_calls", 0), plan.calls + -(-plan.calls // 8)
    if server.other_calls:
        raise BenchError(f"Churn needs the server to itself, and it holds other calls: {server.other_calls}.")
    if slots < needed:
        raise BenchError(f"An aborted call may keep its slot, so this needs --max-calls {needed}, not {slots}.")
    plan = replace(plan, warmup_s=0, start="full" if server.engine.get("name") == "minicpmo" else "fresh")
    plan = Runner(address, server, progress).resolve(plan)
    opener = CallOpener(address, plan, read_sources(plan), server.free_slots)
    asyncio.run(_fill_voice_cache(replace(opener, plan=replace(plan, start="fresh"))))
    before = gauges.when_idle()

    def read_gauges(opened: int, start_s: float, wait: Wait) -> None:
        progress(f"{opened} of {plan.calls} calls are open. The run takes {plan.seconds} s.")
        count = max(PERIODS, min(plan.seconds, FULL_SECONDS))
        for at_s in (plan.seconds * (index + 0.5) / count for index in range(count)):
            if wait(start_s + at_s):
                break
            with suppress(BenchError):  # the calls report a server that is gone
                readings.append(Reading(round(clock() - start_s, 3), gauges.read()))

    totals, after = Totals(), dict[str, float]()
    for share in run_jobs([partial(run_slots, opener, slots) for slots in calls_by_process(plan)], read_gauges):
        totals.add(share)
    with suppress(BenchError):
        after = gauges.idle_again(before)
    notes = [report.SCRIPTED_NOTE] * server.scripted
    if 100 * totals.counts["late_sends"] > totals.counts["sends"]:
        notes.append(report.LATE_NOTE)
    return Result(
        churn_format_version=FORMAT_VERSION,
        server=server,
        launch=launch,
        plan=plan,
        notes=notes,
        checks=list(checks(plan, totals, readings, before, after)),
        counts=dict(totals.counts),
        misses=totals.misses,
        lag_ms=totals.lag_ms,
        troubles=dict(totals.troubles),
        periods=periods(plan, totals, readings),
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


def show(result: Result, console: Console) -> None:
    columns = {"idle": result.idle_before}
    for period in result.periods:
        lags = {"lag p50, ms": period.lag_ms.p50, "lag p99, ms": period.lag_ms.p99} if period.lag_ms else {}
        columns[f"{period.until_s:g} s"] = period.vitals | lags
    table = gauges_table(columns | {"after": result.idle_after}, "calls", "lag p50, ms", "lag p99, ms")
    show_suite(_conditions(result), table, result.checks, console)
    show_notes(result.notes, console)


def _conditions(result: Result) -> Facts:
    plan, counts = result.plan, result.counts
    yield from server_conditions(result.server, result.launch)
    manner = "as browsers" if plan.extensions else "without extensions"
    yield "Load", f"{plan.calls} slots for {plan.seconds} s, {manner}, seed {plan.seed}"
    yield from pairs("Config", plan.config)
    yield "Calls", f"{counts['full']} began with a full context, and {counts['new_voices']} in a new voice"
    if result.lag_ms:
        yield "Speaking", f"{counts['spoken'] / result.lag_ms.count:.1%} of answered units; {counts['flushes']} cut"
    yield from listed("Trouble", result.troubles)
