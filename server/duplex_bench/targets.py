"""The rows of the performance table: each one's server, its load, and what it must reach."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from duplex_bench.dialling import NOT_GRANTED
from duplex_bench.plan import Plan
from duplex_bench.polite import FILES
from duplex_bench.report import Report
from duplex_bench.spread import Spread
from duplex_bench.sweep import holds
from duplex_bench.words import chat_figures, steering, turn_figures
from duplex_model.synthetic.script import NONSTOP_PROMPT

_GIB = 2**30
_FIRST_CALL_SECONDS = 13  # the forced listening, and one whole cycle of the script
_FEWEST_TURNS = 12
_TURNS_SECONDS, _PAUSE_MS = 45, 1600  # in which the shipped clip has 13
_CHAT_TOKENS = 8000

Verdict = tuple[bool, str]


@dataclass(frozen=True)
class Server:
    flags: tuple[str, ...]
    from_disk: bool = False  # from a written checkpoint, which also has voice models of the real ones' size


@dataclass(frozen=True)
class Row:
    case: str
    target: str
    server: Server
    plans: Callable[[Plan], dict[str, Plan]]
    judge: Callable[[Report], Verdict]


@dataclass(frozen=True)
class ChurnRow:
    case: str
    target: str
    server: Server
    calls: int
    seconds: int


def _load(calls: int, **changes: object) -> Callable[[Plan], dict[str, Plan]]:
    return lambda plan: {"main": replace(plan, calls=calls, **changes)}  # type: ignore[arg-type]


def _first_and_later(plan: Plan) -> dict[str, Plan]:
    plan = replace(plan, calls=1, start="fresh", warmup_s=0, seconds=_FIRST_CALL_SECONDS)
    return {"first call": plan, "later call": plan}


def _speculating_and_not(plan: Plan) -> dict[str, Plan]:
    plan = replace(plan, calls=1, start="fresh", warmup_s=0, seconds=_TURNS_SECONDS)
    plan = replace(plan, half_duplex=True, longest_pause_ms=_PAUSE_MS)
    return {f"speculate={str(on).lower()}": replace(plan, config={"speculate": on}) for on in (True, False)}


def _lags(spread: Spread | None) -> str:
    return f"p50 {spread.p50:.0f} ms, p99 {spread.p99:.0f} ms" if spread else "no answers"


def _figures(report: Report) -> str:
    run = report.runs[0]
    p99 = f"{run.all.lag_ms.p99:.0f} ms" if run.all.lag_ms else "unknown"
    return f"p99 {p99}; {run.misses.total} of {run.misses.due} missed; SPEAK {_lags(run.speak.lag_ms)}"


def _one_call(report: Report) -> Verdict:
    run, lag = report.runs[0], report.runs[0].speak.lag_ms
    return lag is not None and lag.p50 <= 80 and lag.p99 <= 100 and not run.misses.total, _lags(lag)


def _p99_500(report: Report) -> Verdict:
    return holds(report.runs[0], 500), _figures(report)


def _few_misses(report: Report) -> Verdict:
    return holds(report.runs[0], 1000), _figures(report)


def _under_cap(report: Report) -> Verdict:
    peak = report.launch.peak_gpu_bytes if report.launch else None
    if peak is None:
        return False, "NVML gave no figure"
    return peak <= 22 * _GIB and holds(report.runs[0], 1000), f"peak {peak / _GIB:.2f} GiB; {_figures(report)}"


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


def _with_everything(report: Report) -> Verdict:
    run, share = report.runs[0], report.runs[0].speaking_share or 0
    assert run.extensions
    denied = [warning for warning in run.warnings if warning.startswith(NOT_GRANTED)]
    figures = "; ".join([_figures(report), f"{share:.1%} speaking", steering(run.extensions), *denied])
    return holds(run, 500) and 0.48 <= share <= 0.52 and not denied, figures


def _prompt_answers(report: Report) -> Verdict:
    met, figures = True, []
    for run in report.runs:
        timed = run.first_audio
        assert timed
        whole = timed.answered >= _FEWEST_TURNS and not (timed.unanswered or timed.mistimed or run.lost_calls)
        met &= whole and timed.client_ms is not None and timed.client_ms.max <= 120
        figures.append(f"`{run.label}`: {turn_figures(timed)}")
    return met, ". ".join(figures)


def _beside_chats(report: Report) -> Verdict:
    run = report.runs[0]
    assert run.chats
    long_enough = run.chats.prompt_tokens is not None and run.chats.prompt_tokens.min >= _CHAT_TOKENS
    met = long_enough and not (run.misses.total or run.lost_calls or run.chats.failed)
    return met, f"{_figures(report)}; {chat_figures(run.chats)}"


_LONG = Server(("--max-calls", "72"), from_disk=True)
_SHORT = Server(("--max-calls", "96", "--window-tokens", "2000"))
_MIXED = Server(("--max-calls", "40"))
_FEW_MISSES = "misses ≤ 1%"

ROWS: dict[str, Row | ChurnRow] = {
    "start": Row(
        "Start, weights on disk and kernels cached",
        "ready in 60 s; the first call's SPEAK lag within 20% of a later one's",
        _LONG,
        _first_and_later,
        _quick_start,
    ),
    "one": Row("1 call, SPEAK lag", "p50 ≤ 80 ms, p99 ≤ 100 ms", _LONG, _load(1, start="midcall"), _one_call),
    "64": Row("64 calls, full 4000-token windows", "p99 ≤ 500 ms", _LONG, _load(64), _p99_500),
    "video": Row("48 calls, a 640x480 frame every second", _FEW_MISSES, _LONG, _load(48, camera=True), _few_misses),
    "visitors": Row("64 calls, and 8 that join and leave", "no miss", _LONG, _load(64, visitors=8), _undisturbed),
    "all": Row(
        "64 calls with every extension, full 4000-token windows",
        "p99 ≤ 500 ms, with 48 to 52% of units speaking",
        _LONG,
        _load(64, extensions=True, files=FILES),
        _with_everything,
    ),
    "96": Row("96 calls, full 2000-token windows", "p99 ≤ 500 ms", _SHORT, _load(96), _p99_500),
    "voices": Row(
        "64 calls, all speaking, in different voices, 2000-token windows",
        _FEW_MISSES,
        _SHORT,
        _load(64, own_voices=True, prompt=NONSTOP_PROMPT),
        _few_misses,
    ),
    "128": Row(
        "128 calls, full 4000-token windows, `--kv-cache fp8`",
        _FEW_MISSES,
        Server(("--max-calls", "128", "--kv-cache", "fp8")),
        _load(128),
        _few_misses,
    ),
    "flow": Row(
        "48 calls, 10 flow steps",
        _FEW_MISSES,
        Server(("--max-calls", "48", "--flow-steps", "10")),
        _load(48),
        _few_misses,
    ),
    "cap": Row(
        "`--gpu-memory 22`, 4 calls, full 2000-token windows",
        "never above the cap by NVML",
        Server(("--gpu-memory", "22", "--window-tokens", "2000")),
        _load(4),
        _under_cap,
    ),
    "half": Row(
        "1 half-duplex call, with speculation and without",
        "first audio ≤ 120 ms after each turn is committed",
        _MIXED,
        _speculating_and_not,
        _prompt_answers,
    ),
    "chat": Row(
        "32 calls, full 4000-token windows, and 8000-token chats one after another",
        "no miss",
        _MIXED,
        _load(32, chat_tokens=_CHAT_TOKENS),
        _beside_chats,
    ),
    "churn": ChurnRow(
        "64 calls with every extension, which keep ending and being replaced, for 8 minutes",
        "flat memory, and misses ≤ 1%",
        Server(("--max-calls", "76")),
        calls=64,
        seconds=480,
    ),
}
