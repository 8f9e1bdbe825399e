"""Turns the calls' logs into a run's figures. The JSON result is a `Report`, field for field."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean
from typing import get_args

from duplex_bench.client.address import ServerStatus
from duplex_bench.results import replies
from duplex_bench.results.overload import Overload
from duplex_bench.results.replies import Exchange, FirstAudio, Playback, Responses, TurnTaking
from duplex_bench.results.spread import Spread
from duplex_bench.simulation.call_log import CallLog, Outcome, Unit
from duplex_bench.simulation.clips import Span
from duplex_bench.simulation.plan import Plan
from duplex_bench.simulation.player import Reply
from duplex_model.engine import OUTPUT_RATE

FORMAT_VERSION = 1
CPU = "_cpu_cores"
MISS_MS = 1000.0
LATE_SEND_MS = 10.0
LATE_NOTE = (
    "Over 1% of the messages were sent late: this machine was too busy, or the server stopped reading. "
    "The load was not the one planned, and the lags include that delay."
)
SCRIPTED_NOTE = (
    "The weights are random and a script decides when each call listens and speaks; sampling still runs. "
    "These figures show speed, not the quality of speech."
)


@dataclass
class Launch:
    flags: list[str]
    ready_s: float = 0.0
    peak_rss_bytes: int = 0  # of its processes together, loading included; it can grow until the server is stopped
    peak_gpu_bytes: int | None = None  # likewise, by NVML, above what was in use before


@dataclass
class Chat:
    sent_s: float  # after the run's start
    prompt_tokens: int | None = None
    first_token_ms: float | None = None
    total_ms: float | None = None
    failure: str = ""


@dataclass(frozen=True)
class Chats:
    completed: int
    failed: int
    prompt_tokens: Spread | None  # of those that completed, as are the times
    first_token_ms: Spread | None
    requests: list[Chat]

    @classmethod
    def of(cls, requests: list[Chat]) -> "Chats":
        done = [chat for chat in requests if not chat.failure]
        tokens, times = Spread.of(chat.prompt_tokens for chat in done), Spread.of(chat.first_token_ms for chat in done)
        return cls(len(done), len(requests) - len(done), tokens, times, requests)


@dataclass(frozen=True)
class Reading:
    """The server's gauges at one moment."""

    at_s: float  # after the run's start
    vitals: dict[str, float]
    metrics: dict[str, float] = field(default_factory=dict)  # from `/metrics`, in an overload


@dataclass(frozen=True)
class CpuUse:
    """Of one process, in cores."""

    mean: float
    worst_second: float


@dataclass(frozen=True)
class Answers:
    """The figures of some units that were answered."""

    units: int
    late: int
    lag_ms: Spread | None
    stages_ms: dict[str, Spread | None]  # each over the units that went through it
    outside_engine_ms: Spread | None  # lag less the engine's total


@dataclass(frozen=True)
class Misses:
    due: int  # every measured unit of every call, whatever became of the call
    late: int
    unanswered: int
    total: int
    share: float

    @classmethod
    def of(cls, due: int, answered: int, late: int) -> "Misses":
        missed = late + due - answered
        return cls(due, late, due - answered, missed, missed / max(1, due))


@dataclass(frozen=True)
class Generator:
    late_sends: int
    send_delay_ms: Spread | None
    longest_write_ms: float
    cpu_cores: float | None = None


@dataclass(frozen=True)
class Visits:
    count: int
    new_voices: int
    failed: int  # or refused
    late_units: int
    open_ms: Spread | None  # in the default voice
    new_voice_open_ms: Spread | None


@dataclass(frozen=True)
class ExtensionCounts:
    """What the extensions did after the warm-up, over all calls."""

    ducks: int
    unducks: int
    flushes: int
    transcripts: int
    resumes: int
    echo_calls: int


@dataclass(frozen=True)
class Wire:
    """Of one call, on average: WebSocket frames with their headers, or WebRTC's UDP payloads."""

    up_bytes_per_s: float
    down_bytes_per_s: float


@dataclass(frozen=True)
class CallRecord:
    call: int
    phase_s: float
    outcome: Outcome
    reason: str
    units: list[Unit]  # the measured ones that were sent
    utterances: list[Exchange]
    replies: list[Reply]


