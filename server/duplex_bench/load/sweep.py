"""Finds the most calls that a server holds within a limit on lag."""

from collections.abc import Callable
from dataclasses import replace

from duplex_bench.results.report import Run, Sweep
from duplex_bench.simulation.plan import Plan

_STEPS = 4
_PRECISION = 0.05


def holds(run: Run, limit_ms: float) -> bool:
    """Whether every call ran to its end, and 99% of the units that were due came within the limit."""
    lags = [unit.lag_ms for call in run.calls for unit in call.units]
    in_time = sum(lag_ms is not None and lag_ms <= limit_ms for lag_ms in lags)
    return not run.lost_calls and 100 * in_time >= 99 * run.misses.due


def run_sweep(measure: Callable[[str, Plan], Run], plan: Plan, limit_ms: float) -> tuple[list[Run], Sweep]:
    """Tries up to `plan.calls`. Returns the runs by rising number of calls."""
    runs = {}

    def attempt(calls: int) -> bool:
        runs[calls] = measure(f"{calls} call{'s' * (calls > 1)}", replace(plan, calls=calls))
        return holds(runs[calls], limit_ms)

    found = Sweep(limit_ms, plan.calls, most_calls(attempt, plan.calls))
    return [runs[calls] for calls in sorted(runs)], found


def most_calls(attempt: Callable[[int], bool], ceiling: int) -> int:
    """Climbs to `ceiling` in even steps, which draw a curve. After a failure it halves the gap, down to 5%."""
    held, failed = 0, ceiling + 1
    for calls in sorted({1, *(-(-ceiling * step // _STEPS) for step in range(1, _STEPS + 1))}):
        if not attempt(calls):
            failed = calls
            break
        held = calls
    while failed - held > max(1, _PRECISION * held):
        calls = (held + failed) // 2
        held, failed = (calls, failed) if attempt(calls) else (held, calls)
    return held
