"""A call's audio in both directions: Opus packets at one end, and samples at 24 kHz at the other."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterator
from fractions import Fraction
from itertools import islice
from typing import Any

import av
import numpy as np
from aiortc import MediaStreamTrack

from duplex_model.engine import OUTPUT_RATE, Samples
from duplex_server.errors import MalformedError
from duplex_server.media.opus import OpusDecoder, OpusEncoder

_RTP_RATE = 48_000
_FRAME_MS = 20
_FRAME = OUTPUT_RATE * _FRAME_MS // 1000
_HELD_PACKETS = 2  # behind a missing one, which may only be out of order
_LONGEST_GAP = OUTPUT_RATE  # a longer one is not made up for
_SHORTEST_OUTAGE = OUTPUT_RATE // 2  # of lost audio, which can hold a whole word
_FADE = 0.5  # of each repeat of the last frame
_MOST_LATE_S = 0.2


class PacketDecoder:
    """Puts packets in order, and fills in for lost ones so that the audio keeps its length.

    Where too much was lost for that, `on_outage` gets its seconds, before the audio that follows is yielded.
    """

    def __init__(self, on_outage: Callable[[float], None] | None = None) -> None:
        self._decoder, self._on_outage = OpusDecoder(OUTPUT_RATE), on_outage
        self._held: dict[int, tuple[int, bytes]] = {}  # by sequence number
        self._next: int | None = None
        self._timestamp: int | None = None  # at the end of what has been decoded
        self._last: Samples = np.zeros(_FRAME, np.float32)
        self._too_old = 0  # in a row

    def add(self, sequence: int, timestamp: int, payload: bytes) -> Iterator[Samples]:
        if self._next is not None and (sequence - self._next) % 2**16 >= 2**15:
            self._too_old += 1
            if self._too_old < 2 * _HELD_PACKETS:
                return
            self._held, self._next, self._timestamp = {}, None, None  # the sender has begun again
        self._held[sequence], self._too_old = (timestamp, payload), 0
        following = sequence if self._next is None else self._next
        while self._held and (following in self._held or len(self._held) > _HELD_PACKETS):
            lost, number = min(((each - following) % 2**16, each) for each in self._held)
            following = self._next = (number + 1) % 2**16
            yield from self._decode(*self._held.pop(number), lost)

    def _decode(self, timestamp: int, payload: bytes, lost_packets: int) -> Iterator[Samples]:
        try:
            samples = self._decoder.decode(payload)
        except MalformedError:  # it counts as lost
            return
        ticks = 0 if self._timestamp is None else (timestamp - self._timestamp) % 2**32
        missing = ticks * OUTPUT_RATE // _RTP_RATE
        lost = min(missing, lost_packets * len(samples))  # a sender that pauses, as in silence, skips no numbers
        if self._on_outage and lost >= _SHORTEST_OUTAGE:
            self._on_outage(lost / OUTPUT_RATE)
        elif 0 < missing <= _LONGEST_GAP:
            gains = (_FADE ** (np.arange(missing) / _FRAME)).astype(np.float32)
            yield np.resize(np.concatenate([self._last[::-1], self._last]), missing) * gains  # so it has no step
        if len(samples):
            self._timestamp, self._last = timestamp + len(samples) * _RTP_RATE // OUTPUT_RATE, samples[-_FRAME:]
            yield samples


class Player(MediaStreamTrack):
    """Sends what it is given in real time, and silence otherwise."""

    kind = "audio"

    def __init__(self) -> None:
        super().__init__()
        self.waiting = 0  # samples
        self._queue: deque[Samples | Callable[[], None]] = deque()
        self._encoder, self._frames, self._due_at = OpusEncoder(_FRAME_MS), 0, 0.0
        self.played = 0  # samples of what it was given
        self.gain, self.held = 1.0, False  # each takes effect over one frame
        self._last_gain = 1.0
        self._tail: Samples | None = None

    def add(self, samples: Samples) -> None:
        self._queue.append(samples)
        self.waiting += len(samples)

    def wait(self, ms: int) -> None:
        """Delays what is added next by at least this, in whole frames, since a frame's samples leave together."""
        self.add(np.zeros(max(0, math.ceil(ms / _FRAME_MS) * _FRAME - self.waiting), np.float32))

    def when_reached(self, call: Callable[[], None]) -> None:
        self._queue.append(call)

    def clear(self) -> None:
        self._queue.clear()
        self.waiting = 0

    def fade_out(self) -> None:
        """Clears it without a click. The fade does not count as played."""
        ahead = list(islice((entry[:_FRAME] for entry in self._queue if not callable(entry)), 4))
        if ahead:
            tail = np.concatenate([*ahead, np.zeros(_FRAME, np.float32)])[:_FRAME]
            self._tail = tail * np.linspace(self._last_gain, 0, _FRAME, dtype=np.float32)
        self.clear()

    async def recv(self) -> "av.Packet[Any]":
        clock = asyncio.get_running_loop().time
        self._due_at = max(self._due_at + _FRAME_MS / 1000, clock() - _MOST_LATE_S) if self._frames else clock()
        await asyncio.sleep(self._due_at - clock())
        while not (packets := self._encoder.encode(self.next_frame(), last=False)):
            pass
        packet = av.Packet(packets[0])
        packet.pts, packet.time_base, self._frames = self._frames, Fraction(_FRAME_MS, 1000), self._frames + 1
        return packet

    def next_frame(self) -> Samples:
        if (tail := self._tail) is not None:
            self._tail = None
            return tail
        before, self._last_gain = self._last_gain, 0 if self.held else self.gain
        if before == self._last_gain == 0:
            return np.zeros(_FRAME, np.float32)
        if before == self._last_gain == 1:
            return self._take_frame()
        return self._take_frame() * np.linspace(before, self._last_gain, _FRAME, dtype=np.float32)

    def _take_frame(self) -> Samples:
        frame, filled = np.zeros(_FRAME, np.float32), 0
        while self._queue and filled < _FRAME:
            if callable(entry := self._queue.popleft()):
                entry()
                continue
            piece, rest = np.split(entry, [_FRAME - filled])
            self._queue.extendleft([rest] * bool(len(rest)))
            frame[filled : filled + len(piece)] = piece
            filled, self.waiting, self.played = filled + len(piece), self.waiting - len(piece), self.played + len(piece)
        return frame
