"""The trials' figures, their targets, and their display. The JSON is a `Result`, field for field."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from rich.console import Console, Group, RenderableType

from duplex_bench.client.address import ServerStatus
from duplex_bench.load.gauges import Check
from duplex_bench.render import charts
from duplex_bench.render.summary import Facts, listed, pairs, server_conditions
from duplex_bench.render.terminal import facts, numbers_table, show_notes, show_suite
from duplex_bench.results.report import Launch
from duplex_bench.suites.turns import ends, real_barge_in
from duplex_bench.suites.turns.clips import RECORDED
from duplex_bench.suites.turns.phrases import Kind
from duplex_bench.suites.turns.trial import Trial

FORMAT_VERSION = 1
DUCKED_MS = 200
SILENT_MS = 600
PASS_PERCENT = 90
SYNTHETIC_NOTE = "The speech is Piper's. Hums, coughs and noises are made by formula. None is a recording of a person."
_LATE_SEND_MS = 100
_HEADINGS = "Kind", "trials", "passed", "ducked", "stopped", "replied", "ducked,\nms", "silent,\nms"
_CURVES = (
    "Lower and further left is better. A model's curve is the best of many thresholds and waits on these same "
    "recordings, and the table has the defaults. The waits leave out the models' own time."
)


class Measure(StrEnum):
    """On recordings."""

    ENDS = "ends"
    BARGE_IN = "barge-in"


@dataclass(frozen=True)
class Summary:
    trials: int
    passed: int
    ducked: int
    stopped: int
    replied: int
    # Medians, in which a trial that never got there counts as endless. None: that was half of them or more.
    ducked_ms: float | None
    silent_ms: float | None

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> "Summary":
        return cls(
            trials=len(trials),
            passed=sum(not trial.fault for trial in trials),
            ducked=sum(trial.ducks > 0 for trial in trials),
            stopped=sum(trial.stopped for trial in trials),
            replied=sum(trial.replied for trial in trials),
            ducked_ms=_median(trial.ducked_ms for trial in trials),
            silent_ms=_median(trial.silent_ms for trial in trials),
        )


@dataclass(frozen=True)
class Result:
    turns_format_version: int  # named apart, so that no reader takes this for a load's result
    server: ServerStatus
    launch: Launch | None
    config: dict[str, object]
    seed: int
    seconds: float
    longest_send_delay_ms: float
    warnings: dict[str, int]
    targets: list[Check]
    kinds: dict[str, Summary]
    trials: list[Trial]
    turn_ends: ends.Ends | None = None
    barge_in: real_barge_in.BargeIn | None = None


def with_recorded(result: Result, turn_ends: ends.Ends | None, barge_in: real_barge_in.BargeIn | None) -> Result:
    checks = [*(ends.checks(turn_ends) if turn_ends else ()), *(real_barge_in.checks(barge_in) if barge_in else ())]
    return replace(result, turn_ends=turn_ends, barge_in=barge_in, targets=result.targets + checks)


def summaries(trials: Sequence[Trial]) -> dict[str, Summary]:
    return {kind.value: Summary.of(held) for kind in Kind if (held := _of(trials, kind))}


def targets(trials: Sequence[Trial]) -> Iterator[Check]:
    """Those for which there are trials."""
    if stopping := _of(trials, Kind.INTERRUPTION, Kind.COMMAND):
        summary = Summary.of(stopping)
        medians = ("ducked", summary.ducked_ms, DUCKED_MS), ("silence", summary.silent_ms, SILENT_MS)
        for name, median_ms, limit_ms in medians:
            measured = "never" if median_ms is None else f"{median_ms:.0f} ms"
            met = median_ms is not None and median_ms <= limit_ms
            yield Check(f"Median onset to {name} ≤ {limit_ms} ms", measured, met)
    echoes = _of(trials, Kind.ECHO)
    shares = (
        ("Interruptions and commands stop it, and the former are answered", stopping, PASS_PERCENT),
        ("Backchannels, coughs and noises do not", _of(trials, Kind.BACKCHANNEL, Kind.COUGH, Kind.NOISE), PASS_PERCENT),
        ("Short answers let the question finish, and get a reply", _of(trials, Kind.ANSWER), PASS_PERCENT),
        ("Its echo causes no stop and no reply, with acks", [trial for trial in echoes if trial.acks], 100),
        ("Its echo causes no stop and no reply, without acks", [trial for trial in echoes if not trial.acks], 100),
        ("Interruptions over its echo stop it and are answered", _of(trials, Kind.OVER_ECHO), PASS_PERCENT),
    )
    for name, held, percent in shares:
        if held:
            passed = Summary.of(held).passed
            bar = f"≥ {percent}%" if percent < 100 else "all"
            yield Check(f"{name}: {bar}", f"{passed} of {len(held)}", 100 * passed >= percent * len(held))


def _of(trials: Sequence[Trial], *kinds: Kind) -> list[Trial]:
    return [trial for trial in trials if trial.kind in kinds]


def _median(values_ms: Iterable[float | None]) -> float | None:
    median_ms = statistics.median(math.inf if value is None else value for value in values_ms)
    return round(median_ms, 1) if median_ms < math.inf else None


def show(result: Result, console: Console) -> None:
    parts: list[RenderableType] = []
    for _, _, headings, rows in _tables(result):
        parts.append(table := numbers_table(*headings))
        for row in rows:
            table.add_row(*row)
    show_suite(_conditions(result), Group(*parts, facts(_faults(result))), result.targets, console)
    notes = [note for _, note, _, _ in _tables(result) if note]
    if result.longest_send_delay_ms > _LATE_SEND_MS:
        notes.append(f"Sound was sent up to {result.longest_send_delay_ms:.0f} ms late: this machine was too busy.")
    show_notes(notes, console)


def render(result: Result) -> str:
    """As an HTML page."""
    checks = [(each.name, each.measured, "met" if each.met else "NOT MET") for each in result.targets]
    body = [charts.section("Targets", "", charts.table(("Target", "Measured", ""), checks))] if checks else []
    if result.turn_ends:
        body.append(charts.section("Cut-offs against wait", _CURVES, charts.cut_off_curves(result.turn_ends.curves)))
    body += [charts.section(title, note, charts.table(head, rows)) for title, note, head, rows in _tables(result)]
    body += [charts.facts(_faults(result)), "<h2>Conditions</h2>", charts.facts(_conditions(result))]
    return charts.document("Turn-taking", body)


def _tables(result: Result) -> Iterator[tuple[str, str, Sequence[str], Iterable[Sequence[str]]]]:
    """Each with its title and a note."""
    if result.turn_ends:
        yield "The end of a turn", ends.describe(result.turn_ends), ends.HEADINGS, ends.rows(result.turn_ends)
    if result.barge_in:
        yield "Recordings over a reply", real_barge_in.NOTE, real_barge_in.HEADINGS, real_barge_in.rows(result.barge_in)
    if result.trials:
        is_synthetic = all(trial.voice != RECORDED for trial in result.trials)
        yield "Live trials", SYNTHETIC_NOTE * is_synthetic, _HEADINGS, _rows(result)


def _rows(result: Result) -> Iterator[Sequence[str]]:
    for kind, summary in result.kinds.items():
        counts = summary.trials, summary.passed, summary.ducked, summary.stopped, summary.replied
        medians = ("-" if median is None else f"{median:.0f}" for median in (summary.ducked_ms, summary.silent_ms))
        yield kind, *map(str, counts), *medians


def _faults(result: Result) -> Facts:
    failed = sorted((trial for trial in result.trials if trial.fault), key=lambda trial: trial.kind)
    return ((trial.kind, _describe(trial)) for trial in failed)


def _conditions(result: Result) -> Facts:
    yield from server_conditions(result.server, result.launch)
    if result.trials:
        yield "Suite", f"{len(result.trials)} trials in {result.seconds:.0f} s, seed {result.seed}"
    yield from pairs("Config", result.config)
    yield from listed("Warning", result.warnings)


def _describe(trial: Trial) -> str:
    parts = [f"{trial.words} ({trial.voice}, {trial.clip_ms:.0f} ms)"] if trial.words else []
    if trial.echo_delay_ms is not None:
        parts.append(f"echo after {trial.echo_delay_ms} ms, with{'' if trial.acks else 'out'} acks")
    heard = f'; it heard "{trial.transcript}"' if trial.transcript else ""
    return f"{', '.join(parts)}: {trial.fault}{heard}"
