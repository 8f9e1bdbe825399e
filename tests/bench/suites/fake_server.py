"""A stand-in for a call with a server that talks and judges interruptions, for use in simulated time."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass

import numpy as np

from duplex_bench.client import Audio, CallFailedError, Duck, Flush, Text, Transcript, TurnEnd, Unduck

WORDS = 0.5  # the level of a clip that means "stop"; other clips have half of it, and the reply's echo less still
_SPEECH = np.full(4800, 0.3, np.float32)


@dataclass
class FakeServer:
    """By default it is faultless. It hears 40 ms at a time, so its counts are of those chunks."""

    stop_after: float = 10
    stops_for: float = 0.4  # the least level
    ducks_for: float = 0.2
    unducks: bool = True
    answers: bool = True
    answers_anything: bool = False  # once its reply is over
    reply_s: float = 6
    breaks: bool = False
    text: str = "Once"

    def __post_init__(self):
        self.extensions = {"playback": True}
        self.acks, self.calls, self.levels = [], [], []

    @asynccontextmanager
    async def connect(self, **options):
        self.calls.append(options)
        self._events, self._speaking = asyncio.Queue(), None
        self._reply = self._loud = self._quiet = 0
        self._ducked = self._owes = False
        try:
            yield self
        finally:
            self._stop()

    async def receive(self):
        event = await self._events.get()
        if self.breaks:
            raise CallFailedError("session_failed: Out of memory.")
        return event

    async def send_text(self, text):
        self._begin()

    async def ack(self, reply, played_ms):
        self.acks.append((len(self.calls), reply, played_ms))

    async def cancel(self, reply, played_ms):
        self._stop()

    async def send_audio(self, samples):
        self.levels.append(level := float(np.abs(samples).max()))
        loud = level >= self.ducks_for
        self._loud, self._quiet = (self._loud + 1, 0) if loud else (0, self._quiet + 1)
        if self._loud == 1 and self._speaking:
            self._ducked = True
            self._events.put_nowait(Duck(self._reply))
        self._owes |= loud and self.answers_anything
        if self._loud >= self.stop_after and level >= self.stops_for and self._speaking:
            self._stop()
            self._owes = self.answers
        if self._quiet == 5 and self._ducked and self.unducks:
            self._ducked = False
            self._events.put_nowait(Unduck(self._reply))
        if self._quiet >= 15 and self._owes and not self._speaking:
            self._owes = False
            self._events.put_nowait(Transcript("item", "Words.", True))
            self._begin()

    def _begin(self):
        self._stop()
        self._reply += 1
        self._speaking = asyncio.create_task(self._speak())

    def _stop(self):
        if self._speaking:
            self._speaking.cancel()
            self._speaking, self._ducked = None, False
            self._events.put_nowait(Flush(self._reply))
            self._events.put_nowait(TurnEnd(self._reply))

    async def _speak(self):
        await asyncio.sleep(0.3)
        self._events.put_nowait(Text(self.text, self._reply))
        for _ in range(round(self.reply_s / 0.2)):
            self._events.put_nowait(Audio(4800, lambda: _SPEECH, self._reply))
            await asyncio.sleep(0.2)
        self._events.put_nowait(TurnEnd(self._reply))
        self._speaking = None
