"""Tells a caller from the echo of a reply, by how loud the microphone is against what that echo usually gives."""

import math
from collections import deque
from statistics import median
from typing import NamedTuple

import numpy as np

from duplex_model.engine import INPUT_RATE, Samples

QUIET_POWER = 10 ** (-60 / 10)
AUDIBLE_POWER = 10 ** (-45 / 10)
ABOVE_ECHO = 10 ** (7 / 10)

_MS = INPUT_RATE // 1000
_REVERBERATION = 80 * _MS  # in which a room's power falls to 1/e
_HANGOVER = 240 * _MS
_CALLER_HANGOVER = 100 * _MS
_VOWELS_HZ = 100, 1500
_SHORTEST_FFT = 64 * _MS
_EXPLAINED = 10 ** (-6 / 10)  # a residual under this share of the microphone's power may be all echo
_FEWEST_GAINS, _GAINS, _EARLY_GAINS = 6, 64, 40  # in steps; the echo may not have arrived during the early ones


class _Powers(NamedTuple):
    whole: float
    vowels: float  # in the band in which a voice's vowels are


class EchoGate:
    """Open while the microphone is clearly louder than the echo should be, or its residual is.

    The residual is what the `EchoFilter` leaves, in which a caller shows who is no louder than the echo.
    Only the band of vowels shows a caller, since a small loudspeaker's "s" is far louder than its other sounds.
    """

    def __init__(self) -> None:
        self.open = True
        self._captured, self._residual = _EchoLevels(), _EchoLevels()
        self._reverb = _Powers(0, 0)
        self._steps = 0
        self._hangover = self._caller_hangover = 0

    @property
    def has_caller(self) -> bool:
        """So clearly that AEC3 could only do harm."""
        return self._caller_hangover > 0

    def reset_if_early(self) -> None:
        """Later in the call, a chance correlation must not erase the finding that there is no echo."""
        if self._steps < _EARLY_GAINS:
            self._captured, self._residual = _EchoLevels(), _EchoLevels()
            self._hangover = self._caller_hangover = 0

    def forget_residual(self) -> None:
        self._residual = _EchoLevels()

    def step(
        self, captured: Samples, residual: Samples | None, played: Samples, elapsed: int, *, is_left: bool
    ) -> None:
        """Takes the latest audio. There is a `residual` while the filter's prediction holds.

        `is_left` says that the residual, or without one the captured audio, is mostly echo.
        """
        heard, gave, *left = _band_powers([captured, played] if residual is None else [captured, played, residual])
        decay = math.exp(-elapsed / _REVERBERATION)
        reverb = self._reverb = _Powers(*map(max, gave, (self._reverb.whole * decay, self._reverb.vowels * decay)))
        is_explained = bool(left) and left[0].whole < _EXPLAINED * heard.whole
        if gave.whole > AUDIBLE_POWER and (is_left or is_explained or heard.whole < QUIET_POWER or not self.open):
            self._steps += 1
            self._captured.add(heard, reverb)
            if left:
                self._residual.add(left[0], reverb)
        expected = self._captured.expected(reverb)
        louder = list(map(_is_above, heard, expected))
        if left:
            usual, is_known = self._residual.expected(reverb), self._residual.is_known
            for band, power in enumerate(left[0]):
                louder[band] |= is_known and _is_above(power, usual[band])
                louder[band] &= power > _EXPLAINED * heard[band]
        self._hangover = _HANGOVER if any(louder) else self._hangover - elapsed
        is_caller = louder[1] and not is_left and expected.whole > QUIET_POWER
        self._caller_hangover = _CALLER_HANGOVER if is_caller else self._caller_hangover - elapsed
        self.open = self._hangover > 0 or expected.whole < QUIET_POWER


class _EchoLevels:
    """The latest gains in power from the loudspeaker, for each of the `_Powers`."""

    def __init__(self) -> None:
        self._whole: deque[float] = deque(maxlen=_GAINS)
        self._vowels: deque[float] = deque(maxlen=_GAINS)
        self._usual = _Powers(0, 0)

    @property
    def is_known(self) -> bool:
        return len(self._whole) >= _FEWEST_GAINS

    def add(self, powers: _Powers, played: _Powers) -> None:
        self._whole.append(powers.whole / max(played.whole, QUIET_POWER))
        self._vowels.append(powers.vowels / max(played.vowels, QUIET_POWER))
        self._usual = _Powers(median(self._whole), median(self._vowels))

    def expected(self, played: _Powers) -> _Powers:
        return _Powers(played.whole * self._usual.whole, played.vowels * self._usual.vowels)


def _is_above(power: float, echo: float) -> bool:
    return power > max(ABOVE_ECHO * echo, QUIET_POWER)


def _band_powers(signals: list[Samples]) -> list[_Powers]:
    """One FFT serves them all."""
    size = max(_SHORTEST_FFT, *map(len, signals))
    centred = np.zeros((len(signals), size), np.float32)
    for row, samples in zip(centred, signals, strict=True):
        np.subtract(samples, float(np.add.reduce(samples)) / len(samples), out=row[: len(samples)])
    vowels = np.fft.rfft(centred, norm="forward")[
        :, _VOWELS_HZ[0] * size // INPUT_RATE : _VOWELS_HZ[1] * size // INPUT_RATE
    ]
    sums = zip(np.vecdot(centred, centred).tolist(), np.vecdot(vowels, vowels).real.tolist(), signals, strict=True)
    return [_Powers(whole / len(samples), 2 * size * band / len(samples)) for whole, band, samples in sums]
