"""Results on disk: writing them, reading them back, and comparing two."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import orjson

from duplex_bench.errors import BenchError
from duplex_bench.results.report import FORMAT_VERSION, Report, Run

_SHARE = 0.1  # a change smaller than this is within the noise of two runs


def check_writable(path: Path | None) -> Path | None:
    """Returns the path. Call it before the run, which would otherwise be wasted."""
    if path and path.is_dir():
        raise BenchError(f"Cannot write '{path}': it is a folder.")
    if path and not path.parent.is_dir():
        raise BenchError(f"Cannot write '{path}': there is no folder '{path.parent}'.")
    if path and not os.access(path if path.exists() else path.parent, os.W_OK):
        raise BenchError(f"Cannot write '{path}': permission denied.")
    return path


def write(path: Path, content: bytes) -> None:
    try:
        path.write_bytes(content)
    except OSError as error:
        raise BenchError(f"Cannot write '{path}': {error.strerror}.") from error


def write_result(path: Path, report: object) -> None:
    """Takes a load's `Report`, or another command's `Result`."""
    write(path, orjson.dumps(report, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


def read_result(path: Path) -> Report:
    from pydantic import TypeAdapter, ValidationError

    try:
        content = orjson.loads(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    except OSError as error:
        raise BenchError(f"Cannot read '{path}': {error.strerror}.") from error
    except orjson.JSONDecodeError as error:
        raise BenchError(f"'{path}' is not JSON: {error}.") from error
    for command in ("turns", "churn", "soak", "isolation", "agent"):
        if isinstance(content, dict) and f"{command}_format_version" in content:
            raise BenchError(f"'{path}' is a result of `{command}`, and only a load's can be compared or drawn.")
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise BenchError(f"'{path}' is not a result of duplex-bench.")
    if version > FORMAT_VERSION:
        raise BenchError(f"'{path}' has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade it.")
    try:
        report = TypeAdapter(Report).validate_python(content)
    except ValidationError as error:
        problem = error.errors()[0]
        raise BenchError(f"'{path}' is damaged at {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from error
    if not report.runs:
        raise BenchError(f"'{path}' has no runs.")
    return report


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
        for (name, old_value, noise), (_, new_value, _) in zip(figures(old), figures(new), strict=True)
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


def figures(run: Run) -> Iterator[tuple[str, float | None, float]]:
    """Each one's name, value and noise."""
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
