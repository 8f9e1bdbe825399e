"""When a caller's turn begins, may be over, and is over: a policy on voice-activity probabilities alone."""

from dataclasses import dataclass
from enum import Enum, auto

FRAME_MS = 32
MARGIN_FRAMES = 320 // FRAME_MS  # kept on both sides of speech, since the detector is late and misses soft sounds
LONG_FRAMES = 6_000 // FRAME_MS  # from here on, any pause ends a piece of speech that is to be recognised
LONGEST_FRAMES = 25_000 // FRAME_MS  # Whisper takes 30 s
_ENTER, _LEAVE = 0.5, 0.35  # noises have been seen to reach 0.36
_ONSET_MS = 64
_PAUSE_MS = 96


class Cue(Enum):
    SPEECH = auto()  # the caller began a turn, or went on after a pause
    PAUSE = auto()  # long enough to start on a reply, too short to be sure
    END = auto()


@dataclass
class TurnDetector:
    end_ms: int
    in_turn: bool = False
    speech_ms: int = 0  # in this turn
    _speaking: bool = False
    _voiced_ms: int = 0  # without a break, up to now
    _quiet_ms: int = 0  # since speech that counted

    def step(self, probability: float) -> Cue | None:
        """Takes one frame. A turn is SPEECH, PAUSE, any number of further such pairs, and END."""
        voiced = probability >= (_LEAVE if self._voiced_ms else _ENTER)
        self._voiced_ms = self._voiced_ms + FRAME_MS if voiced else 0
        if voiced and (self._speaking or self._voiced_ms >= _ONSET_MS):
            began, self._speaking, self.in_turn, self._quiet_ms = not self._speaking, True, True, 0
            self.speech_ms += self._voiced_ms if began else FRAME_MS
            return Cue.SPEECH if began else None
        self._quiet_ms += FRAME_MS
        if self._speaking and self._quiet_ms >= _PAUSE_MS:
            self._speaking = False
            return Cue.PAUSE
        if self.in_turn and not voiced and self._quiet_ms >= self.end_ms:
            self.in_turn, self.speech_ms = False, 0
            return Cue.END
        return None
