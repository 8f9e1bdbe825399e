"""One caller's sound, freed of echo and marked where it is speech."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.speech.activity import FRAME_SAMPLES
from duplex_model.speech.echo import EchoCanceller

_QUIET_POWER = 10 ** (-55 / 10)
_SETTLING_SAMPLES = INPUT_RATE // 4  # of quiet, which the models must hear before they may rest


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
        self._quiet_samples = 0

    def hear_quickly(self, samples: Samples, *, may_echo: bool, detect: bool) -> Hearing | None:
        """None if a model has to listen, which `hear` then does. Most of a call is too quiet to need one."""
        quiet = samples @ samples < _QUIET_POWER * len(samples)
        self._quiet_samples = self._quiet_samples + len(samples) if quiet else 0
        if (detect or may_echo) and self._quiet_samples < _SETTLING_SAMPLES:
            return None
        if may_echo:
            if not self._canceller or self._canceller.needed:
                return None
            self._canceller.skip()
        return Hearing(samples, [(frame, 0) for frame in self._frames(samples, detect)])

    def hear(self, samples: Samples, loudspeaker: Samples | None, *, detect: bool) -> Hearing:
        """Blocks. `loudspeaker` is as `EchoCanceller.process` takes it, or None where there can be no echo."""
        if loudspeaker is not None:
            self._canceller = self._canceller or EchoCanceller()
            samples = self._canceller.process(samples, loudspeaker)
        frames = self._frames(samples, detect)
        if not (frames and self._new_detector):
            return Hearing(samples, [])
        self._detector = self._detector or self._new_detector()
        return Hearing(samples, [(frame, self._detector(frame)) for frame in frames])

    def _frames(self, samples: Samples, wanted: bool) -> list[Samples]:
        if not wanted:  # sound goes unheard here, so the detector must start afresh
            self._detector, self._unframed = None, samples[:0]
            return []
        sound = np.concatenate([self._unframed, samples])
        whole = len(sound) - len(sound) % FRAME_SAMPLES
        self._unframed = sound[whole:]
        return list(sound[:whole].reshape(-1, FRAME_SAMPLES))
