"""One call's record: when each unit went out and what came back. It reads no clock and does no I/O."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from duplex_bench.client.connection import Traffic
from duplex_bench.client.events import Audio, Event, Flush, Notice, Text, Transcript, TurnEnd, UnitDone
from duplex_bench.errors import CallFailedError, CallRefusedError
from duplex_bench.simulation.conversation import Utterance
from duplex_bench.simulation.plan import Plan
from duplex_bench.simulation.player import Player

Outcome = Literal["completed", "refused", "failed", "queued"]


@dataclass
class Unit:
    index: int
    sent_s: float  # when its last sample was due, after the run's start
    lag_ms: float | None = None  # None until its last event has come
    speaks: bool = False
    speech_samples: int = 0
    context_tokens: int | None = None
    stages_ms: dict[str, float] = field(default_factory=dict)


@dataclass
class ReplyStart:
    """How a reply began."""

    audio_s: float | None = None  # when its first audio came, after the run's start
    after_turn_ms: float | None = None  # as the engine gave it


@dataclass
class CallLog:
    call: int
    outcome: Outcome = "completed"
    reason: str = ""
    own_voice: bool = False
    open_ms: float | None = None  # from connecting to `session.created`
    units_ahead: int = 0  # sent before the run; the server counts them, and `units` does not
    units: list[Unit] = field(default_factory=list)
    answered: int = 0
    warnings: Counter[str] = field(default_factory=Counter)
    send_delays_ms: list[float] = field(default_factory=list)  # of each measured message, behind its time
    longest_write_ms: float = 0.0  # long only when the server stopped reading
    player: Player = field(default_factory=Player)  # its clock is in seconds after the run's start
    events: Counter[str] = field(default_factory=Counter)  # by the name of their class, after the warm-up
    traffic: Traffic = field(default_factory=Traffic)  # likewise
    chunks_sent_s: list[float] = field(default_factory=list)  # in half-duplex
    reply_starts: list[ReplyStart] = field(default_factory=list)
    said: list[Utterance] = field(default_factory=list)  # in a conversation
    flushes_s: list[float] = field(default_factory=list)
    transcripts_s: list[float] = field(default_factory=list)  # when each final one came
    admitted_s: float | None = None  # in an overload, as are the next two
    was_queued: bool = False
    refusals: int = 0
    _replying: bool = False
    _turn_unit: int | None = None  # the first speaking unit of the turn under way

    def opens_s(self, plan: Plan) -> float:
        """When the call's microphone opens, after the run's start."""
        return plan.phase_s(self.call) if self.admitted_s is None else self.admitted_s

    def units_due(self, plan: Plan) -> int:
        """The warm-up included."""
        if not plan.overload:
            return plan.units
        return 0 if self.admitted_s is None else math.ceil(plan.units - self.admitted_s)

    def unit_sent(self, sent_s: float) -> None:
        self.units.append(Unit(len(self.units), round(sent_s, 6)))

    def add(self, event: Event, start_s: float) -> None:
        """Raises `CallFailedError` for an answer that fits no unit, since no later lag could be trusted."""
        self.player.on_event(event, event.received_s - start_s)
        match event:
            case UnitDone():
                self._answer(event, start_s)
            case Text() | Audio():
                self._note_reply_start(event, start_s)
            case TurnEnd():
                self._turn_unit, self._replying = None, False
            case Flush():
                self.flushes_s.append(event.received_s - start_s)
            case Transcript(final=True):
                self.transcripts_s.append(event.received_s - start_s)
            case Notice() if event.code != "context_trimmed":  # the bench fills windows on purpose
                self.warnings[str(event)] += 1

    def fail(self, error: CallFailedError) -> None:
        self.outcome = "refused" if isinstance(error, CallRefusedError) else "failed"
        self.reason = str(error)

    def _note_reply_start(self, event: Text | Audio, start_s: float) -> None:
        if not self._replying:
            self.reply_starts.append(ReplyStart())
        reply_start, self._replying = self.reply_starts[-1], True
        if isinstance(event, Audio) and reply_start.audio_s is None:
            reply_start.audio_s = event.received_s - start_s
        elif isinstance(event, Text) and reply_start.after_turn_ms is None:
            reply_start.after_turn_ms = event.metrics.get("after_turn_ms")

    def _answer(self, done: UnitDone, start_s: float) -> None:
        unit = self._waiting_unit(done.index - self.units_ahead)
        unit.lag_ms = round(1000 * (done.received_s - start_s - unit.sent_s), 2)
        unit.speaks, unit.speech_samples = done.spoke, done.sample_count
        if "kv_cache_length" in done.metrics:
            unit.context_tokens = int(done.metrics["kv_cache_length"])
        unit.stages_ms = {
            name.removesuffix("_ms"): float(value)
            for name, value in done.metrics.items()
            if name.endswith("_ms") and name != "wall_clock_ms"  # which repeats total_ms
        }
        self.answered += 1
        if done.spoke and self._turn_unit is None:
            self._turn_unit = unit.index
        if done.sample_count and self.player.replies and self.player.replies[-1].unit is None:
            self.player.replies[-1].unit = self._turn_unit

    def _waiting_unit(self, index: int) -> Unit:
        if not 0 <= index < len(self.units):
            raise CallFailedError("the server answered a unit before its last sample was sent")
        if self.units[index].lag_ms is not None:
            raise CallFailedError("the server answered a unit twice")
        return self.units[index]
