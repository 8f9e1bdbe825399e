"""Tells a caller from the echo of a reply, by how loud the microphone is against what that echo usually gives."""

from collections import deque
from statistics import median

import numpy as np

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.speech.offset import ac_power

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


class EchoGate:
    """Open while the microphone is clearly louder than the echo should be, or its residual is.

    The residual is what the `EchoFilter` leaves, in which a caller shows who is no louder than the echo.
    Only the band of vowels shows a caller, since a small loudspeaker's "s" is far louder than its other sounds.
    """

    def __init__(self) -> None:
        self.open = True
        self._captured, self._residual = _EchoLevels(), _EchoLevels()
        self._reverb: Samples = np.zeros(2, np.float32)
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
        captured, played = _band_powers(captured), _band_powers(played)
        residual = None if residual is None else _band_powers(residual)
        self._reverb = np.maximum(played, self._reverb * np.exp(-elapsed / _REVERBERATION))
        is_explained = residual is not None and residual[0] < _EXPLAINED * captured[0]
        if played[0] > AUDIBLE_POWER and (is_left or is_explained or captured[0] < QUIET_POWER or not self.open):
            self._steps += 1
            self._captured.add(captured, self._reverb)
            if residual is not None:
                self._residual.add(residual, self._reverb)
        expected = self._captured.expected(self._reverb)
        louder = captured > np.maximum(ABOVE_ECHO * expected, QUIET_POWER)
        if residual is not None:
            usual = self._residual.expected(self._reverb)
            louder |= self._residual.is_known & (residual > np.maximum(ABOVE_ECHO * usual, QUIET_POWER))
            louder &= residual > _EXPLAINED * captured
        self._hangover = _HANGOVER if louder.any() else self._hangover - elapsed
        is_caller = louder[1] and not is_left and expected[0] > QUIET_POWER
        self._caller_hangover = _CALLER_HANGOVER if is_caller else self._caller_hangover - elapsed
        self.open = self._hangover > 0 or expected[0] < QUIET_POWER


class _EchoLevels:
    """The latest gains in power from the loudspeaker, for each of `_band_powers`."""

    def __init__(self) -> None:
        self._gains: deque[list[float]] = deque(maxlen=_GAINS)

    @property
    def is_known(self) -> bool:
        return len(self._gains) >= _FEWEST_GAINS

    def add(self, powers: Samples, played: Samples) -> None:
        self._gains.append((powers / np.maximum(played, QUIET_POWER)).tolist())

    def expected(self, played: Samples) -> Samples:
        gains = [median(band) for band in zip(*self._gains, strict=True)] or [0, 0]
        return played * np.array(gains, np.float32)


def _band_powers(samples: Samples) -> Samples:
    """All of its power, and that of the band in which a voice's vowels are."""
    size = max(len(samples), _SHORTEST_FFT)
    low, high = (hertz * size // INPUT_RATE for hertz in _VOWELS_HZ)
    vowels = np.fft.rfft(samples - samples.mean(), size)[low:high]
    return np.array([ac_power(samples), 2 * np.vdot(vowels, vowels).real / size / len(samples)], np.float32)
