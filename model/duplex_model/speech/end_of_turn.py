"""Ends a turn after a short silence if the caller sounds finished, and after a long one if not."""

import re
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from duplex_model.engine import Eagerness, Recognised, Samples
from duplex_model.speech.activity import FRAME_SAMPLES
from duplex_model.speech.turn_model import HEARD_SAMPLES
from duplex_model.speech.turns import FRAME_MS, MARGIN_FRAMES, TurnDetector

ASK_MS = 192  # of silence, after which the turn model is asked
FINISHED = 0.5  # the probability from which the caller sounds finished

# English. No sentence ends with the first, and only a question about their object with the second.
_NEVER_LAST = re.compile(r"(?<!\S)(?:a|an|(?i:the|and|or|but|because|if|than|my|your|our|their|u+m+|u+h+|erm))\W*$")
_PREPOSITION_LAST = re.compile(r"(?<!\S)(?:of|with|for|from|at|into)\W*$")
_ASKS_FOR_OBJECT = re.compile(r"\b(?:what|who|whom|where|which|how)\b[^.?!]*[.?!]?$", re.IGNORECASE)
_SELDOM_LAST = re.compile(
    r"(?<!\S)(?:to|in|on|by|about|is|are|was|were|some|like|have|want|need)$"
)  # without a full stop
_LONE_OPENER = re.compile(r"\W*(?:what|who|where|when|why|which|how|so|well)\W*", re.IGNORECASE)
_TRAILS_OFF = ("...", "…", ",", "，", "、", "-", "—")  # noqa: RUF001
_DIGIT = r"(?:\d|\b(?:zero|oh|one|two|three|four|five|six|seven|eight|nine)\b)"
_LAST_DIGITS = re.compile(rf"(?:{_DIGIT}[\s,.()-]*)+$", re.IGNORECASE)
_DICTATES = re.compile(r"\b(?:number|phone|telephone|mobile|cell|call|reach|dial|card|account)\b|\d-\d", re.IGNORECASE)
_PHONE_DIGITS, _CARD_DIGITS, _GROUP_DIGITS = 10, 15, 3
_READ_CHARACTERS = 120


def chance_of_end(probability: float | None, words: Recognised) -> float | None:
    """The turn model's, unless the last word is in doubt or the only word is one that opens a sentence.

    Smart Turn hears the start of "What ... is the capital of France?" as a whole question.
    """
    return 0 if words.doubtful_end or _LONE_OPENER.fullmatch(words.text) else probability


class Waits(NamedTuple):
    """The silence that ends a turn."""

    finished_ms: int
    unsure_ms: int  # the caller does not sound finished
    unfinished_ms: int  # their words are not
    timer_ms: int  # without a turn model

    def choose(self, probability: float | None, has_open_words: bool, finished: float = FINISHED) -> int:
        if has_open_words:
            return self.unfinished_ms
        if probability is None:
            return self.timer_ms
        return self.finished_ms if probability >= finished else self.unsure_ms


WAITS: dict[Eagerness, Waits] = {
    "low": Waits(2000, 3000, 5000, 2000),
    "medium": Waits(350, 1200, 2000, 600),
    "high": Waits(250, 600, 1200, 400),
}


def is_unfinished(words: str) -> bool:
    """Whether a transcript stops in mid-sentence or in mid-number. Whisper puts a full stop after either."""
    words = words.strip()[-_READ_CHARACTERS:]
    if words.endswith(_TRAILS_OFF) or _NEVER_LAST.search(words) or _SELDOM_LAST.search(words):
        return True
    if _PREPOSITION_LAST.search(words):
        return not _ASKS_FOR_OBJECT.search(words)
    if not (last := _LAST_DIGITS.search(words)) or not (last.start() == 0 or _DICTATES.search(words)):
        return False
    digits = len(re.findall(_DIGIT, last[0], re.IGNORECASE))
    return _GROUP_DIGITS <= digits < (_CARD_DIGITS if "card" in words.lower() else _PHONE_DIGITS)


@dataclass(eq=False)
class CandidateEnd:
    """A silence that may be the end of a turn. Whoever judges it fills in the rest."""

    samples: Samples = field(repr=False)  # for the turn model
    probability: float | None = None
    words: Recognised | None = None  # of the turn so far; empty if there is no transcript, and None until that is known


class ModelledEnd:
    """An `EndOfTurnPolicy`. It runs no model itself: each pause is handed out once, and its verdict may come late."""

    def __init__(self, waits: Waits) -> None:
        self.waits = waits
        self.candidate: CandidateEnd | None = None
        self._frames: deque[Samples] = deque(maxlen=HEARD_SAMPLES // FRAME_SAMPLES + waits.unsure_ms // FRAME_MS)

    def is_over(self, silence_ms: int) -> bool:
        if (candidate := self.candidate) is None:
            return silence_ms >= self.waits.timer_ms
        if candidate.words is None:
            return silence_ms >= self.waits.unsure_ms
        probability = chance_of_end(candidate.probability, candidate.words)
        return silence_ms >= self.waits.choose(probability, is_unfinished(candidate.words.text))

    def add(self, frame: Samples, detector: TurnDetector) -> None:
        """Takes each frame after the detector."""
        self._frames.append(frame)
        if detector.speaking or not detector.in_turn:
            self.candidate = None
        while not detector.in_turn and len(self._frames) > MARGIN_FRAMES:
            self._frames.popleft()

    def new_candidate(self, detector: TurnDetector) -> CandidateEnd | None:
        if self.candidate or not (detector.in_turn and self._frames) or detector.silence_ms < ASK_MS:
            return None
        frames = list(self._frames)[: max(1, len(self._frames) - (detector.silence_ms - ASK_MS) // FRAME_MS)]
        self.candidate = CandidateEnd(np.concatenate(frames)[-HEARD_SAMPLES:])
        return self.candidate
