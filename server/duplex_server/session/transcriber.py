"""Transcribes the caller's turns, in order, for an engine that gives no transcripts itself."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

import numpy as np

from duplex_model.channel import Channel
from duplex_model.engine import Input, Notice, Output, Transcript, Usage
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
        self._turn_so_far = ""  # the latest piece of a long turn that is still open
        self._recognising = asyncio.Lock()
        self._latest: dict[tuple[float, float], str] = {}  # one text, by where its speech began and ended

    async def add(self, utterance: Utterance, item: str) -> None:
        """If the recogniser is far behind, this waits rather than lose an awaited transcript."""
        if self._utterances.full() and not self.awaited:
            self._lost_words = True
        else:
            await self._utterances.put((utterance, item))

    async def catch_up(self) -> None:
        await self._utterances.join()

    async def words_so_far(self, speech: Utterance | None) -> str:
        """In a pause. If the turn ends there, its transcript costs no second run."""
        if speech is None:  # the pause has just ended a piece of a long turn
            await self.catch_up()
        is_behind = self._recognising.locked() or not self._utterances.empty()
        text = await self._recognise(speech, awaited=False) if speech and not is_behind else ""
        return f"{self._turn_so_far} {text or ''}"

    async def run(self, send: Callable[[Transcript | Notice], Awaitable[None]]) -> None:
        turns, unfinished = 0, False
        while True:
            utterance, item = await self._utterances.get()
            text = await self._recognise(utterance, awaited=self.awaited) if utterance.frames else ""
            self._turn_so_far = "" if utterance.last else text or ""
            if text or (utterance.last and unfinished):  # the end of a long turn is sent even if it has no words
                turns, unfinished = turns + 1, not utterance.last
                await send(Transcript(text or "", turns, utterance.ended_s, utterance.last, item, utterance.began_s))
            if text is None or self._lost_words:
                self._lost_words = False
                await send(_LOST)
            self._utterances.task_done()

    async def _recognise(self, speech: Utterance, *, awaited: bool) -> str | None:
        async with self._recognising:
            if (span := (speech.began_s, speech.ended_s)) in self._latest:
                return self._latest.pop(span)
            text = await self._coordinator.transcribe(np.concatenate(speech.frames), self._language, awaited)
            self._latest = {} if text is None or speech.last else {span: text}
            return text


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
