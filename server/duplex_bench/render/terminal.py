"""Shows a report in a terminal."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from duplex_bench.load.gauges import BLOCKS, MEMORY, MIB, POOL, TASKS, Check
from duplex_bench.render.summary import RUN_HEADINGS, Facts, conditions, finding, outcome, run_row
from duplex_bench.results.report import MISS_MS, Answers, Report, Run
from duplex_bench.results.spread import Spread
from duplex_bench.results.storage import Change, figures

_PERCENTILES = ("p50", "p95", "p99", "max")


def show(report: Report, console: Console) -> None:
    """Words from the server go through `Text`, so that their brackets are not read as markup."""
    console.line()
    console.print(facts(conditions(report)))
    if report.sweep:
        console.print(_curve(report.runs))
        console.print(Text(finding(report.sweep), style="bold"))
        show_notes([f"{run.label}: {note}" for run in report.runs for note in run.notes], console)
    elif len(report.runs) == 1:
        _show_run(report.runs[0], console)
    else:
        for run in report.runs:
            console.line()
            console.rule(Text(run.label), align="left", style="dim")
            _show_run(run, console)
        console.print(_comparison(report.runs))
    show_notes(report.notes, console)


def show_changes(changes: Sequence[Change], differences: Sequence[str], console: Console) -> None:
    table = numbers_table("Run", "Figure", "before", "after", "")
    table.columns[1].justify = "left"
    for change in changes:
        values = ("-" if value is None else f"{value:.4g}" for value in (change.before, change.after))
        style = {"worse": "bold red", "better": "green"}.get(change.verdict)
        table.add_row(Text(change.run), change.name, *values, change.verdict, style=style)
    console.print(table)
    console.print(f"Regressions: {sum(change.verdict == 'worse' for change in changes)}.")
    if differences:
        show_notes(["\n  ".join(["The conditions differ:", *differences])], console)


def _curve(runs: Sequence[Run]) -> Table:
    table = numbers_table(*(heading.replace(" ", "\n") for heading in RUN_HEADINGS))
    for run in runs:
        table.add_row(*run_row(run))
    return table


def _show_run(run: Run, console: Console) -> None:
    if run.all.units:
        console.print(_lags(run))
    if run.all.stages_ms:
        console.print(_stages(run))
    if (latencies := _latencies(run)).row_count:
        console.print(latencies)
    console.print(facts(outcome(run)))
    show_notes(run.notes, console)


def show_notes(notes: Sequence[str], console: Console) -> None:
    for note in notes:
        console.print(Text(f"\n{note}", style="yellow"))


def show_suite(conditions: Facts, table: RenderableType, checks: Sequence[Check], console: Console) -> None:
    console.print("", facts(conditions), table)
    for check in checks:
        verdict = ("met    ", "green") if check.met else ("NOT MET", "bold red")
        console.print(Text.assemble(verdict, f"  {check.name}; measured {check.measured}"))


def gauges_table(columns: Mapping[str, Mapping[str, float]], *plain: str) -> Table:
    """One row for each of `plain`, and then for each memory, pool, and count of tasks or blocks."""
    table, names = numbers_table("", *columns), dict.fromkeys(name for each in columns.values() for name in each)
    rows = [(name, name, 1.0, ".4g") for name in plain if name in names]
    for suffix, unit, scale, form in (
        (MEMORY, ", MiB", 1 / MIB, ".0f"),
        (POOL, ", %", 100, ".1f"),
        (TASKS, " tasks", 1, "g"),
        (BLOCKS, " blocks, k", 1e-3, ".1f"),
    ):
        rows += [(name, name.removesuffix(suffix) + unit, scale, form) for name in names if name.endswith(suffix)]
    for name, label, scale, form in rows:
        cells = (format(each[name] * scale, form) if name in each else "-" for each in columns.values())
        table.add_row(Text(label), *cells)
    for column in table.columns:
        column.min_width = 0
    return table


def facts(rows: Facts) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True, min_width=9)
    grid.add_column(overflow="fold")
    for name, value in rows:
        grid.add_row(name, Text(value))
    return grid


def _lags(run: Run) -> Table:
    table = numbers_table("Lag, ms", "units", *_PERCENTILES, f"over {MISS_MS / 1000:g} s")
    for name, answers in (("LISTEN", run.listen), ("SPEAK", run.speak), ("all", run.all)):
        table.add_row(name, str(answers.units), *_cells(answers.lag_ms), str(answers.late))
    return table


def _stages(run: Run) -> Table:
    table = numbers_table("Stage, ms", "LISTEN\np50", *_PERCENTILES[1:], "SPEAK\np50", *_PERCENTILES[1:])
    listen, speak = _stage_rows(run.listen), _stage_rows(run.speak)
    for name in _stage_rows(run.all):
        table.add_row(Text(name), *_cells(listen.get(name)), *_cells(speak.get(name)))
    return table


def _stage_rows(answers: Answers) -> dict[str, Spread | None]:
    return answers.stages_ms | {"outside": answers.outside_engine_ms}


def _latencies(run: Run) -> Table:
    table, timed = numbers_table("Heard, ms", "replies", *_PERCENTILES), run.first_audio
    waits = {"response": run.response.time_ms if run.response else None, "onset": run.playback.onset_ms}
    waits |= {"first audio": timed.client_ms, "after_turn": timed.engine_ms} if timed else {}
    for name, spread in waits.items():
        if spread:
            table.add_row(name, str(spread.count), *_cells(spread))
    return table


def _comparison(runs: Sequence[Run]) -> Table:
    table = numbers_table("Side by side")
    for run in runs:
        table.add_column(Text(run.label), justify="right", overflow="fold")
    for row in zip(*map(figures, runs), strict=True):
        if any(value is not None for _, value, _ in row):
            table.add_row(row[0][0], *(_number(value) for _, value, _ in row))
    return table


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1f}" if isinstance(value, float) and value < 1000 else f"{value:.0f}"


def numbers_table(first: str, *numeric: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    table.add_column(first, no_wrap=True, min_width=9)
    for heading in numeric:
        table.add_column(heading, justify="right", no_wrap=True, min_width=6)
    return table


def _cells(spread: Spread | None) -> list[str]:
    return [_number(float(getattr(spread, rank)) if spread else None) for rank in _PERCENTILES]
