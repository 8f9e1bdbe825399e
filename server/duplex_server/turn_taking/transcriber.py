"""The caller's words, phrase by phrase, beside an engine that gives no transcripts itself."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

import numpy as np

from duplex_model.engine import Notice, Samples, Transcript
from duplex_model.speech.turns import LONG_FRAMES, LONGEST_FRAMES, MARGIN_FRAMES, Cue, TurnDetector

_END_MS = 600
_ONSET_MS = 128
_WAITING_PHRASES = 8


class Transcriber:
    def __init__(
        self,
        recognise: Callable[[Samples], Awaitable[str | None]],
        tell: Callable[[Transcript | Notice], Awaitable[None]],
    ) -> None:
        self._recognise, self._tell = recognise, tell
        self._detector = TurnDetector(_END_MS)
        self._frames: deque[Samples] = deque()
        self._phrases: asyncio.Queue[Samples] = asyncio.Queue(_WAITING_PHRASES)
        self._lost_words = self._began_earlier = False
        self.has_speech = False

    def hear(self, frame: Samples, probability: float) -> None:
        speech_ms, cue = self._detector.speech_ms, self._detector.step(probability)
        self.has_speech |= self._detector.speech_ms > speech_ms
        self._frames.append(frame)
        length = len(self._frames)
        if not self.has_speech:
            if length > MARGIN_FRAMES:
                self._frames.popleft()
        elif cue is Cue.END or (cue is Cue.PAUSE and length >= LONG_FRAMES) or length >= LONGEST_FRAMES:
            self.end_phrase()

    def end_phrase(self) -> None:
        if self.has_speech and self._phrases.full():
            self._lost_words = True
        elif self.has_speech:
            self._phrases.put_nowait(np.concatenate(self._frames))
        self._clear()

    def mark_overlap(self) -> None:
        self._began_earlier = self._detector.speech_ms > _ONSET_MS

    def pass_over(self) -> None:
        """The overlap was an aside. If it was only the end of a longer phrase, that is kept."""
        if self._began_earlier:
            self.end_phrase()
        self._clear()

    def _clear(self) -> None:
        self._frames.clear()
        self.has_speech = False

    async def run(self) -> None:
        told, warned = 0, False
        while True:
            text = await self._recognise(await self._phrases.get())
            if text:
                told += 1
                await self._tell(Transcript(text, told))
            if (text is None or self._lost_words) and not warned:
                warned = True
                await self._tell(Notice("transcript_lost", "The recogniser is overloaded, and leaves words out."))
