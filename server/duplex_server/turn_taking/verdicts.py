"""Gets the turn model's verdict and the caller's words for each pause that may end a turn, beside the call's audio."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from duplex_model.engine import AskWords, Recognised, Samples, Words
from duplex_model.speech.end_of_turn import CandidateEnd

Score = Callable[[Samples], Awaitable[float | None]]
"""None if the model has failed or has no time."""

Recognise = Callable[[], Awaitable[Recognised]]


class Verdicts:
    """A call has one job with the model at a time. Pauses that have passed meanwhile are skipped."""

    def __init__(self, score: Score, *, engine_has_words: bool) -> None:
        self._score, self._engine_has_words = score, engine_has_words
        self._latest: CandidateEnd | None = None
        self._recognise: Recognise | None = None
        self._asked = self._scored = 0
        self._waiting, self._known = asyncio.Event(), asyncio.Event()

    def ask(self, candidate: CandidateEnd, recognise: Recognise | None = None) -> list[AskWords]:
        """Returns what to send to the engine. `recognise` is for an engine that has no words."""
        self._latest, self._recognise, self._asked = candidate, recognise, self._asked + 1
        candidate.words = None if self._engine_has_words or recognise else Recognised()
        self._known.clear()
        self._waiting.set()
        return [AskWords(self._asked)] * self._engine_has_words

    def on_words(self, words: Words) -> None:
        if self._latest and words.number == self._asked:
            self._latest.words = words.so_far
            self._check()

    async def wait(self, seconds: float) -> None:
        if not self._known.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._known.wait(), seconds)

    async def run(self) -> None:
        while True:
            await self._waiting.wait()
            self._waiting.clear()
            candidate, recognise, number = self._latest, self._recognise, self._asked
            assert candidate
            candidate.probability = await self._score(candidate.samples)
            if recognise and number == self._asked:
                candidate.words = await recognise()
            self._scored = number
            self._check()

    def _check(self) -> None:
        if self._latest and self._scored == self._asked and self._latest.words is not None:
            self._known.set()
