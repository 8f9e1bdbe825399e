"""The trials' figures and the targets that they are held to. The JSON is a `Result`, field for field."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from duplex_bench.client.address import ServerStatus
from duplex_bench.load.gauges import Check
from duplex_bench.results.report import Launch
from duplex_bench.suites.turns.kinds import Kind
from duplex_bench.suites.turns.trial import Trial

FORMAT_VERSION = 1
DUCKED_MS = 200
SILENT_MS = 600
PASS_PERCENT = 90


@dataclass(frozen=True)
class Tally:
    trials: int
    passed: int
    ducked: int
    stopped: int
    replied: int
    # Medians, in which a trial that never got there counts as endless. None: that was half of them or more.
    ducked_ms: float | None
    silent_ms: float | None

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> "Tally":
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
    kinds: dict[str, Tally]
    trials: list[Trial]


def tallies(trials: Sequence[Trial]) -> dict[str, Tally]:
    return {kind.value: Tally.of(held) for kind in Kind if (held := _of(trials, kind))}


def targets(trials: Sequence[Trial]) -> Iterator[Check]:
    """Those for which there are trials."""
    if stopping := _of(trials, Kind.INTERRUPTION, Kind.COMMAND):
        tally = Tally.of(stopping)
        for name, median_ms, limit_ms in (
            ("ducked", tally.ducked_ms, DUCKED_MS),
            ("silence", tally.silent_ms, SILENT_MS),
        ):
            measured = "never" if median_ms is None else f"{median_ms:.0f} ms"
            met = median_ms is not None and median_ms <= limit_ms
            yield Check(f"Median onset to {name} ≤ {limit_ms} ms", measured, met)
    echoes = _of(trials, Kind.ECHO)
    shares = (
        ("Interruptions and commands stop it, and the former are answered", stopping, PASS_PERCENT),
        ("Backchannels, coughs and noises do not", _of(trials, Kind.BACKCHANNEL, Kind.COUGH, Kind.NOISE), PASS_PERCENT),
        ("Its echo causes no stop and no reply, with acks", [trial for trial in echoes if trial.acks], 100),
        ("Its echo causes no stop and no reply, without acks", [trial for trial in echoes if not trial.acks], 100),
        ("Interruptions over its echo stop it and are answered", _of(trials, Kind.OVER_ECHO), PASS_PERCENT),
    )
    for name, held, percent in shares:
        if held:
            passed = Tally.of(held).passed
            bar = f"≥ {percent}%" if percent < 100 else "all"
            yield Check(f"{name}: {bar}", f"{passed} of {len(held)}", 100 * passed >= percent * len(held))


def _of(trials: Sequence[Trial], *kinds: Kind) -> list[Trial]:
    return [trial for trial in trials if trial.kind in kinds]


def _median(values_ms: Iterable[float | None]) -> float | None:
    median_ms = statistics.median(math.inf if value is None else value for value in values_ms)
    return round(median_ms, 1) if median_ms < math.inf else None
