"""A person on a call, simulated: a microphone that runs in real time, and a player that obeys the server."""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from duplex_bench.client import Audio, Call, Duck, Event, Flush, Notice, Text, TurnEnd, Unduck
from duplex_bench.client.events import is_later
from duplex_bench.errors import CallFailedError
from duplex_bench.simulation.caller import Clock
from duplex_bench.simulation.player import Player
from duplex_bench.suites.turns.clips import Clip
from duplex_model.engine import INPUT_RATE, Samples

CHUNK_SAMPLES = 40 * INPUT_RATE // 1000
_FLOOR = 0.001  # RMS, -60 dB
_CLOSING_S = 2.0  # for the server to end a cancelled reply
_MAX_LOGGED = 10_000


@dataclass
class Listener:
    """Its times are seconds since its microphone opened. The microphone runs while `until` is awaited."""

    call: Call
    player: Player
    clock: Clock
    acks: bool
    rng: np.random.Generator
    log: list[tuple[float, Event]] = field(default_factory=list)  # all but sound
    warnings: Counter[str] = field(default_factory=Counter)
    ducked: bool = False
    newest: int = 0  # the latest reply of which words or sound have come
    longest_delay_s: float = 0.0  # of a chunk behind its time
    _ended: int = 0
    _sent_samples: int = 0
    _saying: tuple[int, Samples] | None = None  # with the place of its first sample

    def __post_init__(self) -> None:
        self._opened_s = self.clock()
        self._receiving = asyncio.create_task(self._receive())

    @property
    def now_s(self) -> float:
        return self.clock() - self._opened_s

    async def leave(self) -> None:
        self._receiving.cancel()
        await asyncio.gather(self._receiving, return_exceptions=True)

    def say(self, clip: Clip, at_s: float) -> float:
        """Returns when its first audible sample will be captured: at `at_s`, unless that is too soon."""
        lead = clip.audible[0]
        start = max(round(at_s * INPUT_RATE) - lead, self._sent_samples)
        self._saying = start, clip.samples
        return (start + lead) / INPUT_RATE

    async def until(self, deadline_s: float, done: Callable[[], object] = lambda: False) -> bool:
        """Returns whether `done` came true in time."""
        while not done() and self.now_s < deadline_s:
            await self._send_chunk()
        return bool(done())

    async def hush(self) -> None:
        """Presses the stop button, if a reply is under way."""
        number, last = self.newest, self.player.replies[-1] if self.player.replies else None
        if number == self._ended and (last is None or self.player.is_over(last, self.now_s)):
            return
        self.player.flush(self.now_s, number)
        await self.call.cancel(number, 1000 * last.played_s(self.now_s) if last and last.number == number else 0)
        await self.until(self.now_s + _CLOSING_S, lambda: self._ended == number)
        self.ducked = False

    async def _send_chunk(self) -> None:
        first = self._sent_samples
        self._sent_samples += CHUNK_SAMPLES
        sound = self.rng.normal(0, _FLOOR, CHUNK_SAMPLES)
        if self._saying and (offset := self._saying[0] - first) < CHUNK_SAMPLES:
            part = self._saying[1][max(0, -offset) : CHUNK_SAMPLES - offset]
            sound[max(0, offset) :][: len(part)] += part
        due_s = self._sent_samples / INPUT_RATE
        await asyncio.sleep(max(0.0, due_s - self.now_s))
        if self._receiving.done():
            self._receiving.result()
        self.longest_delay_s = max(self.longest_delay_s, self.now_s - due_s)
        if self.player.room:
            sound += self.player.room.echo(first / INPUT_RATE, CHUNK_SAMPLES)
        await self.call.send_audio(sound.clip(-1, 1))
        if self.acks and (progress := self.player.due_ack(self.now_s)):
            await self.call.ack(*progress)

    async def _receive(self) -> None:
        while len(self.log) < _MAX_LOGGED:
            event = await self.call.receive()
            self.player.take(event, now_s := self.now_s)
            if not isinstance(event, Audio):
                self.log.append((now_s, event))
            match event:
                case Duck() | Unduck() | Flush():
                    self.ducked = isinstance(event, Duck)
                case Text(reply=int(number)) | Audio(reply=int(number)) if is_later(number, self.newest):
                    self.newest = number
                case Notice():
                    self.warnings[str(event)] += 1
                case TurnEnd():
                    self._ended = self.newest
        raise CallFailedError(f"the server sent over {_MAX_LOGGED} events in a short call")
