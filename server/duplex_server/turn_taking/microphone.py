"""One caller's sound, freed of echo and marked where it is speech."""

from dataclasses import dataclass

import numpy as np

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.speech import echo
from duplex_model.speech.activity import whole_frames
from duplex_server.turn_taking.ears import Ears
from duplex_server.turn_taking.listener import Sound
from duplex_server.turn_taking.playback import Playback

_QUIET_POWER = 10 ** (-55 / 10)
_SETTLING_SAMPLES = INPUT_RATE // 4  # of quiet, which the models must hear before they may rest


@dataclass(frozen=True)
class Hearing:
    samples: Samples
    frames: list[tuple[Samples, float]]  # those that are now whole, each with the probability that it is speech


class Microphone:
    """Most of a call is too quiet to need a model. The rest goes to a listener."""

    def __init__(self, ears: Ears, playback: Playback) -> None:
        self._ears, self._playback = ears, playback
        self._number = ears.new_microphone()
        self._unframed: Samples = np.zeros(0, np.float32)
        self._afresh = True
        self._quiet_samples = 0
        self._echo_ruled_out = False
        self._skipped = 0
        self._told_until = 0  # the listener has the loudspeaker's sound up to this time

    async def hear(self, samples: Samples, *, cancel_echo: bool, detect: bool) -> Hearing:
        start = self._playback.hear(len(samples), echo.BEFORE_SAMPLES)
        start = start if cancel_echo else None
        if not detect:
            self._unframed, self._afresh = samples[:0], True
            if start is None:
                return Hearing(samples, [])
        quiet = samples @ samples < _QUIET_POWER * len(samples)
        self._quiet_samples = self._quiet_samples + len(samples) if quiet else 0
        probabilities = None
        if self._quiet_samples >= _SETTLING_SAMPLES and (start is None or self._echo_ruled_out):
            self._skipped += start is not None
        else:
            samples, probabilities = await self._ask(samples, start, detect)
        if not detect:
            return Hearing(samples, [])
        frames, self._unframed = whole_frames(self._unframed, samples)
        return Hearing(samples, list(zip(frames, probabilities or [0.0] * len(frames), strict=True)))

    def close(self) -> None:
        self._ears.forget(self._number)

    async def _ask(self, samples: Samples, start: int | None, detect: bool) -> tuple[Samples, list[float]]:
        played, skipped = None, 0
        if start is not None:
            begin = start - echo.BEFORE_SAMPLES
            begin = self._told_until if begin < self._told_until <= start else begin
            self._told_until = start + len(samples)
            played = self._playback.loudspeaker(begin, self._told_until + echo.AFTER_SAMPLES).tobytes()
            skipped, self._skipped = self._skipped, 0
        sound = Sound(samples.tobytes(), played, skipped, self._unframed.tobytes() if detect else None, self._afresh)
        self._afresh = not detect
        finding = await self._ears.hear(self._number, sound)
        if finding is None:  # the call goes on, unguarded for now
            return samples, []
        self._echo_ruled_out = finding.echo_ruled_out
        return np.frombuffer(finding.samples, np.float32), finding.probabilities
