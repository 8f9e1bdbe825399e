"""Shows a soak in a terminal."""

from collections.abc import Iterator

from rich.console import Console

from duplex_bench.render.summary import server_conditions
from duplex_bench.render.terminal import facts, gauges_table, show_checks
from duplex_bench.suites.soak.result import Hour, Result


def show(result: Result, console: Console) -> None:
    console.line()
    console.print(facts(_conditions(result)))
    columns = {f"{number} h": hour.vitals | _times(hour) for number, hour in enumerate(result.hours, 1)}
    console.print(gauges_table(columns, *_times(result.hours[0])))
    show_checks(result.checks, console)


def _times(hour: Hour) -> dict[str, float]:
    return {"wall, ms": hour.wall_ms, "CPU, ms": hour.cpu_ms, "bench's CPU, ms": hour.bench_cpu_ms}


def _conditions(result: Result) -> Iterator[tuple[str, str]]:
    yield from server_conditions(result.server, result.launch)
    yield "Soak", f"{len(result.hours)} hours in {result.seconds:.0f} s"
    yield "An hour", ", ".join(f"{name} {stint.units}" for name, stint in result.hours[0].calls.items()) + " units"
    for warning, count in result.warnings.items():
        yield "Warning", f"{count} x {warning}"
