"""Predicts an echo from the loudspeaker's audio, so that it can be subtracted without harm to a caller's voice.

It is a partitioned-block Kalman filter in the frequency domain. Its step shrinks with whatever it cannot explain, so it
needs no detector to stop it from learning while the caller talks.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from duplex_model.engine import INPUT_RATE, Samples

BLOCK = INPUT_RATE // 100
_PARTITIONS = 12  # of one block each
_DIRECT = 1  # the partition in which the echo is expected to begin
_DECAY = 0.5  # of a room's power, from one partition to the next
_PRIOR = 0.5  # the echo's gain in power, before anything is known
_REFLECTED = 0.03  # of that, in the other partitions
_DRIFT = 0.005  # the share of the echo's path that may change in a block
_EMPHASIS = 0.9  # it learns with the bass turned down, which would otherwise leak into every frequency's estimate
_UPKEEP_BLOCKS = 4  # between two trims of the taps and allowances for drift. Each block's own would gain nothing
_HALF, _TINY = np.array(0.5, np.float32), np.array(1e-9, np.float32)  # numpy would convert a Python number each time

_Spectra = NDArray[np.complexfloating[Any, Any]]


class EchoFilter:
    def __init__(self) -> None:
        self._last: Samples = np.zeros((2, 1), np.float32)  # the latest sample of the microphone and the loudspeaker
        self._far: Samples = np.zeros((2, BLOCK), np.float32)  # the latest block, plain and emphasised
        self._spectra = np.zeros((2, _PARTITIONS, BLOCK + 1), np.complex64)  # likewise, with the newest first
        self._weights = np.zeros_like(self._spectra[0])
        shares = _REFLECTED * _DECAY ** np.abs(np.arange(_PARTITIONS) - _DIRECT)
        shares[_DIRECT] = 1
        self._variance = np.outer(_PRIOR * shares, np.ones(BLOCK + 1)).astype(np.float32)
        self._unexplained = np.zeros(BLOCK + 1, np.float32)  # twice its power
        self._error: Samples = np.zeros(2 * BLOCK, np.float32)  # in its second half
        self._blocks = 0

    def predict(self, near: Samples, far: Samples) -> Samples:
        """The echo of `far` in `near`, which it also learns from. Both are a whole number of blocks."""
        both = np.concatenate([self._last, [near, far]], axis=1)
        emphasised_near, emphasised_far = both[:, 1:] - _EMPHASIS * both[:, :-1]
        fars = np.concatenate([self._far, [far, emphasised_far]], axis=1).reshape(2, -1, BLOCK)
        new = np.fft.rfft(np.concatenate([fars[:, :-1], fars[:, 1:]], axis=2))
        spectra = np.concatenate([new[:, ::-1], self._spectra[:, :-1]], axis=1)
        self._last, self._far, self._spectra = both[:, -1:], fars[:, -1], spectra[:, :_PARTITIONS]
        conjugates = spectra[1].conj()
        powers, echoes = (spectra[1] * conjugates).real.copy(), []
        for age, block in zip(reversed(range(new.shape[1])), emphasised_near.reshape(-1, BLOCK), strict=True):
            past = slice(age, age + _PARTITIONS)
            echo, emphasised_echo = np.fft.irfft(np.add.reduce(self._weights * spectra[:, past], 1))[:, BLOCK:]
            np.subtract(block, emphasised_echo, out=self._error[BLOCK:])
            self._learn(np.fft.rfft(self._error), conjugates[past], powers[past])
            echoes.append(echo)
        return np.concatenate(echoes)

    def _learn(self, error: _Spectra, conjugates: _Spectra, powers: Samples) -> None:
        variance = self._variance
        self._unexplained = self._unexplained * _HALF + np.square(np.abs(error))
        gains = variance / (np.add.reduce(variance * powers) + self._unexplained + _TINY)
        self._weights += conjugates * error * gains.astype(np.complex64)
        variance -= variance * gains * powers * _HALF
        self._blocks += 1
        if self._blocks % _UPKEEP_BLOCKS == 0:
            taps = np.fft.irfft(self._weights, norm="ortho")[:, :BLOCK]  # a partition has no later ones
            self._weights = np.fft.rfft(taps, 2 * BLOCK, norm="ortho")
            variance += _UPKEEP_BLOCKS * _DRIFT * (np.square(np.abs(self._weights)) - variance)
