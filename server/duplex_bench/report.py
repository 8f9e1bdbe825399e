"""Turns the calls' ledgers into a run's figures. The JSON result is a `Report`, field for field."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from duplex_bench.address import ServerStatus
from duplex_bench.chats import Chats
from duplex_bench.first_audio import FirstAudio
from duplex_bench.hearing import Exchange, Playback, Responses, exchanges, measured_replies, playback, responses
from duplex_bench.launch import Launch
from duplex_bench.ledger import Ledger, Outcome, Unit
from duplex_bench.load import Reading
from duplex_bench.plan import Plan
from duplex_bench.player import Reply
from duplex_bench.spread import Spread
from duplex_bench.utterances import Span
from duplex_model.engine import OUTPUT_RATE

FORMAT_VERSION = 1
MISS_MS = 1000.0
LATE_SEND_MS = 10.0
SCRIPTED_NOTE = (
    "The weights are random and a script decides when each call listens and speaks; sampling still runs. "
    "These figures show speed, not the quality of speech."
)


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


@dataclass(frozen=True)
class Generator:
    late_sends: int
    send_delay_ms: Spread | None
    longest_write_ms: float


@dataclass(frozen=True)
class Visits:
    count: int
    new_voices: int
    failed: int  # or refused
    late_units: int
    open_ms: Spread | None  # in the default voice
    new_voice_open_ms: Spread | None


@dataclass(frozen=True)
class Extras:
    """What the extensions did after the warm-up, over all calls."""

    ducks: int
    unducks: int
    flushes: int
    transcripts: int
    resumes: int
    echo_calls: int


@dataclass(frozen=True)
class Wire:
    """Of one call, on average: WebSocket frames with their headers."""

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
    extensions: Extras | None = None
    wire: Wire | None = None
    first_audio: FirstAudio | None = None
    chats: Chats | None = None

    @property
    def lost_calls(self) -> int:
        """Refused or failed."""
        return self.plan.calls - self.outcomes["completed"]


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
    ledgers: Sequence[Ledger],
    spoken: Sequence[Sequence[Span]] | None,
    readings: Sequence[Reading] = (),
) -> Run:
    """`spoken` has the utterances of each of the plan's files, or is None where no answers are expected."""
    ledgers, visitors = ledgers[: plan.calls], ledgers[plan.calls :]
    measured = [reading.vitals for reading in readings if reading.at_s > plan.warmup_s + 0.5]
    calls = [_record(plan, each, spoken[each.call % len(spoken)] if spoken else ()) for each in ledgers]
    answered = [unit for call in calls for unit in call.units if unit.lag_ms is not None]
    speaking = [unit for unit in answered if unit.speaks]
    overall = _answers(answered)
    outcomes = Counter(call.outcome for call in calls)
    generator = _generator(ledgers)
    unitless_samples = sum(reply.samples for call in calls for reply in call.replies if reply.unit is None)
    return Run(
        label=label,
        notes=_notes(generator),
        plan=plan,
        outcomes={name: outcomes[name] for name in ("completed", "refused", "failed")},
        response=responses([each for call in calls for each in call.utterances]) if spoken else None,
        playback=playback(plan, ledgers),
        misses=_misses(plan.calls * plan.seconds, overall),
        listen=_answers([unit for unit in answered if not unit.speaks]),
        speak=_answers(speaking),
        all=overall,
        speaking_share=len(speaking) / len(answered) if answered else None,
        speech_s=(sum(unit.speech_samples for unit in speaking) + unitless_samples) / OUTPUT_RATE,
        context_tokens=Spread.of(unit.context_tokens for unit in answered),
        evictions=0 if plan.half_duplex else sum(map(_evictions, calls)),
        generator=generator,
        loop_lag_ms={
            name: Spread.of(vitals.get(f"{name}_loop_lag_ms") for vitals in measured) for name in ("server", "engine")
        },
        readings=list(readings),
        visits=_visits(visitors) if plan.visitors else None,
        warnings=dict(sum((ledger.warnings for ledger in ledgers), Counter[str]())),
        calls=calls,
        extensions=_extras(plan, ledgers) if plan.extensions else None,
        wire=_wire(plan, [ledger for ledger in ledgers if ledger.outcome == "completed"]),
    )


def _extras(plan: Plan, ledgers: Sequence[Ledger]) -> Extras:
    seen = sum((ledger.events for ledger in ledgers), Counter[str]())
    echoes = sum(plan.echo_delay_ms(ledger.call) is not None for ledger in ledgers)
    return Extras(seen["Duck"], seen["Unduck"], seen["Flush"], seen["Transcript"], seen["Resumed"], echoes)


def _wire(plan: Plan, ledgers: Sequence[Ledger]) -> Wire | None:
    up, down = sum(ledger.traffic.up for ledger in ledgers), sum(ledger.traffic.down for ledger in ledgers)
    seconds = len(ledgers) * plan.seconds
    return Wire(round(up / seconds, 1), round(down / seconds, 1)) if up else None


def _record(plan: Plan, ledger: Ledger, utterances: Sequence[Span]) -> CallRecord:
    return CallRecord(
        call=ledger.call,
        phase_s=plan.phase_s(ledger.call),
        outcome=ledger.outcome,
        reason=ledger.reason,
        units=ledger.units[plan.warmup_s :],
        utterances=exchanges(plan, ledger, utterances),
        replies=measured_replies(plan, ledger),
    )


def _evictions(call: CallRecord) -> int:
    lengths = [unit.context_tokens for unit in call.units if unit.context_tokens is not None]
    return sum(after < before for before, after in pairwise(lengths))


def _visits(ledgers: Sequence[Ledger]) -> Visits:
    return Visits(
        count=len(ledgers),
        new_voices=sum(ledger.own_voice for ledger in ledgers),
        failed=sum(ledger.outcome != "completed" for ledger in ledgers),
        late_units=_answers([unit for ledger in ledgers for unit in ledger.units]).late,
        open_ms=Spread.of(ledger.open_ms for ledger in ledgers if not ledger.own_voice),
        new_voice_open_ms=Spread.of(ledger.open_ms for ledger in ledgers if ledger.own_voice),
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


def _misses(due: int, answers: Answers) -> Misses:
    unanswered = due - answers.units
    return Misses(due, answers.late, unanswered, answers.late + unanswered, (answers.late + unanswered) / due)


def _generator(ledgers: Sequence[Ledger]) -> Generator:
    delays_ms = [delay_ms for ledger in ledgers for delay_ms in ledger.send_delays_ms]
    return Generator(
        late_sends=sum(delay_ms > LATE_SEND_MS for delay_ms in delays_ms),
        send_delay_ms=Spread.of(delays_ms),
        longest_write_ms=round(max(ledger.longest_write_ms for ledger in ledgers), 3),
    )


def _notes(generator: Generator) -> list[str]:
    notes = []
    if generator.send_delay_ms and generator.send_delay_ms.p99 > LATE_SEND_MS:
        notes.append(
            "Over 1% of the messages were sent late: this machine was too busy, or the server stopped "
            "reading. The load was not the one planned, and the lags may be off."
        )
    return notes
