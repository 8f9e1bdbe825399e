"""The performance table: each row's server, load and target, and the runs that measure them."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from duplex_bench.client.address import ask_status
from duplex_bench.errors import BenchError
from duplex_bench.load.call_setup import NOT_GRANTED
from duplex_bench.load.launch import launched_server
from duplex_bench.load.runner import Runner, holds, read_sources
from duplex_bench.render import summary
from duplex_bench.results.report import CpuUse, Report, Run, build_report
from duplex_bench.results.spread import Spread
from duplex_bench.results.storage import write, write_result
from duplex_bench.simulation.plan import SAMPLE_CALL, Plan
from duplex_bench.suites import churn
from duplex_model.synthetic.script import NONSTOP_PROMPT

_GIB = 2**30
_FIRST_CALL_SECONDS = 13  # the forced listening, and one whole cycle of the script
_FEWEST_TURNS = 12
_TURNS_SECONDS, _PAUSE_MS = 45, 1600  # in which the shipped clip has 13
_CHAT_TOKENS = 8000
_LONG = "--max-calls", "72"
_SHORT = "--max-calls", "96", "--window-tokens", "2000"
_MANY = "--max-calls", "256", "--window-tokens", "500", "--kv-cache", "fp8"
_EIGHT_BITS = "--quantize", "fp8", "--kv-cache", "fp8"
_FEW_MISSES, _FEW_GAPS = "misses ≤ 1%", "gaps in at most 1% of replies"
SHORT_NAMES = {"all": "64", "half": "half-plain-no-barge-in", "voices": "voices-plain-no-barge-in"}


_CLIP: dict[str, Any] = {"extensions": False, "conversation": False, "speech": None, "files": (str(SAMPLE_CALL),)}

Verdict = tuple[bool, str]
Flags = tuple[str, ...]  # rows with the same flags share a server


@dataclass(frozen=True)
class Row:
    case: str
    target: str
    server: Flags
    plans: Callable[[Plan], dict[str, Plan]]
    judge: Callable[[Any], Verdict]  # of a load's report, or of churn's result
    from_disk: bool = False  # it needs a written checkpoint, which also has voice models of the real ones' size


def _load(calls: int, **changes: Any) -> Callable[[Plan], dict[str, Plan]]:
    return lambda plan: {"main": replace(plan, calls=calls, **changes)}


def _first_and_later(plan: Plan) -> dict[str, Plan]:
    plan = replace(plan, calls=1, start="fresh", warmup_s=0, seconds=_FIRST_CALL_SECONDS)
    return {"first call": plan, "later call": plan}


def _speculating_and_not(plan: Plan) -> dict[str, Plan]:
    plan = replace(plan, calls=1, start="fresh", warmup_s=0, seconds=_TURNS_SECONDS)
    plan = replace(plan, half_duplex=True, longest_pause_ms=_PAUSE_MS, **_CLIP)
    return {f"speculate={str(on).lower()}": replace(plan, config={"speculate": on}) for on in (True, False)}


def _lags(spread: Spread | None) -> str:
    return f"p50 {spread.p50:.0f} ms, p99 {spread.p99:.0f} ms" if spread else "no answers"


def _figures(report: Report) -> str:
    run = report.runs[0]
    p99 = f"{run.all.lag_ms.p99:.0f} ms" if run.all.lag_ms else "unknown"
    figures = [f"p99 {p99}", f"{run.misses.total} of {run.misses.due} missed", f"SPEAK {_lags(run.speak.lag_ms)}"]
    figures += [f"{run.speaking_share or 0:.1%} speaking", summary.gap_figures(run.playback)]
    if onset := run.playback.onset_ms:
        figures.append(f"onset {_lags(onset)}")
    if turns := run.turn_taking:
        figures += [summary.cut_figures(turns), *[summary.transcript_figures(turns)] * run.plan.extensions]
    if busiest := _busiest_front_end(run):
        figures.append(f"busiest front end {busiest.mean:.2f} cores, {busiest.worst_second:.2f} in its worst second")
    if run.front_end_ms is not None:
        figures.append(summary.front_end_figures(run.front_end_ms))
    return "; ".join([*figures, *_shortfalls(run)])


def _busiest_front_end(run: Run) -> CpuUse | None:
    """A small server has no front-end processes, and carries its calls itself."""
    uses = [use for name, use in run.cpu_cores.items() if name.startswith("frontend")]
    return max(uses, key=lambda use: use.mean, default=run.cpu_cores.get("server"))


def _shortfalls(run: Run) -> list[str]:
    """The ways in which the server did less work than the row claims."""
    found = [warning for warning in run.warnings if warning.startswith(NOT_GRANTED)]
    if turns := run.turn_taking:
        if not 0.45 <= (run.speaking_share or 0) <= 0.55:
            found.append("not about half of the units spoke")
        if turns.cuts_achieved < 0.8 * turns.cuts_attempted:
            found.append("over a fifth of the interruptions cut nothing")
    return found


def _one_call(speak_ms: int, onset_ms: int | None = None) -> Callable[[Report], Verdict]:
    def judge(report: Report) -> Verdict:
        run = report.runs[0]
        lag, onset = run.speak.lag_ms, run.playback.onset_ms
        met = lag is not None and round(lag.p50) <= speak_ms and not (run.misses.total or run.playback.replies_with_gap)
        return met and (onset_ms is None or (onset is not None and round(onset.p50) <= onset_ms)), _figures(report)

    return judge


def _within(limit_ms: int) -> Callable[[Report], Verdict]:
    return lambda report: (holds(report.runs[0], limit_ms) and not _shortfalls(report.runs[0]), _figures(report))


def _has_few_gaps(run: Run) -> bool:
    return 100 * (run.playback.replies_with_gap or 0) <= run.playback.replies


def _full_gpu(report: Report) -> Verdict:
    (met, figures), run = _within(600)(report), report.runs[0]
    return met and not run.misses.total and _has_few_gaps(run), figures


def _smooth(report: Report) -> Verdict:
    met, figures = _few_misses(report)
    return met and _has_few_gaps(report.runs[0]), figures


def _spare_front_ends(report: Report) -> Verdict:
    (met, figures), busiest = _few_misses(report), _busiest_front_end(report.runs[0])
    return met and busiest is not None and busiest.mean <= 0.7, figures


def _sheds_excess(report: Report) -> Verdict:
    overload = report.runs[0].overload
    assert overload
    return not overload.faults, "; ".join([summary.overload_figures(overload), _figures(report), *overload.faults])


def _under_cap(gib: int) -> Callable[[Report], Verdict]:
    def judge(report: Report) -> Verdict:
        peak, run = report.launch.peak_gpu_bytes if report.launch else None, report.runs[0]
        if peak is None:
            return False, "NVML gave no figure"
        met = peak <= gib * _GIB and holds(run, 1000) and _has_few_gaps(run)
        return met, f"peak {peak / _GIB:.2f} GiB; {_figures(report)}"

    return judge


def _quick_start(report: Report) -> Verdict:
    first, later = (run.speak.lag_ms for run in report.runs)
    if not (first and later and report.launch):
        return False, "no answers"
    met = report.launch.ready_s <= 60 and first.p50 <= 1.2 * later.p50 and first.max <= 1.2 * later.max
    return met, f"ready in {report.launch.ready_s:.0f} s; first call {_lags(first)}; later {_lags(later)}"


def _undisturbed(report: Report) -> Verdict:
    run = report.runs[0]
    assert run.visits
    visits = f"{run.visits.count} visits, {run.visits.new_voices} in a new voice, {run.visits.failed} failed"
    return not (run.misses.total or run.visits.failed or run.visits.late_units), f"{_figures(report)}; {visits}"


def _flat_memory(result: churn.Result) -> Verdict:
    return all(check.met for check in result.checks), "; ".join(check.measured for check in result.checks)


def _prompt_answers(report: Report) -> Verdict:
    met, figures = True, []
    for run in report.runs:
        timed = run.first_audio
        assert timed
        whole = timed.answered >= _FEWEST_TURNS and not (timed.unanswered or timed.mistimed or run.lost_calls)
        met &= whole and timed.client_ms is not None and timed.client_ms.max <= 120
        figures.append(f"`{run.label}`: {summary.turn_figures(timed)}")
    return met, ". ".join(figures)


def _beside_chats(report: Report) -> Verdict:
    run = report.runs[0]
    assert run.chats
    long_enough = run.chats.prompt_tokens is not None and run.chats.prompt_tokens.min >= _CHAT_TOKENS
    met = long_enough and not (run.misses.total or run.lost_calls or run.chats.failed)
    return met, f"{_figures(report)}; {summary.chat_figures(run.chats)}"


_p99_500, _few_misses = _within(500), _within(1000)

# Callers are browsers with every default on, unless the row's name says otherwise.
ROWS: dict[str, Row] = {
    "128": Row(
        "128 calls, full 4000-token windows, `--kv-cache fp8`",
        f"no miss, p99 ≤ 600 ms, {_FEW_GAPS}",
        ("--max-calls", "128", "--kv-cache", "fp8"),
        _load(128),
        _full_gpu,
    ),
    "256-plain": Row(
        "256 plain calls, full 500-token windows, `--kv-cache fp8`",
        "misses ≤ 1%, no front end above 70% of a core",
        _MANY,
        _load(256, extensions=False),
        _spare_front_ends,
    ),
    "overload": Row(
        "320 callers arrive at once at that server's 256 slots",
        "the excess is queued or refused, live calls miss ≤ 1%, and the metrics show it",
        _MANY,
        _load(320, overload=True, start="fresh"),
        _sheds_excess,
    ),
    "start": Row(
        "Start, weights on disk and kernels cached",
        "ready in 60 s; the first call's SPEAK lag within 20% of a later one's",
        _LONG,
        _first_and_later,
        _quick_start,
        from_disk=True,
    ),
    "one": Row(
        "1 call, no flags, a fresh context",
        "SPEAK p50 ≤ 66 ms, onset p50 ≤ 300 ms, no gap",
        (),
        _load(1, start="fresh"),
        _one_call(66, 300),
    ),
    "one-plain-no-barge-in": Row(
        "1 plain call, barge-in off", "SPEAK p50 ≤ 74 ms", (), _load(1, start="midcall", **_CLIP), _one_call(74)
    ),
    "webrtc": Row(
        "64 calls over WebRTC, full 4000-token windows", _FEW_MISSES, (), _load(64, webrtc=True), _few_misses
    ),
    "112": Row("112 calls, no flags, full 4000-token windows", f"{_FEW_MISSES}, {_FEW_GAPS}", (), _load(112), _smooth),
    "one-8-bit": Row(
        "1 call, 8-bit weights and caches, a fresh context",
        "SPEAK p50 ≤ 52 ms, no gap",
        _EIGHT_BITS,
        _load(1, start="fresh"),
        _one_call(52),
    ),
    "224": Row(
        "224 calls, 8-bit weights and caches, full 4000-token windows",
        f"{_FEW_MISSES}, {_FEW_GAPS}",
        _EIGHT_BITS,
        _load(224),
        _smooth,
    ),
    "64": Row("64 calls, full 4000-token windows", "p99 ≤ 500 ms", _LONG, _load(64), _p99_500),
    "video": Row("48 calls, a 640x480 frame every second", _FEW_MISSES, _LONG, _load(48, camera=True), _few_misses),
    "visitors": Row(
        "64 calls, and 8 that join and leave", "no miss", _LONG, _load(64, visitors=8), _undisturbed, from_disk=True
    ),
    "half-plain-no-barge-in": Row(
        "1 plain half-duplex call, barge-in and echo cancellation off, with speculation and without",
        "first audio ≤ 120 ms after each turn is committed",
        _LONG,
        _speculating_and_not,
        _prompt_answers,
    ),
    "chat": Row(
        "32 calls, full 4000-token windows, and 8000-token chats one after another",
        "no miss",
        _LONG,
        _load(32, chat_tokens=_CHAT_TOKENS),
        _beside_chats,
    ),
    "96": Row("96 calls, full 2000-token windows", "p99 ≤ 500 ms", _SHORT, _load(96), _p99_500),
    "voices-plain-no-barge-in": Row(
        "64 plain calls, barge-in off, all speaking, in different voices, 2000-token windows",
        _FEW_MISSES,
        _SHORT,
        _load(64, own_voices=True, prompt=NONSTOP_PROMPT, **_CLIP),
        _few_misses,
    ),
    "flow": Row(
        "48 calls, 10 flow steps", _FEW_MISSES, ("--max-calls", "48", "--flow-steps", "10"), _load(48), _few_misses
    ),
    "cap": Row(
        "`--gpu-memory 22`, 4 calls, full 2000-token windows",
        "never above the cap by NVML",
        ("--gpu-memory", "22", "--window-tokens", "2000"),
        _load(4),
        _under_cap(22),
    ),
    "cap-8-bit": Row(
        "`--gpu-memory 22`, 8-bit weights and caches, 16 calls, full 4000-token windows",
        f"never above the cap by NVML, {_FEW_GAPS}",
        ("--gpu-memory", "22", "--max-calls", "16", *_EIGHT_BITS),
        _load(16),
        _under_cap(22),
    ),
    "cap-4-bit": Row(
        "`--gpu-memory 11`, 4-bit weights, 2 calls with video, full 2000-token windows",
        f"never above the cap by NVML, {_FEW_GAPS}",
        ("--gpu-memory", "11", "--quantize", "int4", "--window-tokens", "2000"),
        _load(2, camera=True),
        _under_cap(11),
    ),
    "churn": Row(
        "64 calls, which keep ending and being replaced, for 8 minutes",
        "flat memory, and misses ≤ 1%",
        ("--max-calls", "76"),
        _load(64, seconds=churn.FULL_SECONDS),
        _flat_memory,
    ),
}


def _needs_disk(names: Sequence[str]) -> bool:
    return any(ROWS[name].from_disk for name in names)


@dataclass
class Table:
    base: Plan
    flags: Sequence[str]  # for every server
    sizes: Path | None
    folder: Path
    progress: Callable[[str], None]
    verdicts: dict[str, Verdict] = field(default_factory=dict)

    def measure(self, names: Sequence[str]) -> None:
        """Writes each row's result and `table.md` as it goes. A server that fails costs only its own rows."""
        groups: dict[Flags, list[str]] = {}
        for name in filter(names.__contains__, ROWS):
            groups.setdefault(ROWS[name].server, []).append(name)
        # The server from disk is last, so that an earlier one has compiled the kernels.
        for server, rows in sorted(groups.items(), key=lambda group: _needs_disk(group[1])):
            try:
                self._measure_on(server, rows)
            except BenchError as error:
                self.progress(str(error))
                for name in [name for name in rows if name not in self.verdicts]:
                    self._record(name, (False, "no run"))

    def markdown(self) -> str:
        lines = ["| Row | Case | Target | Measured | Met |", "|---|---|---|---|---|"]
        for name, row in ROWS.items():
            if name in self.verdicts:
                met, figures = self.verdicts[name]
                lines.append(f"| `{name}` | {row.case} | {row.target} | {figures} | {'yes' if met else '**no**'} |")
        return "\n".join([*lines, ""])

    def _measure_on(self, flags: Flags, names: Sequence[str]) -> None:
        with self._weights(names) as weights, launched_server([*weights, *flags, *self.flags]) as (address, launch):
            for name in names:
                plans, result = ROWS[name].plans(self.base), object()
                if name == "churn":
                    result = churn.measure(address, launch, plans["main"], self.progress)
                else:
                    measure = Runner(address, status := ask_status(address), self.progress)
                    runs = [measure(label, plan, read_sources(plan)) for label, plan in plans.items()]
                    result = build_report(status, launch, runs)
                write_result(self.folder / f"{name}.json", result)
                self._record(name, ROWS[name].judge(result))

    def _record(self, name: str, verdict: Verdict) -> None:
        self.verdicts[name] = verdict
        self.progress(f"Row {name}: {'met' if verdict[0] else 'NOT MET'}; {verdict[1]}")
        write(self.folder / "table.md", self.markdown().encode())

    @contextmanager
    def _weights(self, names: Sequence[str]) -> Iterator[list[str]]:
        """Yields the flags that name the weights."""
        sizes = [] if self.sizes is None else [str(self.sizes.resolve())]
        if not _needs_disk(names):
            yield ["--random-weights", *(f"--model={folder}" for folder in sizes)]
            return
        with TemporaryDirectory(prefix="duplex-bench-") as folder:
            self.progress(f"Writing random weights to {folder}.")
            # In a process of its own, which gives the GPU back.
            writer = [sys.executable, "-m", "duplex_model.synthetic.checkpoint", folder, *sizes]
            if subprocess.run(writer).returncode:
                raise BenchError(f"The weights could not be written to {folder}. They take 20 GB; TMPDIR says where.")
            for path in filter(Path.is_file, Path(folder).rglob("*")):
                with path.open("rb") as file:  # so that the server reads the disk, and not the system's cache of it
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            yield ["--model", folder]
