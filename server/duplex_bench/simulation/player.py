"""A caller's simulated player, and the room that echoes it into the microphone.

Playback is computed from the times at which audio arrives, so it needs no timer.
"""

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from duplex_bench.client.events import Audio, Duck, Event, Flush, Lead, TurnEnd, Unduck, UnitDone, is_later
from duplex_bench.errors import CallFailedError
from duplex_model.engine import INPUT_RATE, OUTPUT_RATE, Samples
from duplex_server.telemetry.playout import LONGEST_LEAD_S, Jitter

ECHO_GAIN = 10 ** (-10 / 20)
FADE_S = 0.02
_MAX_PIECES = 8192  # over five minutes of 40 ms packets
_MARGIN = 12  # samples at OUTPUT_RATE that the filter reaches to each side
# A low-pass at 7.2 kHz for 48 kHz, the rate that both others divide.
_TAPS = np.sinc(0.3 * np.arange(-2 * _MARGIN, 2 * _MARGIN + 1)) * np.hanning(4 * _MARGIN + 1)
_TAPS *= 2 * ECHO_GAIN / _TAPS.sum()
_PHASES = np.stack([np.pad(_TAPS[::2], (0, 1)), np.pad(_TAPS[1::2], (2, 0))], axis=1)  # two samples for each three
AUDIBLE_LEVEL = 0.01  # -40 dB of full scale, above a vocoder's idle hiss
DUCKED_GAIN = 0.2
ACK_INTERVAL_S = 0.25
_ROUNDING_S = 1e-6  # a piece that comes just as it is needed leaves no gap


def mix_into(chunk: NDArray[np.floating[Any]], samples: Samples, offset: int) -> None:
    """Adds the part of `samples` that falls within `chunk`, where the first sample belongs at `offset`."""
    part = samples[max(0, -offset) : max(0, len(chunk) - offset)]
    chunk[max(0, offset) :][: len(part)] += part


