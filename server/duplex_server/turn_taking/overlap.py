"""One stretch of speech over a reply: its audio, and how far the recogniser has got with its words."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from duplex_model.engine import Samples
from duplex_model.speech.turns import FRAME_MS
from duplex_server.turn_taking.questions import Questions

END_MS = 320  # of silence
CLICK_MS = 128  # speech that ends sooner has no word in it
_FIRST_WORD_MS = 256  # of speech, before it is worth asking for its words
_NEXT_WORD_MS = 96
_MOST_FRAMES = 5000 // FRAME_MS


class OverlapSpeech:
    def __init__(self, frames: Iterable[Samples], speech_ms: int, questions: Questions, onset_s: float) -> None:
        """`onset_s` is a position in the reply that has these `questions`."""
        self.questions, self.onset_s = questions, onset_s
        self.speech_ms, self.silence_ms = speech_ms, 0
        self.has_words = False  # it is more than a noise
        self.interrupts = False  # by its words, unless it answers a question
        self.failed = False  # the recogniser refused or failed the latest request
        self.awaits_words = False
        self._frames = deque(frames, _MOST_FRAMES)
        self._requested_ms = 0
        self._unclear_ms = 0  # a partial transcript of this much speech decided nothing
        self._judged_ms = 0  # this much speech was recognised to its end

    @property
    def is_judged(self) -> bool:
        return self.speech_ms < CLICK_MS or self._judged_ms == self.speech_ms

    def add(self, frame: Samples, new_ms: int, *, quiet: bool) -> None:
        """A long silence is left out, so that the words are still there for a recogniser that is late."""
        self.speech_ms += new_ms
        self.silence_ms = 0 if new_ms else self.silence_ms + FRAME_MS
        if self.silence_ms <= END_MS or not quiet:
            self._frames.append(frame)

    def request(self, *, speaking: bool) -> "PartialRequest | None":
        """One is open at a time, until `awaits_words` is cleared."""
        has_grown = self.speech_ms >= max(_FIRST_WORD_MS, self._requested_ms + _NEXT_WORD_MS)
        if self.awaits_words or not (has_grown if speaking else not self.is_judged):
            return None
        self.awaits_words, self._requested_ms = True, self.speech_ms
        thorough = self._unclear_ms == self.speech_ms
        return PartialRequest(np.concatenate(self._frames), not speaking, thorough, self, self.speech_ms)

    def finish(self, request: "PartialRequest", *, unclear: bool) -> None:
        """Notes that the words of a `finished` request are known, or that they need a thorough one."""
        if unclear:
            self._unclear_ms = request.speech_ms
        else:
            self._judged_ms = request.speech_ms


@dataclass(frozen=True)
class PartialRequest:
    """Asks for an overlap's words. The answer goes to `TurnTracker.on_partial`."""

    samples: Samples
    finished: bool  # the caller has paused
    thorough: bool  # a partial transcript was unclear, so this asks for a full one
    overlap: OverlapSpeech
    speech_ms: int
