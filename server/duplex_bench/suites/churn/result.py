"""A churn run's figures, and their checks. The JSON result is a `Result`, field for field."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from duplex_bench.client.address import ServerStatus
from duplex_bench.load.gauges import MIB, Check, back_to_idle, flat_memory
from duplex_bench.results.report import Launch, Misses, Reading
from duplex_bench.results.spread import Spread
from duplex_bench.simulation.plan import Plan
from duplex_bench.suites.churn.callers import PERIODS, Tally

FORMAT_VERSION = 1
ALLOWED_BYTES = 32 * MIB
_FEWEST_LIVE = 0.9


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
    names = dict.fromkeys(name for vitals in within for name in vitals)
    return {name: median(vitals[name] for vitals in within if name in vitals) for name in names}


def periods(plan: Plan, tally: Tally, readings: Sequence[Reading]) -> list[Period]:
    length_s = plan.seconds / PERIODS
    return [
        Period(length_s * (i + 1), Spread.of_counts(lags), medians(readings, length_s * i, length_s * (i + 1)))
        for i, lags in enumerate(tally.lags_ms)
    ]


def all_lags(tally: Tally) -> Counter[int]:
    return sum(tally.lags_ms, Counter[int]())


def misses(tally: Tally) -> Misses:
    due, late = tally.counts["due"], tally.counts["late"]
    unanswered = due - all_lags(tally).total()
    return Misses(due, late, unanswered, late + unanswered, (late + unanswered) / due)


def checks(
    plan: Plan, tally: Tally, readings: Sequence[Reading], before: dict[str, float], after: dict[str, float]
) -> Iterator[Check]:
    counts, missed, quarter_s = tally.counts, misses(tally), plan.seconds / 4
    lag = Spread.of_counts(all_lags(tally))
    lags = f", lag p50 {lag.p50:.0f} ms and p99 {lag.p99:.0f} ms" if lag else ""
    yield Check("At most 1% of units miss", f"{missed.total} of {missed.due} missed{lags}", missed.share <= 0.01)
    yield Check(
        "No call is refused or fails",
        f"{counts['goodbye']} calls said goodbye, {counts['aborted']} aborted, "
        f"{counts['refused']} were refused, {counts['failed']} failed",
        not (counts["refused"] or counts["failed"]),
    )
    live = (missed.due - missed.unanswered) / plan.seconds
    name = f"On average {_FEWEST_LIVE:.0%} of the places send sound in real time"
    yield Check(name, f"{live:.1f} of {plan.calls} live", live >= _FEWEST_LIVE * plan.calls)
    if plan.start == "full":
        yield Check("Windows are crossed", f"{counts['evictions']} evictions", counts["evictions"] > 0)
    early, late = medians(readings, quarter_s, 2 * quarter_s), medians(readings, 3 * quarter_s, plan.seconds)
    yield flat_memory(early, late, ALLOWED_BYTES, "from the second quarter to the last")
    yield back_to_idle(before, after)
