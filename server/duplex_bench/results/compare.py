"""Sets two results side by side and finds what got worse."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

from duplex_bench.errors import BenchError
from duplex_bench.results.report import Report, Run

_SHARE = 0.1  # a change smaller than this is within the noise of two runs


@dataclass(frozen=True)
class Change:
    run: str
    name: str
    before: float | None
    after: float | None
    noise: float  # in the figure's own unit
    more_is_better: bool = False

    @property
    def verdict(self) -> str:
        if self.before is None or self.after is None:
            return "worse" if self.after is None and self.name.startswith(("SPEAK", "LISTEN", "response")) else ""
        if abs(self.after - self.before) <= max(self.noise, _SHARE * self.before):
            return ""
        return "better" if (self.after > self.before) == self.more_is_better else "worse"


def changes(before: Report, after: Report) -> list[Change]:
    """Runs are paired by their labels."""
    earlier = {run.label: run for run in before.runs}
    pairs = [(earlier[run.label], run) for run in after.runs if run.label in earlier]
    if not pairs:
        raise BenchError("The two results have no run in common. Compare a run with a run, or a sweep with a sweep.")
    found = [
        Change(new.label, name, old_value, new_value, noise)
        for old, new in pairs
        for (name, old_value, noise), (_, new_value, _) in zip(_figures(old), _figures(new), strict=True)
        if old_value is not None or new_value is not None
    ]
    if before.sweep and after.sweep:
        found.append(Change("sweep", "most calls", before.sweep.most_calls, after.sweep.most_calls, 0, True))
    if before.launch and after.launch:
        old, new = before.launch, after.launch
        found.append(Change("server", "ready, s", old.ready_s, new.ready_s, 2))
        found.append(Change("server", "peak RSS, GB", old.peak_rss_bytes / 1e9, new.peak_rss_bytes / 1e9, 0.05))
        if old.peak_gpu_bytes and new.peak_gpu_bytes:
            found.append(Change("server", "peak GPU, GiB", old.peak_gpu_bytes / 2**30, new.peak_gpu_bytes / 2**30, 0))
    return found


def differences(before: Report, after: Report) -> list[str]:
    """The conditions that are not the same, and may explain a change."""
    old, new = _conditions(before), _conditions(after)
    return [f"{name}: {old.get(name)} -> {new.get(name)}" for name in old | new if old.get(name) != new.get(name)]


def _conditions(report: Report) -> dict[str, object]:
    engine, plan = dict(report.server.engine), asdict(report.runs[0].plan)
    details: dict[str, object] = engine.pop("details", {})
    plan["files"] = [file.replace("\\", "/").rpartition("/")[2] for file in plan["files"]]
    return engine | plan | details | {"lag limit": report.sweep and report.sweep.limit_ms}


def _figures(run: Run) -> Iterator[tuple[str, float | None, float]]:
    spreads = {"SPEAK lag": run.speak.lag_ms, "LISTEN lag": run.listen.lag_ms, "onset": run.playback.onset_ms}
    spreads["first audio"] = run.first_audio.client_ms if run.first_audio else None
    spreads["chat's first token"] = run.chats.first_token_ms if run.chats else None
    for name, spread in (spreads | {"response": run.response.time_ms if run.response else None}).items():
        yield f"{name} p50, ms", spread.p50 if spread else None, 2
        yield f"{name} p99, ms", spread.p99 if spread else None, 10
    yield "not answered", run.response.unanswered if run.response else None, 0
    yield "turns not answered", run.first_audio.unanswered if run.first_audio else None, 0
    yield "chats failed", run.chats.failed if run.chats else None, 0
    yield "misses, %", 100 * run.misses.share, 0
    yield "calls refused or failed", run.lost_calls, 0
    yield "underruns", run.playback.underruns, 0
