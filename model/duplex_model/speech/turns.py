"""Finds the start, the pauses and the end of a caller's turn in voice activity probabilities.

The server's `TurnTracker` and the turn-based engines each have a `TurnDetector`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from duplex_model.engine import Samples

FRAME_MS = 32
MARGIN_FRAMES = 320 // FRAME_MS  # kept on both sides of speech, since the detector is late and misses soft sounds
LONG_FRAMES = 6_000 // FRAME_MS  # from here on, any pause ends a piece of speech that is to be recognised
LONGEST_FRAMES = 25_000 // FRAME_MS  # Whisper takes 30 s

_ENTER, _LEAVE = 0.5, 0.35  # noises have been seen to reach 0.36
_ONSET_MS = 64
_PAUSE_MS = 96


def quietest_end(frames: Sequence[Samples]) -> int:
    """Where to cut speech that has had no pause: after the quietest of its last frames, so as not to split a word."""
    return 1 + min(reversed(range(len(frames) * 4 // 5, len(frames))), key=lambda index: float(frames[index].var()))


class Cue(Enum):
    SPEECH = auto()  # the caller began a turn, or went on after a pause
    PAUSE = auto()  # long enough to start on a reply, too short to be sure
    END = auto()


class EndOfTurnPolicy(Protocol):
    def is_over(self, silence_ms: int) -> bool:
        """Whether the caller has finished. It is asked for each silent frame of a turn."""


@dataclass(frozen=True)
class SilenceTimeout:
    """Ends a turn after a fixed silence."""

    end_ms: int = 600

    def is_over(self, silence_ms: int) -> bool:
        return silence_ms >= self.end_ms


@dataclass
class TurnDetector:
    end_of_turn: EndOfTurnPolicy
    in_turn: bool = False
    speaking: bool = False  # in a turn, and not in a pause
    speech_ms: int = 0  # in this turn
    _voiced_ms: int = 0  # without a break, up to now
    _silence_ms: int = 0  # since speech that counted

    @property
    def silence_ms(self) -> int:
        """Since the latest speech. It is 0 during a sound that may yet turn out to be speech."""
        return 0 if self._voiced_ms else self._silence_ms

    def step(self, probability: float) -> Cue | None:
        """Takes one frame. A turn is SPEECH, PAUSE, any number of further such pairs, and END."""
        voiced = probability >= (_LEAVE if self._voiced_ms else _ENTER)
        self._voiced_ms = self._voiced_ms + FRAME_MS if voiced else 0
        if voiced and (self.speaking or self._voiced_ms >= _ONSET_MS):
            began, self.speaking, self.in_turn, self._silence_ms = not self.speaking, True, True, 0
            self.speech_ms += self._voiced_ms if began else FRAME_MS
            return Cue.SPEECH if began else None
        self._silence_ms += FRAME_MS
        if self.speaking and self._silence_ms >= _PAUSE_MS:
            self.speaking = False
            return Cue.PAUSE
        if self.in_turn and not voiced and self.end_of_turn.is_over(self._silence_ms):
            self.in_turn, self.speech_ms = False, 0
            return Cue.END
        return None

    def end_turn(self) -> None:
        """Ends the turn without a cue. Further speech starts a new one."""
        if self.in_turn:
            self.in_turn, self.speaking, self.speech_ms, self._voiced_ms = False, False, 0, 0
