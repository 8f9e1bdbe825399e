"""A reply that is generated as fast as possible and sent at the pace of speech, and the clock that paces it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from duplex_model.channel import Channel
from duplex_model.engine import OUTPUT_RATE, Notice, Samples, ToolCall
from duplex_model.speech.spoken_text import SpokenText

_PIECE_SAMPLES = OUTPUT_RATE // 5
_READY_SAMPLES = 60 * OUTPUT_RATE  # that may wait to be sent, however few clauses they are
_LEAD_S = 0.3  # audio that the player has buffered when the next chunk is sent


class CallClock:
    """The event loop's time, which `skip_to` can advance and `hold` can stop.

    A recording that is sent faster than real time skips the time in which the engine is idle. It therefore gets the
    same conversation as it would live, only sooner.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._origin = self._loop.time()
        self._held_at: float | None = None
        self._moved = asyncio.Event()

    @property
    def held(self) -> bool:
        return self._held_at is not None

    def now(self) -> float:
        return (self._loop.time() if self._held_at is None else self._held_at) - self._origin

    def skip_to(self, time_s: float) -> None:
        self._origin -= max(0, time_s - self.now())
        self._moved.set()

    def hold(self, held: bool) -> None:
        now = self.now()
        self._held_at = self._loop.time() if held else None
        self._origin = self._loop.time() - now
        self._moved.set()

    async def sleep_until(self, time_s: float) -> None:
        """Also waits while the clock is held."""
        while (left := time_s - self.now()) > 1e-4 or self._held_at is not None:
            self._moved.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(left if self._held_at is None else None):
                    await self._moved.wait()


class SentText:
    """The part of a reply that has been sent. A clause's text goes with its first chunk."""

    def __init__(self) -> None:
        self.text, self.samples = SpokenText(), 0

    @property
    def seconds(self) -> float:
        return self.samples / OUTPUT_RATE

    def heard(self, played_s: float | None = None) -> str:
        """The words in the first `played_s` of the audio."""
        return self.text.heard(self.seconds if played_s is None else min(played_s, self.seconds))


class Reply:
    def __init__(self, write: Callable[["Reply"], Awaitable[None]], ready_clauses: int) -> None:
        """`write` calls `set_question`, then `add` for each clause. `add` waits once `ready_clauses` are unsent."""
        self._write = write
        self.question = ""  # the caller's words that it answers, if they are known
        self.answers = 0  # the number of the `Respond` that asked for it
        self.recognised = asyncio.Event()
        self.begun = asyncio.Event()  # the first clause is ready, or none comes
        self.clauses = 0
        self.calls: tuple[ToolCall, ...] = ()  # set once they are all known
        self.called: tuple[ToolCall, ...] = ()  # the same, once they have been sent
        self.notices: list[Notice] = []  # that are yet to be sent
        self._warned: set[str] = set()
        self.failure: Notice | None = None  # why it has fewer words than it should, or none
        self.at_limit = False  # the token limit ended it
        self.timings_ms: dict[str, float] = {}  # up to the first clause
        self._ready = Channel[tuple[str, Samples | None]](ready_clauses)
        self.sent = SentText()
        self._samples, self._sent_some = 0, asyncio.Event()
        self._played_out_at = 0.0

    async def generate(self) -> None:
        await self._write(self)
        self._ready.end()
        self.begun.set()

    def set_question(self, question: str) -> None:
        self.question = question
        self.recognised.set()

    def warn(self, notice: Notice) -> None:
        """Once for each code."""
        if notice.code not in self._warned:
            self._warned.add(notice.code)
            self.notices.append(notice)

    async def add(self, text: str, audio: Samples | None) -> None:
        await self._ready.put((text, audio if audio is not None and len(audio) else None))
        self.clauses += 1
        self.begun.set()
        self._samples += 0 if audio is None else len(audio)
        while self._samples - self.sent.samples > _READY_SAMPLES:
            self._sent_some.clear()
            await self._sent_some.wait()

    async def play(self, clock: CallClock, send: Callable[[str, Samples | None], Awaitable[None]]) -> None:
        """Sends each clause's text with the first piece of its audio."""
        async for text, audio in self._ready:
            length = 0 if audio is None else len(audio)
            for start in range(0, max(1, length), _PIECE_SAMPLES):
                await clock.sleep_until(self._played_out_at - _LEAD_S)
                await send("" if start else text, None if audio is None else audio[start:][:_PIECE_SAMPLES])
                if not start:
                    self.sent.text.add(text, length)
                samples = min(_PIECE_SAMPLES, length - start)
                self.sent.samples += samples
                self._sent_some.set()
                self._played_out_at = max(self._played_out_at, clock.now()) + samples / OUTPUT_RATE