@dataclass(frozen=True)
class Run:
    label: str
    notes: list[str]
    plan: Plan
    outcomes: dict[Outcome, int]
    response: Responses | None  # None: the server's speech does not answer the input
    playback: Playback
    misses: Misses
    listen: Answers
    speak: Answers
    all: Answers
    speaking_share: float | None
    speech_s: float
    context_tokens: Spread | None
    evictions: int
    generator: Generator
    loop_lag_ms: dict[str, Spread | None]  # by process: of each measured second's worst
    readings: list[Reading]
    visits: Visits | None
    warnings: dict[str, int]
    calls: list[CallRecord]
    extensions: ExtensionCounts | None = None
    wire: Wire | None = None
    first_audio: FirstAudio | None = None
    chats: Chats | None = None
    turn_taking: TurnTaking | None = None
    overload: Overload | None = None
    cpu_cores: dict[str, CpuUse] = field(default_factory=dict)  # by process of the server

    @property
    def lost_calls(self) -> int:
        """Refused or failed."""
        return self.plan.calls - self.outcomes["completed"]

    @property
    def front_end_ms(self) -> float | None:
        """The front ends' CPU in each second of a call. A small server has none, and carries its calls itself."""
        uses = [use for name, use in self.cpu_cores.items() if name.startswith("frontend")]
        uses = uses or [use for name, use in self.cpu_cores.items() if name == "server"]
        if not uses or self.lost_calls or self.plan.overload:
            return None
        return 1000 * sum(use.mean for use in uses) / (self.plan.calls + self.plan.visitors)

    @property
    def fell_short(self) -> bool:
        return bool(self.overload.faults if self.overload else self.lost_calls or (self.chats and self.chats.failed))


@dataclass(frozen=True)
class Sweep:
    limit_ms: float
    ceiling: int  # the most that could be tried
    most_calls: int


@dataclass(frozen=True)
class Report:
    format_version: int
    scripted: bool
    notes: list[str]  # what a reader must know before quoting any run's figures
    server: ServerStatus
    launch: Launch | None  # None: the server was already running
    runs: list[Run]
    sweep: Sweep | None


def build_report(server: ServerStatus, launch: Launch | None, runs: list[Run], sweep: Sweep | None = None) -> Report:
    notes = [SCRIPTED_NOTE] if server.scripted else []
    if server.other_calls:
        notes.append(f"Calls that the server already held before the run: {server.other_calls}.")
    return Report(FORMAT_VERSION, server.scripted, notes, server, launch, runs, sweep)


def build_run(
    label: str,
    plan: Plan,
    logs: Sequence[CallLog],
    spoken: Sequence[Sequence[Span]] | None,
    readings: Sequence[Reading] = (),
    generator_cores: float | None = None,
) -> Run:
    """`spoken` has the utterances of each file or of each call, or is None where no answers are expected."""
    logs, visitors = logs[: plan.calls], logs[plan.calls :]
    measured = [reading.vitals for reading in readings if reading.at_s > plan.warmup_s + 0.5]
    calls = [_record(plan, each, spoken[each.call % len(spoken)] if spoken else ()) for each in logs]
    answered = [unit for call in calls for unit in call.units if unit.lag_ms is not None]
    speaking = [unit for unit in answered if unit.speaks]
    overall = _answers(answered)
    outcomes = Counter(call.outcome for call in calls)
    delays_ms = [delay_ms for log in logs for delay_ms in log.send_delays_ms]
    late_sends, longest_ms = sum(ms > LATE_SEND_MS for ms in delays_ms), max(log.longest_write_ms for log in logs)
    misses = Misses.of(sum(max(0, log.units_due(plan) - plan.warmup_s) for log in logs), overall.units, overall.late)
    loop_lags: dict[str, list[float]] = {"server": [], "engine": []} | series(measured, "_loop_lag_ms")
    unitless_samples = sum(reply.samples for call in calls for reply in call.replies if reply.unit is None)
    return Run(
        label=label,
        notes=[LATE_NOTE] if 100 * late_sends > len(delays_ms) else [],
        plan=plan,
        outcomes={name: outcomes[name] for name in get_args(Outcome) if name != "queued" or plan.overload},
        response=replies.responses([each for call in calls for each in call.utterances]) if spoken else None,
        playback=replies.playback(plan, logs),
        misses=misses,
        listen=_answers([unit for unit in answered if not unit.speaks]),
        speak=_answers(speaking),
        all=overall,
        speaking_share=len(speaking) / len(answered) if answered else None,
        speech_s=(sum(unit.speech_samples for unit in speaking) + unitless_samples) / OUTPUT_RATE,
        context_tokens=Spread.of(unit.context_tokens for unit in answered),
        evictions=0 if plan.half_duplex else sum(evictions(call.units) for call in calls),
        generator=Generator(late_sends, Spread.of(delays_ms), round(longest_ms, 3), generator_cores),
        loop_lag_ms={name: Spread.of(lags) for name, lags in loop_lags.items()},
        readings=list(readings),
        visits=_visits(visitors) if plan.visitors else None,
        warnings=dict(sum((log.warnings for log in logs), Counter[str]())),
        calls=calls,
        extensions=_extension_counts(plan, logs) if plan.extensions else None,
        wire=_wire(plan, [log for log in logs if log.outcome == "completed"]),
        turn_taking=replies.turn_taking(plan, logs) if plan.conversation else None,
        cpu_cores={name: CpuUse(round(fmean(each), 3), max(each)) for name, each in series(measured, CPU).items()},
    )


