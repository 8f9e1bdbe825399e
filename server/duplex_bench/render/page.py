"""A load report as one HTML page."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from duplex_bench.errors import BenchError
from duplex_bench.render.charts import Points, curves, document, facts, note, section, stacked_bars, table
from duplex_bench.render.summary import RUN_HEADINGS, conditions, finding, outcome, run_row
from duplex_bench.results.report import Report, Run

_POOLS = {"llm": "LLM", "audio": "Audio", "tts": "TTS", "estimator": "Token2Wav"}


def render_curve(report: Report) -> str:
    if not report.sweep:
        raise BenchError("Only a sweep has a curve. Measure one with --sweep, or draw this result as .html.")
    series: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for run in report.runs:
        if speak := run.speak.lag_ms:
            series["SPEAK p50"].append((run.plan.calls, speak.p50))
        if every := run.all.lag_ms:
            series["all units p99"].append((run.plan.calls, every.p99))
        if listen := run.listen.lag_ms:
            series["LISTEN p50"].append((run.plan.calls, listen.p50))
    return curves("Lag against calls", series, "calls at once", "lag, ms", report.sweep.limit_ms)


def render_page(report: Report) -> str:
    title = finding(report.sweep) if report.sweep else "A run of duplex-bench"
    most = report.sweep.most_calls if report.sweep else 0
    shown = next((run for run in report.runs if run.plan.calls == most), report.runs[0])
    notes = [*report.notes, *(f"{run.label}: {text}" for run in report.runs for text in run.notes)]
    body = [
        *map(note, notes),
        section(
            "Lag",
            "From when a unit's last sample was due until its last event came, in ms. Onset is until a turn's first "
            "audio is heard, through the player's buffer and the silence that pads that turn's first piece.",
            *([render_curve(report)] if report.sweep else []),
            table(RUN_HEADINGS, map(run_row, report.runs)),
        ),
        section("Stages", "Medians of the SPEAK units, each with the wait for its batch.", _stages(report.runs)),
        section("Memory", "The most that was in use. Pools are taken whole at the start.", _memory(report.runs)),
        section(f"Timeline: {shown.label}", "Second by second, after the warm-up.", _timeline(shown)),
        facts(outcome(shown)),
        "<h2>Conditions</h2>",
        facts(conditions(report)),
    ]
    return document(title, body)


def _stages(runs: Sequence[Run]) -> str:
    bars = {}
    for run in runs:
        spreads = run.speak.stages_ms | {"total": None, "outside": run.speak.outside_engine_ms}
        bars[run.label] = {name: max(0.0, spread.p50) for name, spread in spreads.items() if spread}
    return stacked_bars("Time by stage", bars, "ms")


def _memory(runs: Sequence[Run]) -> str:
    def peak(run: Run, name: str, form: str, unit: float = 1) -> str:
        values = [reading.vitals[name] for reading in run.readings if name in reading.vitals]
        return format(max(values) / unit, form) if values else "-"

    rows = [
        (
            run.label,
            peak(run, "gpu_used_bytes", ".1f", 2**30),
            *(peak(run, f"{pool}_pool_share", ".0%") for pool in _POOLS),
            peak(run, "pages_moved", ".0f"),
        )
        for run in runs
    ]
    return table(("Run", "GPU, GiB", *(f"{name} pool" for name in _POOLS.values()), "Pages moved"), rows)


def _timeline(run: Run) -> str:
    seconds: dict[int, list[tuple[float, bool]]] = defaultdict(list)
    for unit in (unit for call in run.calls for unit in call.units):
        if unit.lag_ms is not None:
            seconds[unit.index - run.plan.warmup_s + 1].append((unit.lag_ms, unit.speaks))
    ordered = sorted(seconds.items())
    spoken = [(second, [lag_ms for lag_ms, speaks in units if speaks]) for second, units in ordered]
    series: dict[str, Points] = {
        "SPEAK median": [(second, median(lags)) for second, lags in spoken if lags],
        "slowest unit": [(second, max(units)[0]) for second, units in ordered],
    }
    for process in ("engine", "server"):
        name = f"{process}_loop_lag_ms"
        moments = [(each.at_s - run.plan.warmup_s, each.vitals[name]) for each in run.readings if name in each.vitals]
        series[f"{process}'s event loop"] = [(round(at_s), lag_ms) for at_s, lag_ms in moments if at_s > 0.5]
    return curves("Lag over time", series, "seconds", "lag, ms")
