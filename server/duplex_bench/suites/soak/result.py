"""A soak's figures, and their checks. The JSON result is a `Result`, field for field."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from duplex_bench.client.address import ServerStatus
from duplex_bench.load.gauges import BLOCKS, MIB, TASKS, Check, back_to_idle, flat_memory
from duplex_bench.results.report import Launch
from duplex_bench.suites.soak.callers import Stint
from duplex_bench.suites.soak.mix import Mix

FORMAT_VERSION = 1
TRIMS = (
    "basic_window",
    "context_window",
    "off_window",
    "half_duplex_window",
    "audio_encoder",
    "speech_decoder",
    "token2wav",
    "voices",
)
_ALLOWED_BLOCKS = 10_000
_UNIT_TOKENS = 100  # a unit with a frame is added before the window is applied
_SLOWER = 1.15


@dataclass(frozen=True)
class Hour:
    calls: dict[str, Stint]
    trims: dict[str, int]
    wall_ms: float  # these three are for each unit, over all calls
    cpu_ms: float  # of the server's processes
    bench_cpu_ms: float
    vitals: dict[str, float]  # at its end


@dataclass(frozen=True)
class Result:
    soak_format_version: int
    server: ServerStatus
    launch: Launch
    mix: Mix
    seconds: float
    checks: list[Check]
    warnings: dict[str, int]
    hours: list[Hour]
    idle_before: dict[str, float]
    idle_after: dict[str, float]


def trims_between(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, int]:
    return {name: int(after.get(f"{name}_trims", 0) - before.get(f"{name}_trims", 0)) for name in TRIMS}


def checks(mix: Mix, hours: Sequence[Hour], before: Mapping[str, float], after: Mapping[str, float]) -> Iterator[Check]:
    first, last = hours[0], hours[-1]
    totals = ", ".join(f"{name} {sum(hour.trims[name] for hour in hours)}" for name in TRIMS)
    yield Check("Every window and cache is cut in every hour", totals, all(all(hour.trims.values()) for hour in hours))

    endless = [hour.calls["endless"] for hour in hours]
    spoken, ends = sum(each.spoken_units for each in endless), sum(each.turns_ended for each in endless)
    whole = not ends and all(each.spoken_units == each.units and each.speech_samples for each in endless)
    yield Check("The endless turn goes on", f"{spoken} units spoken, {ends} ends", whole)

    most = max(stint.most_tokens for hour in hours for stint in hour.calls.values())
    moved = last.vitals["pages_moved"]
    met = most <= mix.window_tokens + _UNIT_TOKENS and not moved
    yield Check("No context outgrows its window, and no pool overflows", f"{most} tokens, {moved:g} pages moved", met)

    yield flat_memory(first.vitals, last.vitals, mix.allowed_mib * MIB, "after the first hour")
    yield _growth("Python's blocks", BLOCKS, _ALLOWED_BLOCKS, first, last)
    yield _growth("tasks", TASKS, 2, first, last)  # a half-duplex reply may be under way
    yield back_to_idle(before, after)
    if mix.timed:
        name = f"A unit's CPU time in the last hour is within {_SLOWER - 1:.0%} of the first's"
        yield Check(name, f"{first.cpu_ms:.1f} ms, then {last.cpu_ms:.1f}", last.cpu_ms <= _SLOWER * first.cpu_ms)


def _growth(what: str, suffix: str, allowed: int, first: Hour, last: Hour) -> Check:
    grown = {name: last.vitals[name] - count for name, count in first.vitals.items() if name.endswith(suffix)}
    figures = ", ".join(f"{name.removesuffix(suffix)} {more:+,.0f}" for name, more in grown.items())
    return Check(f"No process gains over {allowed:,} {what}", figures, max(grown.values()) <= allowed)
