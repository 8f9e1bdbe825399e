"""One caller's sound, freed of echo and marked where it is speech."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from duplex_model.engine import Samples
from duplex_model.speech.activity import FRAME_SAMPLES
from duplex_model.speech.echo import EchoCanceller


@dataclass(frozen=True)
class Hearing:
    samples: Samples
    frames: list[tuple[Samples, float]]  # those that are now whole, each with the probability that it is speech


class Microphone:
    def __init__(self, new_detector: Callable[[], Callable[[Samples], float]] | None) -> None:
        self._new_detector = new_detector
        self._detector: Callable[[Samples], float] | None = None
        self._canceller: EchoCanceller | None = None
        self._unframed: Samples = np.zeros(0, np.float32)

    def hear(self, samples: Samples, loudspeaker: Samples | None, *, detect: bool) -> Hearing:
        """Blocks. `loudspeaker` is as `EchoCanceller.process` takes it, or None where there can be no echo."""
        if loudspeaker is not None:
            self._canceller = self._canceller or EchoCanceller()
            samples = self._canceller.process(samples, loudspeaker)
        if not (detect and self._new_detector):
            return Hearing(samples, [])
        self._detector = self._detector or self._new_detector()
        sound = np.concatenate([self._unframed, samples])
        whole = len(sound) - len(sound) % FRAME_SAMPLES
        frames, self._unframed = sound[:whole].reshape(-1, FRAME_SAMPLES), sound[whole:]
        return Hearing(samples, [(frame, self._detector(frame)) for frame in frames])

    def forget(self) -> None:
        """Some sound goes unheard here, so the detector must start afresh."""
        self._detector, self._unframed = None, self._unframed[:0]
