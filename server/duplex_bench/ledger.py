"""One call's record: when each unit went out and what came back. It reads no clock and does no I/O."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from duplex_bench.client.events import Audio, Event, Notice, Text, TurnEnd, UnitDone
from duplex_bench.client.link import Traffic
from duplex_bench.errors import CallFailedError, CallRefusedError
from duplex_bench.player import Player

Outcome = Literal["completed", "refused", "failed"]


@dataclass
class Unit:
    index: int
    sent_s: float  # when its last sample was sent, after the run's start
    lag_ms: float | None = None  # None until its last event has come
    speaks: bool = False
    speech_samples: int = 0
    context_tokens: int | None = None
    stages_ms: dict[str, float] = field(default_factory=dict)


@dataclass
class Opening:
    """How a reply began."""

    sound_s: float | None = None  # when its first came, after the run's start
    after_turn_ms: float | None = None  # as the engine gave it


@dataclass
class Ledger:
    call: int
    outcome: Outcome = "completed"
    reason: str = ""
    own_voice: bool = False
    open_ms: float | None = None  # from dialling to `session.created`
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
    openings: list[Opening] = field(default_factory=list)
    _replying: bool = False
    _turn_unit: int | None = None  # the first speaking unit of the turn under way

    def unit_sent(self, sent_s: float) -> None:
        self.units.append(Unit(len(self.units), round(sent_s, 6)))

    def add(self, event: Event, start_s: float) -> None:
        """Raises `CallFailedError` for an answer that fits no unit, since no later lag could be trusted."""
        self.player.take(event, event.received_s - start_s)
        match event:
            case UnitDone():
                self._answer(event, start_s)
            case Text() | Audio():
                self._note_opening(event, start_s)
            case TurnEnd():
                self._turn_unit, self._replying = None, False
            case Notice():
                self.warnings[str(event)] += 1

    def fail(self, error: CallFailedError) -> None:
        self.outcome = "refused" if isinstance(error, CallRefusedError) else "failed"
        self.reason = str(error)

    def _note_opening(self, event: Text | Audio, start_s: float) -> None:
        if not self._replying:
            self.openings.append(Opening())
        opening, self._replying = self.openings[-1], True
        if isinstance(event, Audio) and opening.sound_s is None:
            opening.sound_s = event.received_s - start_s
        elif isinstance(event, Text) and opening.after_turn_ms is None:
            opening.after_turn_ms = event.metrics.get("after_turn_ms")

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
