"""Judges the caller's speech over a reply, in two steps. It reads no clock and does no I/O."""

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from duplex_model.engine import Samples
from duplex_model.speech.partial_transcript import PartialTranscript
from duplex_model.speech.turns import FRAME_MS, Cue, TurnDetector
from duplex_server.turn_taking.settings import Sensitivity
from duplex_server.turn_taking.words import interrupts

_LASTING_MS = {"low": 1800, "normal": 1100, "high": 700}  # of speech, which then interrupts whatever its words
_END_MS = 320
_SILENT = 0.2
_FIRST_WORD_MS = 256  # of speech, before it is worth asking for its words
_NEXT_WORD_MS = 96
_CLICK_MS = 128  # speech that ends sooner has no word in it
_PATIENCE_MS = 1000  # of silence, while the recogniser owes its answer
_MARGIN_FRAMES = 256 // FRAME_MS  # kept from before the onset, since the detector is late
_MOST_FRAMES = 3000 // FRAME_MS


class Verdict(Enum):
    ONSET = auto()  # duck
    INTERRUPTION = auto()  # cut the reply
    ASIDE = auto()  # carry on, and give it no answer
    OUTLASTED = auto()  # the reply is over, so the speech is an ordinary turn


@dataclass(frozen=True)
class Question:
    """Sound whose words would help to judge it."""

    samples: Samples
    finished: bool
    overlap: "_Overlap"
    speech_ms: int


@dataclass
class _Overlap:
    speech_ms: int
    quiet_ms: int = 0
    asking: bool = False
    asked_ms: int = 0
    settled_ms: int = 0  # this much speech was heard to its end, and was no interruption


class BargeIn:
    def __init__(self, sensitivity: Sensitivity, *, has_words: bool) -> None:
        self._sensitivity, self._has_words = sensitivity, has_words
        self._detector = TurnDetector(_END_MS)
        self._frames: deque[Samples] = deque(maxlen=_MOST_FRAMES)
        self._talking = False
        self._silent_ms = 0
        self._overlap: _Overlap | None = None
        self.interrupting = False  # from an interruption until its speaker stops

    @property
    def undecided(self) -> bool:
        return self._overlap is not None

    @property
    def at_rest(self) -> bool:
        """Whether nothing has lately come near to speech."""
        return self._silent_ms >= _END_MS and not self._overlap

    def hear(self, frame: Samples, probability: float, *, playing: bool) -> Verdict | None:
        speech_ms, cue = self._detector.speech_ms, self._detector.step(probability)
        new_ms = max(0, self._detector.speech_ms - speech_ms)
        self._talking = cue is Cue.SPEECH or (self._talking and cue is None)
        self.interrupting &= self._detector.in_turn
        self._silent_ms = self._silent_ms + FRAME_MS if probability < _SILENT else 0
        self._frames.append(frame)
        if not (overlap := self._overlap):
            while len(self._frames) > _MARGIN_FRAMES:
                self._frames.popleft()
            if not (new_ms and playing) or self.interrupting:
                return None
            self._overlap = _Overlap(new_ms)
            return Verdict.ONSET
        if not playing:
            return self._decide(Verdict.OUTLASTED)
        overlap.speech_ms += new_ms
        overlap.quiet_ms = 0 if new_ms else overlap.quiet_ms + FRAME_MS
        if overlap.speech_ms >= _LASTING_MS[self._sensitivity]:
            return self._decide(Verdict.INTERRUPTION)
        owed = self._has_words and overlap.speech_ms >= _CLICK_MS and overlap.settled_ms < overlap.speech_ms
        if not self._detector.in_turn and (not owed or overlap.quiet_ms >= _PATIENCE_MS):
            return self._decide(Verdict.ASIDE)
        return None

    def question(self) -> Question | None:
        """One is open at a time, until `answer`."""
        overlap = self._overlap
        if not overlap or not self._has_words or overlap.asking:
            return None
        if self._talking:
            due = overlap.speech_ms >= max(_FIRST_WORD_MS, overlap.asked_ms + _NEXT_WORD_MS)
        else:
            due = overlap.speech_ms >= _CLICK_MS and overlap.settled_ms < overlap.speech_ms
        if not due:
            return None
        overlap.asking, overlap.asked_ms = True, overlap.speech_ms
        return Question(np.concatenate(self._frames), not self._talking, overlap, overlap.speech_ms)

    def answer(self, question: Question, glimpse: PartialTranscript | None) -> Verdict | None:
        """`glimpse` is None if the recogniser had no time for it."""
        overlap = question.overlap
        overlap.asking = False
        if overlap is not self._overlap or glimpse is None:
            return None
        if interrupts(glimpse, self._sensitivity, finished=question.finished):
            return self._decide(Verdict.INTERRUPTION)
        if question.finished:
            overlap.settled_ms = question.speech_ms
        return None

    def forget(self) -> None:
        """The sound breaks off here."""
        self._detector, self._talking = TurnDetector(_END_MS), False
        self._overlap, self.interrupting = None, False
        self._frames.clear()

    def _decide(self, verdict: Verdict) -> Verdict:
        self._overlap = None
        self.interrupting = verdict is Verdict.INTERRUPTION and self._detector.in_turn
        return verdict
