"""Removes the DC offset that some microphones add. It is inaudible, but it hides quiet speech from a model."""

import numpy as np
from numpy.typing import NDArray

from duplex_model.engine import INPUT_RATE, Samples

_BLOCK_SAMPLES = INPUT_RATE // 20
_CHECKED_SAMPLES = INPUT_RATE // 2
HARMLESS_OFFSET = 0.005  # loud speech alone can average 0.003 over half a second


def ac_power(samples: Samples) -> float:
    """The mean power, without that of the offset."""
    centred = samples - float(np.add.reduce(samples)) / len(samples)
    return float(centred.dot(centred)) / len(samples)


def without_offset(samples: Samples) -> Samples:
    """Follows an offset that drifts. Audio that has none is returned as it is."""
    if len(samples) < _BLOCK_SAMPLES or np.abs(_means(samples, _CHECKED_SAMPLES)[1]).max() < HARMLESS_OFFSET:
        return samples
    offset = np.interp(np.arange(len(samples)), *_means(samples, _BLOCK_SAMPLES))
    centred: Samples = (samples - offset).clip(-1, 1).astype(np.float32)
    return centred


def _means(samples: Samples, size: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The centre and the mean of each block of `size` samples. The last block also takes the remainder."""
    starts = np.arange(max(1, len(samples) // size)) * size
    lengths = np.diff(starts, append=len(samples))
    return starts + (lengths - 1) / 2, np.add.reduceat(samples, starts) / lengths
