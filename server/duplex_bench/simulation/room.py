"""The way from a caller's loudspeaker back into their microphone."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from duplex_bench.errors import CallFailedError
from duplex_model.engine import INPUT_RATE, OUTPUT_RATE, Samples

ECHO_GAIN = 10 ** (-10 / 20)
FADE_S = 0.02
_MAX_PIECES = 8192  # over five minutes of 40 ms packets
_MARGIN = 12  # samples at OUTPUT_RATE that the filter reaches to each side
# A low-pass at 7.2 kHz for 48 kHz, the rate that both others divide.
_TAPS = np.sinc(0.3 * np.arange(-2 * _MARGIN, 2 * _MARGIN + 1)) * np.hanning(4 * _MARGIN + 1)
_TAPS *= 2 * ECHO_GAIN / _TAPS.sum()


class Room:
    """Gives back what is played, `delay_ms` later and 10 dB down. Times are seconds on any one clock."""

    def __init__(self, delay_ms: int) -> None:
        self.delay_ms = delay_ms
        self._pieces: deque[tuple[int, Samples]] = deque()  # each with its first sample's place on that clock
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
            part = samples[max(0, -offset) : len(played) - offset]
            played[max(0, offset) :][: len(part)] = part
        if not played.any():
            return np.zeros(count, np.float32)
        doubled = np.zeros(2 * len(played))
        moments_s = (first + np.arange(len(played))) / OUTPUT_RATE
        doubled[::2] = played * self._gain(moments_s)
        return np.convolve(doubled, _TAPS, "valid")[::3].astype(np.float32)

    def _gain(self, at_s: float | NDArray[np.float64]) -> NDArray[np.float64]:
        corners_s, gains = np.array(self._gains).T
        return np.asarray(np.interp(at_s, corners_s, gains))
