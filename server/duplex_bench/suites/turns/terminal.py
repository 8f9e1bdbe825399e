"""Shows the suite's result in a terminal."""

from collections.abc import Iterator

from rich.console import Console

from duplex_bench.render.summary import server_conditions
from duplex_bench.render.terminal import facts, numbers_table, show_checks, show_notes
from duplex_bench.suites.turns.result import Result
from duplex_bench.suites.turns.trial import Trial

SYNTHETIC_NOTE = "The speech is Piper's. Hums, coughs and noises are made by formula. None is a recording of a person."
_LATE_SEND_MS = 100


def show(result: Result, console: Console) -> None:
    console.line()
    console.print(facts(_conditions(result)))
    table = numbers_table(
        "Kind", "trials", "passed", "ducked", "stopped", "replied", "to ducked,\nms", "to silence,\nms"
    )
    for kind, tally in result.kinds.items():
        counts = tally.trials, tally.passed, tally.ducked, tally.stopped, tally.replied
        medians = ("-" if median is None else f"{median:.0f}" for median in (tally.ducked_ms, tally.silent_ms))
        table.add_row(kind, *map(str, counts), *medians)
    console.print(table)
    if failed := [trial for trial in result.trials if trial.fault]:
        console.print(facts((trial.kind, _describe(trial)) for trial in sorted(failed, key=lambda trial: trial.kind)))
        console.line()
    show_checks(result.targets, console)
    notes = [SYNTHETIC_NOTE]
    if result.longest_send_delay_ms > _LATE_SEND_MS:
        notes.append(f"Sound was sent up to {result.longest_send_delay_ms:.0f} ms late: this machine was too busy.")
    show_notes(notes, console)


def _conditions(result: Result) -> Iterator[tuple[str, str]]:
    yield from server_conditions(result.server, result.launch)
    yield "Suite", f"{len(result.trials)} trials in {result.seconds:.0f} s, seed {result.seed}"
    if result.config:
        yield "Config", ", ".join(f"{name}={value}" for name, value in result.config.items())
    for warning, count in result.warnings.items():
        yield "Warning", f"{count} x {warning}"


def _describe(trial: Trial) -> str:
    parts = [f"{trial.words} ({trial.voice}, {trial.clip_ms:.0f} ms)"] if trial.words else []
    if trial.echo_delay_ms is not None:
        parts.append(f"echo after {trial.echo_delay_ms} ms, with{'' if trial.acks else 'out'} acks")
    heard = f'; it heard "{trial.transcript}"' if trial.transcript else ""
    return f"{', '.join(parts)}: {trial.fault}{heard}"
