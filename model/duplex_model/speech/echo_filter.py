"""Predicts an echo from the loudspeaker's audio, so that it can be subtracted without harm to a caller's voice.

It is a partitioned-block Kalman filter in the frequency domain. Its step shrinks with whatever it cannot explain, so it
needs no detector to stop it from learning while the caller talks.
"""

import numpy as np

from duplex_model.engine import INPUT_RATE, Samples

BLOCK = INPUT_RATE // 100
_PARTITIONS = 12  # of one block each
_DIRECT = 1  # the partition in which the echo is expected to begin
_DECAY = 0.5  # of a room's power, from one partition to the next
_PRIOR = 0.5  # the echo's gain in power, before anything is known
_REFLECTED = 0.03  # of that, in the other partitions
_DRIFT = 0.005  # the share of the echo's path that may change in a block
_EMPHASIS = 0.9  # it learns with the bass turned down, which would otherwise leak into every frequency's estimate


class EchoFilter:
    def __init__(self) -> None:
        self._last: Samples = np.zeros((2, 1), np.float32)  # the latest sample of the microphone and the loudspeaker
        self._far: Samples = np.zeros((2, 2 * BLOCK), np.float32)  # plain and emphasised
        self._spectra = np.zeros((2, _PARTITIONS, BLOCK + 1), np.complex64)  # likewise, with the newest first
        self._weights = np.zeros_like(self._spectra[0])
        shares = _REFLECTED * _DECAY ** np.abs(np.arange(_PARTITIONS) - _DIRECT)
        shares[_DIRECT] = 1
        self._variance = np.outer(_PRIOR * shares, np.ones(BLOCK + 1)).astype(np.float32)
        self._unexplained = np.zeros(BLOCK + 1, np.float32)  # in power

    def predict(self, near: Samples, far: Samples) -> Samples:
        """The echo of `far` in `near`, which it also learns from. Both are a whole number of blocks."""
        both = np.concatenate([self._last, [near, far]], axis=1)
        self._last = both[:, -1:]
        blocks = (each.reshape(-1, BLOCK) for each in (far, *(both[:, 1:] - _EMPHASIS * both[:, :-1])))
        return np.array([self._step(*each) for each in zip(*blocks, strict=True)], np.float32).ravel()

    def _step(self, far: Samples, emphasised_near: Samples, emphasised_far: Samples) -> Samples:
        self._far = np.concatenate([self._far[:, BLOCK:], [far, emphasised_far]], axis=1)
        self._spectra[:, 1:] = self._spectra[:, :-1]
        self._spectra[:, 0] = np.fft.rfft(self._far)
        echo, emphasised_echo = np.fft.irfft((self._weights * self._spectra).sum(axis=1))[:, BLOCK:]
        error = np.fft.rfft(np.concatenate([np.zeros_like(far), emphasised_near - emphasised_echo]))
        self._unexplained += (np.abs(error) ** 2 - self._unexplained) / 2
        uncertain = self._variance * np.abs(self._spectra[1]) ** 2
        total = uncertain.sum(axis=0) + 2 * self._unexplained + 1e-9
        change = np.fft.irfft(self._variance * self._spectra[1].conj() * (error / total))
        self._weights += np.fft.rfft(change[:, :BLOCK], 2 * BLOCK)  # a partition has no later taps
        self._variance *= 1 - uncertain / (2 * total)
        self._variance += _DRIFT * (np.abs(self._weights) ** 2 - self._variance)
        return np.asarray(echo)
