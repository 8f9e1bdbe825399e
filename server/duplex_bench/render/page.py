"""A report as one HTML page that needs no other file and runs no script."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape
from statistics import median

from duplex_bench.errors import BenchError
from duplex_bench.render import charts
from duplex_bench.render.summary import conditions, finding, outcome
from duplex_bench.results.report import Report, Run
from duplex_bench.results.spread import Spread

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 760px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; line-height: 1.25 }
h2 { font-size: 1.1rem; margin: 2.2rem 0 .2rem }
p { margin: .3rem 0 .8rem }
.note { border-left: 3px solid #e07b28; padding-left: .8rem }
.wide { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .5rem; border-bottom: 1px solid #7b849440; text-align: right }
th:first-child { text-align: left; white-space: nowrap }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1rem }
dt { font-weight: 600 }
dd { margin: 0; overflow-wrap: anywhere }
"""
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
    return charts.lines("Lag against calls", series, "calls at once", "lag, ms", report.sweep.limit_ms)


def render_page(report: Report) -> str:
    title = finding(report.sweep) if report.sweep else "A run of duplex-bench"
    most = report.sweep.most_calls if report.sweep else 0
    shown = next((run for run in report.runs if run.plan.calls == most), report.runs[0])
    notes = [*report.notes, *(f"{run.label}: {note}" for run in report.runs for note in run.notes)]
    body = [
        f"<h1>{escape(title)}</h1>",
        *(f'<p class="note">{escape(note)}</p>' for note in notes),
        _section(
            "Lag",
            "From when a unit's last sample was due until its last event came, in ms. Onset is until a turn's first "
            "audio is heard, through the player's buffer and the silence that pads that turn's first piece.",
            *([render_curve(report)] if report.sweep else []),
            _lags(report.runs),
        ),
        _section("Stages", "Medians of the SPEAK units, each with the wait for its batch.", _stages(report.runs)),
        _section("Memory", "The most that was in use. Pools are taken whole at the start.", _memory(report.runs)),
        _section(f"Timeline: {shown.label}", "Second by second, after the warm-up.", _timeline(shown)),
        _facts(outcome(shown)),
        "<h2>Conditions</h2>",
        _facts(conditions(report)),
    ]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><connection rel="icon" href="data:,">'
    )
    return "\n".join(
        ['<!doctype html><html lang="en">', head, f"<title>{escape(title)}</title><style>{_STYLE}</style>", *body]
    )


def _lags(runs: Sequence[Run]) -> str:
    def cell(spread: Spread | None, rank: str) -> str:
        return f"{getattr(spread, rank):.0f}" if spread else "-"

    headings = "Run", "SPEAK p50", "SPEAK p99", "All p99", "Onset p50", "Misses", "Calls lost", "Speaking"
    rows = [
        (
            run.label,
            cell(run.speak.lag_ms, "p50"),
            cell(run.speak.lag_ms, "p99"),
            cell(run.all.lag_ms, "p99"),
            cell(run.playback.onset_ms, "p50"),
            f"{run.misses.share:.1%}",
            str(run.lost_calls),
            f"{run.speaking_share or 0:.0%}",
        )
        for run in runs
    ]
    return _table(headings, rows)


def _stages(runs: Sequence[Run]) -> str:
    bars = {}
    for run in runs:
        spreads = run.speak.stages_ms | {"total": None, "outside": run.speak.outside_engine_ms}
        bars[run.label] = {name: max(0.0, spread.p50) for name, spread in spreads.items() if spread}
    return charts.stacked_bars("Time by stage", bars, "ms")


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
    return _table(("Run", "GPU, GiB", *(f"{name} pool" for name in _POOLS.values()), "Pages moved"), rows)


def _timeline(run: Run) -> str:
    seconds: dict[int, list[tuple[float, bool]]] = defaultdict(list)
    for unit in (unit for call in run.calls for unit in call.units):
        if unit.lag_ms is not None:
            seconds[unit.index - run.plan.warmup_s + 1].append((unit.lag_ms, unit.speaks))
    ordered = sorted(seconds.items())
    spoken = [(second, [lag_ms for lag_ms, speaks in units if speaks]) for second, units in ordered]
    series: dict[str, charts.Points] = {
        "SPEAK median": [(second, median(lags)) for second, lags in spoken if lags],
        "slowest unit": [(second, max(units)[0]) for second, units in ordered],
    }
    for process in ("engine", "server"):
        name = f"{process}_loop_lag_ms"
        moments = [(each.at_s - run.plan.warmup_s, each.vitals[name]) for each in run.readings if name in each.vitals]
        series[f"{process}'s event loop"] = [(round(at_s), lag_ms) for at_s, lag_ms in moments if at_s > 0.5]
    return charts.lines("Lag over time", series, "seconds", "lag, ms")


def _section(heading: str, explanation: str, *figures: str) -> str:
    wrapped = "".join(f'<div class="wide">{figure}</div>' for figure in figures)
    return f"<h2>{escape(heading)}</h2><p>{escape(explanation)}</p>{wrapped}"


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f"<th>{escape(heading)}</th>" for heading in headings)
    body = "".join(
        f"<tr><th>{escape(label)}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>"
        for label, *cells in rows
    )
    return f"<table><tr>{head}</tr>{body}</table>"


def _facts(rows: Iterable[tuple[str, str]]) -> str:
    return f"<dl>{''.join(f'<dt>{escape(name)}</dt><dd>{escape(value)}</dd>' for name, value in rows)}</dl>"
