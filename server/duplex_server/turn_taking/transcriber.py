"""The caller's words, phrase by phrase, beside an engine that gives no transcripts itself."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import numpy as np

from duplex_model.engine import Notice, Samples, Transcript, TurnRules
from duplex_model.speech.turns import LONG_FRAMES, LONGEST_FRAMES, MARGIN_FRAMES, Cue, TurnDetector

_END_MS = 600
_ONSET_MS = 128
_WAITING_PHRASES = 8


class _Phrase(NamedTuple):
    frames: list[Samples]
    heard_s: float
    last: bool


class Transcriber:
    def __init__(
        self,
        recognise: Callable[[Samples], Awaitable[str | None]],
        tell: Callable[[Transcript | Notice], Awaitable[None]],
    ) -> None:
        self._recognise, self._tell = recognise, tell
        self._detector = TurnDetector(_END_MS)
        self._frames: deque[Samples] = deque()
        self._phrases: asyncio.Queue[_Phrase] = asyncio.Queue(_WAITING_PHRASES)
        self._lost_words = self._began_earlier = False
        self._has_sound = self._unfinished = False
        self._ends_at_silence = True
        self._heard_s = 0.0

    @property
    def has_speech(self) -> bool:
        """Whether a phrase has begun, and is yet to be ended."""
        return self._has_sound or self._unfinished

    def follow(self, rules: TurnRules) -> None:
        self._ends_at_silence, self._detector.end_ms = rules.detects, rules.end_ms or self._detector.end_ms

    def hear(self, frame: Samples, probability: float, heard_s: float) -> None:
        speech_ms, cue = self._detector.speech_ms, self._detector.step(probability)
        if self._detector.speech_ms > speech_ms:
            self._has_sound, self._heard_s = True, heard_s
        self._frames.append(frame)
        length = len(self._frames)
        if cue is Cue.END and self._ends_at_silence:
            self.end_phrase()
        elif not self._has_sound:
            if length > MARGIN_FRAMES:
                self._frames.popleft()
        elif (cue is Cue.PAUSE and length >= LONG_FRAMES) or length >= LONGEST_FRAMES:
            self.end_phrase(last=False)

    def end_phrase(self, *, last: bool = True) -> None:
        if self.has_speech and self._phrases.full():
            self._lost_words = True
        elif self.has_speech:
            self._phrases.put_nowait(_Phrase([*self._frames] * self._has_sound, self._heard_s, last))
        self._unfinished = not last
        self.forget()

    def mark_overlap(self) -> None:
        self._began_earlier = self._detector.speech_ms > _ONSET_MS

    def pass_over(self) -> None:
        """The overlap was an aside. If it was only the end of a longer phrase, that is kept."""
        if self._began_earlier:
            self.end_phrase()
        self.forget()

    def forget(self) -> None:
        self._frames.clear()
        self._has_sound = False

    async def run(self) -> None:
        told, warned, unfinished = 0, False, False
        while True:
            frames, heard_s, last = await self._phrases.get()
            text = await self._recognise(np.concatenate(frames)) if frames else ""
            if text or (last and unfinished):  # the end of a long speech is told even if it has no words
                told, unfinished = told + 1, not last
                await self._tell(Transcript(text or "", told, heard_s, last))
            if (text is None or self._lost_words) and not warned:
                warned = True
                await self._tell(Notice("transcript_lost", "The recogniser is overloaded, and leaves words out."))
