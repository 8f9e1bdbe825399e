"""Shows a churn run in a terminal."""

from collections.abc import Iterator

from rich.console import Console

from duplex_bench.render.summary import server_conditions
from duplex_bench.render.terminal import facts, gauges_table, show_checks, show_notes
from duplex_bench.suites.churn.result import Result


def show(result: Result, console: Console) -> None:
    console.line()
    console.print(facts(_conditions(result)))
    columns = {"idle": result.idle_before}
    for period in result.periods:
        lags = {"lag p50, ms": period.lag_ms.p50, "lag p99, ms": period.lag_ms.p99} if period.lag_ms else {}
        columns[f"{period.until_s:g} s"] = period.vitals | lags
    console.print(gauges_table(columns | {"after": result.idle_after}, "calls", "lag p50, ms", "lag p99, ms"))
    show_checks(result.checks, console)
    show_notes(result.notes, console)


def _conditions(result: Result) -> Iterator[tuple[str, str]]:
    plan, counts = result.plan, result.counts
    yield from server_conditions(result.server, result.launch)
    manner = "as browsers" if plan.extensions else "without extensions"
    yield "Load", f"{plan.calls} places for {plan.seconds} s, {manner}, seed {plan.seed}"
    if plan.config:
        yield "Config", ", ".join(f"{name}={value}" for name, value in plan.config.items())
    yield "Calls", f"{counts['full']} began with a full context, and {counts['new_voices']} in a new voice"
    if result.lag_ms:
        yield "Speaking", f"{counts['spoken'] / result.lag_ms.count:.1%} of answered units; {counts['flushes']} cut"
    for trouble, count in result.troubles.items():
        yield "Trouble", f"{count} x {trouble}"