def series(readings: Sequence[Mapping[str, float]], suffix: str = "") -> dict[str, list[float]]:
    """The values of each gauge whose name ends in `suffix`, by the rest of its name."""
    names = dict.fromkeys(name for vitals in readings for name in vitals if name.endswith(suffix))
    return {name.removesuffix(suffix): [vitals[name] for vitals in readings if name in vitals] for name in names}


def _extension_counts(plan: Plan, logs: Sequence[CallLog]) -> ExtensionCounts:
    seen = sum((log.events for log in logs), Counter[str]())
    echoes = sum(plan.echo_delay_ms(log.call) is not None for log in logs)
    return ExtensionCounts(seen["Duck"], seen["Unduck"], seen["Flush"], seen["Transcript"], seen["Resumed"], echoes)


def _wire(plan: Plan, logs: Sequence[CallLog]) -> Wire | None:
    up, down = sum(log.traffic.up for log in logs), sum(log.traffic.down for log in logs)
    seconds = sum(log.units_due(plan) - plan.warmup_s for log in logs)
    return Wire(round(up / seconds, 1), round(down / seconds, 1)) if up else None


def _record(plan: Plan, log: CallLog, utterances: Sequence[Span]) -> CallRecord:
    measured = log.units[plan.warmup_s :], replies.exchanges(plan, log, utterances), replies.measured_replies(plan, log)
    return CallRecord(log.call, log.opens_s(plan), log.outcome, log.reason, *measured)


def evictions(units: Sequence[Unit]) -> int:
    lengths = [unit.context_tokens for unit in units if unit.context_tokens is not None]
    return sum(after < before for before, after in pairwise(lengths))


def _visits(logs: Sequence[CallLog]) -> Visits:
    return Visits(
        count=len(logs),
        new_voices=sum(log.own_voice for log in logs),
        failed=sum(log.outcome != "completed" for log in logs),
        late_units=_answers([unit for log in logs for unit in log.units]).late,
        open_ms=Spread.of(log.open_ms for log in logs if not log.own_voice),
        new_voice_open_ms=Spread.of(log.open_ms for log in logs if log.own_voice),
    )


def _answers(units: Sequence[Unit]) -> Answers:
    lags = [(unit.lag_ms, unit.stages_ms) for unit in units if unit.lag_ms is not None]
    return Answers(
        units=len(lags),
        late=sum(lag_ms > MISS_MS for lag_ms, _ in lags),
        lag_ms=Spread.of(lag_ms for lag_ms, _ in lags),
        stages_ms={name: Spread.of(stages.get(name) for _, stages in lags) for name in _stage_names(units)},
        outside_engine_ms=Spread.of(lag_ms - stages["total"] for lag_ms, stages in lags if "total" in stages),
    )


def _stage_names(units: Sequence[Unit]) -> list[str]:
    """In the server's order, which the unit with the most stages shows best, with the total last."""
    fullest_first = sorted(units, key=lambda unit: -len(unit.stages_ms))
    names = dict.fromkeys(name for unit in fullest_first for name in unit.stages_ms)
    return sorted(names, key=lambda name: name == "total")
