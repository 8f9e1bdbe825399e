"""Transcribes the caller's turns, in order, for an engine that gives no transcripts itself."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

import numpy as np

from duplex_model.channel import Channel
from duplex_model.engine import Input, Notice, Output, Recognised, Transcript, Usage
from duplex_server.coordinator.coordinator import Coordinator, RemoteCoordinator
from duplex_server.turn_taking.tracker import Utterance

_LOST = Notice("transcript_lost", "The recogniser is overloaded or has failed, and has left words out.")
_WAITING_UTTERANCES = 8


class Transcriber:
    def __init__(self, coordinator: Coordinator | RemoteCoordinator, language: str | None) -> None:
        self.awaited = False  # by the client, a backend or tools; otherwise the transcripts are only kept
        self._coordinator, self._language = coordinator, language
        self._utterances: asyncio.Queue[tuple[Utterance, str]] = asyncio.Queue(_WAITING_UTTERANCES)
        self._lost_words = False
        self._turn_so_far = Recognised()  # the latest piece of a long turn that is still open
        self._recognising = asyncio.Lock()
        self._latest: dict[tuple[float, float], Recognised] = {}  # one, by where its speech began and ended

    async def add(self, utterance: Utterance, item: str) -> None:
        """If the recogniser is far behind, this waits rather than lose an awaited transcript."""
        if self._utterances.full() and not self.awaited:
            self._lost_words = True
        else:
            await self._utterances.put((utterance, item))

    async def catch_up(self) -> None:
        await self._utterances.join()

    async def words_so_far(self, speech: Utterance | None) -> Recognised:
        """In a pause. If the turn ends there, its transcript costs no second run."""
        if speech is None:  # the pause has just ended a piece of a long turn
            await self.catch_up()
            return self._turn_so_far
        is_behind = self._recognising.locked() or not self._utterances.empty()
        words = None if is_behind else await self._recognise(speech, awaited=False)
        return Recognised.joined([self._turn_so_far, words or Recognised()])

    async def run(self, send: Callable[[Transcript | Notice], Awaitable[None]]) -> None:
        turns, unfinished = 0, False
        while True:
            utterance, item = await self._utterances.get()
            words = await self._recognise(utterance, awaited=self.awaited) if utterance.frames else Recognised()
            self._turn_so_far = words if words and not utterance.last else Recognised()
            text = words.text if words else ""
            if text or (utterance.last and unfinished):  # the end of a long turn is sent even if it has no words
                turns, unfinished = turns + 1, not utterance.last
                await send(Transcript(text, turns, utterance.ended_s, utterance.last, item, utterance.began_s))
            if words is None or self._lost_words:
                self._lost_words = False
                await send(_LOST)
            self._utterances.task_done()

    async def _recognise(self, speech: Utterance, *, awaited: bool) -> Recognised | None:
        async with self._recognising:
            if (span := (speech.began_s, speech.ended_s)) in self._latest:
                return self._latest.pop(span)
            words = await self._coordinator.recognise(np.concatenate(speech.frames), self._language, awaited)
            self._latest = {} if words is None or speech.last else {span: words}
            return words


class NoConversation:
    """Stands in for the engine in a call that is only transcribed."""

    prompt_usage = Usage()

    def __init__(self) -> None:
        self._outputs = Channel[Output](1)

    async def send(self, item: Input) -> None:
        pass

    def outputs(self) -> AsyncIterator[Output]:
        return aiter(self._outputs)

    async def close(self) -> None:
        self._outputs.close()
