"""One attempt at an answer: composed as fast as the models go, and sent at the pace of speech."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass

from duplex_model.cascade.chat import MAX_REPLY_TOKENS, Chat, ChatError
from duplex_model.cascade.clauses import Clauses
from duplex_model.cascade.clock import CallClock
from duplex_model.cascade.memory import Memory
from duplex_model.cascade.parts import Parts
from duplex_model.cascade.settings import CascadeSettings
from duplex_model.channel import Channel
from duplex_model.engine import OUTPUT_RATE, Samples
from duplex_model.speech.spoken_text import SpokenText

_PIECE_SAMPLES = OUTPUT_RATE // 5
_LEAD_S = 0.3  # what a player has in hand when the next piece leaves; a player that cannot flush plays it out


@dataclass(frozen=True)
class Clause:
    text: str
    audio: Samples | None


class Reply:
    """Composing changes no memory, so a reply that turns out to be premature is simply cancelled."""

    def __init__(
        self, parts: Parts, chat: Chat, memory: Memory, settings: CascadeSettings, words: Awaitable[list[str]]
    ) -> None:
        self._parts, self._chat, self._memory, self._settings, self._words = parts, chat, memory, settings, words
        self.said = ""
        self.recognised, self.begun = asyncio.Event(), asyncio.Event()  # begun: a first clause is ready, or none comes
        self.clauses = 0
        self.failure: ChatError | None = None
        self.timings_ms: dict[str, float] = {}  # up to the first clause
        self._ready = Channel[Clause](MAX_REPLY_TOKENS)
        self._sent = SpokenText()  # the clauses that have begun to leave
        self._sent_samples = 0
        self._played_out_at = 0.0
        self._lap_at = time.perf_counter()

    async def compose(self) -> None:
        self.said = " ".join(filter(None, await self._words))
        self._lap("recognition")
        self.recognised.set()
        if self.said:
            try:
                await self._write()
            except ChatError as error:
                self.failure = error
        self._ready.end()
        self.begun.set()

    async def play(self, clock: CallClock, send: Callable[[str, Samples | None], Awaitable[None]]) -> None:
        """Sends each clause's text with the first piece of its sound."""
        async for clause in self._ready:
            audio = clause.audio if clause.audio is not None and len(clause.audio) else None
            length = 0 if audio is None else len(audio)
            for start in range(0, max(1, length), _PIECE_SAMPLES):
                await clock.sleep_until(self._played_out_at - _LEAD_S)
                await send("" if start else clause.text, None if audio is None else audio[start:][:_PIECE_SAMPLES])
                if not start:
                    self._sent.add(clause.text, length)
                samples = min(_PIECE_SAMPLES, length - start)
                self._sent_samples += samples
                self._played_out_at = max(self._played_out_at, clock.now()) + samples / OUTPUT_RATE

    def heard(self, played_s: float | None = None) -> str:
        """The words in the first `played_s` of the sound that has been sent."""
        sent_s = self._sent_samples / OUTPUT_RATE
        return self._sent.heard(sent_s if played_s is None else min(played_s, sent_s))

    async def _write(self) -> None:
        settings, clauses = self._settings, Clauses()
        if refusal := self._memory.prompt.refusal(self.said):
            for clause in clauses.feed(refusal) + clauses.finish():
                await self._voice(clause)
            return
        pieces = self._chat.reply(
            self._memory.request(self.said),
            max_tokens=settings.reply_tokens,
            temperature=settings.temperature,
            seed=settings.seed,
        )
        async with aclosing(pieces):
            async for piece in pieces:
                for clause in clauses.feed(piece):
                    await self._voice(clause)
        for clause in clauses.finish():
            await self._voice(clause)

    async def _voice(self, text: str) -> None:
        self._lap("chat")
        audio = None
        if self._parts.speak and self._settings.generate_audio:
            audio = await self._parts.run(self._parts.speak, text)
            self._lap("synthesis")
        await self._ready.put(Clause(text, audio))
        self.clauses += 1
        self.begun.set()

    def _lap(self, stage: str) -> None:
        now = time.perf_counter()
        self.timings_ms.setdefault(stage, 1000 * (now - self._lap_at))
        self._lap_at = now