class Room:
    """Gives back what is played, `delay_ms` later and 10 dB down. Times are seconds on any one clock."""

    def __init__(self, delay_ms: int) -> None:
        self.delay_ms = delay_ms
        self._pieces: deque[tuple[int, Samples]] = deque()  # each with its first sample's position on that clock
        self._gains = deque([(0.0, 1.0)], maxlen=64)  # corners of the volume's curve

    def play(self, at_s: float, samples: Samples) -> None:
        if len(self._pieces) >= _MAX_PIECES:
            raise CallFailedError("the server sent minutes of speech ahead of its time")
        self._pieces.append((round(at_s * OUTPUT_RATE), samples))

    def fade(self, at_s: float, gain: float) -> None:
        now = float(self._gain(at_s))
        while self._gains and self._gains[-1][0] >= at_s:
            self._gains.pop()
        self._gains += [(at_s, now), (at_s + FADE_S, gain)]

    def cut(self, at_s: float) -> None:
        end = round(at_s * OUTPUT_RATE)
        self._pieces = deque((start, samples[: end - start]) for start, samples in self._pieces if start < end)

    def echo(self, from_s: float, count: int) -> Samples:
        """What the microphone gets of it, at `INPUT_RATE`. Ask in order, and for an even `count`."""
        first = round((from_s - self.delay_ms / 1000) * OUTPUT_RATE) - _MARGIN
        played = np.zeros(count * OUTPUT_RATE // INPUT_RATE + 2 * _MARGIN)
        while self._pieces and self._pieces[0][0] + len(self._pieces[0][1]) <= first:
            self._pieces.popleft()
        for start, samples in self._pieces:
            if (offset := start - first) >= len(played):
                break
            mix_into(played, samples, offset)
        if not played.any():
            return np.zeros(count, np.float32)
        steady_s, gain = self._gains[-1]
        is_steady = steady_s <= first / OUTPUT_RATE
        played *= gain if is_steady else self._gain((first + np.arange(len(played))) / OUTPUT_RATE)
        windows = np.ndarray(
            (count // 2, len(_PHASES)), played.dtype, played, 0, (3 * played.itemsize, played.itemsize)
        )
        echo: Samples = windows.dot(_PHASES).astype(np.float32).ravel()
        return echo

    def _gain(self, at_s: float | NDArray[np.float64]) -> NDArray[np.float64]:
        corners_s, gains = np.array(self._gains).T
        return np.asarray(np.interp(at_s, corners_s, gains))


@dataclass(frozen=True)
class Underrun:
    at_s: float  # when the player ran dry
    gap_ms: float


@dataclass
class Reply:
    unit: int | None  # its first speaking unit, if its audio comes in units
    arrived_s: float  # its first audio
    ends_s: float  # when all that has come of it will have been played
    audible_s: float | None = None  # None: all of it was silence
    samples: int = 0
    underruns: list[Underrun] = field(default_factory=list)
    number: int | None = None  # the server's
    flushed: bool = False
    lead_ms: float = 0  # for which the player held it

    def played_s(self, now_s: float) -> float:
        return max(0.0, self.samples / OUTPUT_RATE - max(0.0, self.ends_s - now_s))


@dataclass
class Player:
    """Holds a reply's first audio for `buffer_ms`, and until the reply before it has played out."""

    buffer_ms: float = 0  # each `Lead` replaces it
    replies: list[Reply] = field(default_factory=list)
    room: Room | None = None  # gets the audio, which is otherwise not kept
    jitter_ms: float = 0  # each event is delivered up to this late, in order
    rng: random.Random = field(default_factory=lambda: random.Random(0))
    _open: Reply | None = None
    _delivered_s: float = 0.0
    _jitter: Jitter = field(default_factory=Jitter)  # that of `jitter_ms`, which the client could not measure
    _acked: int = 0  # replies whose end the server has been sent
    _ack_due_s: float = 0.0

    def on_event(self, event: Event, now_s: float) -> None:
        """Does what the event asks of a player, if anything."""
        received_s = now_s
        if self.jitter_ms:
            now_s = self._delivered_s = max(self._delivered_s, now_s + self.rng.random() * self.jitter_ms / 1000)
        match event:
            case Audio():
                self.play(now_s, event.sample_count, lambda: event.samples, event.reply)
            case UnitDone() if self.jitter_ms:
                self._jitter.add(now_s - received_s)
            case Lead():
                allowance_ms = 1000 * self._jitter.allowance_s(now_s - received_s)
                self.buffer_ms = min(event.lead_ms + allowance_ms, 1000 * LONGEST_LEAD_S)
            case TurnEnd():
                self.end_reply()
            case Flush():
                self.flush(now_s, event.reply)
            case Duck() | Unduck() if self.room:
                self.room.fade(now_s, DUCKED_GAIN if isinstance(event, Duck) else 1)

    def play(self, now_s: float, samples: int, decode: Callable[[], Samples], number: int | None = None) -> None:
        """Queues a piece. `decode` gives its audio, and without a room is called only until the reply is audible."""
        if self.replies and self.replies[-1].flushed and self.replies[-1].number == number:
            if self.room:
                decode()  # or this reply's sound would leak from the Opus decoder into the next one's start
            return
        reply = self._open if self._open and self._open.number == number else self._begin(now_s, number)
        # Running dry counts only now: had the reply ended instead, nothing would have been missing.
        if now_s > reply.ends_s + _ROUNDING_S:
            reply.underruns.append(Underrun(reply.ends_s, 1000 * (now_s - reply.ends_s)))
            reply.ends_s = now_s
        if reply.audible_s is None and (loud := np.abs(decode()) >= AUDIBLE_LEVEL).any():
            reply.audible_s = reply.ends_s + int(loud.argmax()) / OUTPUT_RATE
        if self.room:
            self.room.play(reply.ends_s, decode())
        reply.samples += samples
        reply.ends_s += samples / OUTPUT_RATE

    def end_reply(self) -> None:
        """No more of it will come. What is queued plays out."""
        self._open = None

    def flush(self, now_s: float, number: int) -> None:
        """Drops all that is queued, unless a later reply has begun to arrive."""
        if self.room:
            self.room.fade(now_s, 1)
        if not self.replies or is_later(self.replies[-1].number or 0, number):
            return
        for reply in self.replies[self._acked :]:
            if reply is self._open or reply.ends_s > now_s:
                reply.samples, reply.flushed = round(reply.played_s(now_s) * OUTPUT_RATE), True
                reply.ends_s = min(reply.ends_s, now_s)
                if reply.audible_s is not None and reply.audible_s > now_s:
                    reply.audible_s = None
        self._open, self._ack_due_s = None, now_s
        if self.room:
            self.room.cut(now_s)

    def is_over(self, reply: Reply, now_s: float) -> bool:
        return reply is not self._open and now_s >= reply.ends_s

    def due_ack(self, now_s: float) -> tuple[int, int] | None:
        """A reply's number and the milliseconds played of it: four times a second, after a flush, and at its end."""
        if now_s < self._ack_due_s or self._acked == len(self.replies):
            return None
        reply = self.replies[self._acked]
        if self.is_over(reply, now_s):
            self._acked += 1
        elif reply.played_s(now_s) < _ROUNDING_S:
            return None
        on_time = now_s < self._ack_due_s + ACK_INTERVAL_S  # then the beat is kept, however coarse the asking
        self._ack_due_s = (self._ack_due_s if on_time else now_s) + ACK_INTERVAL_S
        return reply.number or 0, round(1000 * reply.played_s(now_s))

    def _begin(self, now_s: float, number: int | None) -> Reply:
        free_s = self.replies[-1].ends_s if self.replies else now_s
        starts_s = max(now_s + self.buffer_ms / 1000, free_s)
        self._open = Reply(None, now_s, starts_s, number=number, lead_ms=round(self.buffer_ms, 2))
        self.replies.append(self._open)
        return self._open
