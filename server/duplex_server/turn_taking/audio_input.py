"""Cancels the echo in a caller's audio, and runs the voice detector on it. Both are quick enough for the event loop."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.speech import echo
from duplex_model.speech.activity import VoiceActivity, whole_frames
from duplex_model.speech.offset import ac_power
from duplex_server.turn_taking.playback import Playback

QUIET_POWER = 10 ** (-55 / 10)
_SETTLING_SAMPLES = INPUT_RATE // 4  # of quiet, which the models must hear before they may be skipped
_SHORTEST_PIECE = INPUT_RATE // 500  # in less, speech cannot be told from an offset

Detector = Callable[[Samples], float]


@dataclass(frozen=True)
class AudioModels:
    """What this installation has. MiniCPM-o also runs without these libraries."""

    new_detector: Callable[[], Detector] | None = None
    cancels_echo: bool = False

    @classmethod
    def load(cls) -> "AudioModels":
        new_detector = VoiceActivity.load().stream if find_spec("silero_vad") else None
        return cls(new_detector, find_spec("pywebrtc_audio") is not None)

    def warnings(self) -> list[str]:
        missing = {
            "silero-vad is not installed, so the server cannot tell when a caller interrupts": not self.new_detector,
            "pywebrtc-audio is not installed, so echo is not cancelled": not self.cancels_echo,
        }
        return [f"The package {text}." for text, applies in missing.items() if applies]


class Processed(NamedTuple):
    samples: Samples  # for the engine
    frames: list[Samples]  # those that are now whole, if detection is on
    speech: list[float]  # each frame's probability


class AudioInput:
    def __init__(self, models: AudioModels, playback: Playback, *, skips_quiet: bool) -> None:
        """With `skips_quiet`, audio under -55 dB counts as silence without a run of the detector."""
        self._models, self._playback, self._skips_quiet = models, playback, skips_quiet
        self._detector: Detector | None = None
        self._canceller: echo.EchoCanceller | None = None
        self._unframed: Samples = np.zeros(0, np.float32)
        self._quiet_samples = 0
        self._skipped_pieces = 0  # that the canceller has not seen
        self._played_until = 0  # the canceller has the loudspeaker's audio up to this time

    def process(self, samples: Samples, *, cancel_echo: bool, detect: bool) -> Processed:
        start = self._playback.place_input(len(samples), echo.BEFORE_SAMPLES)
        start = start if cancel_echo else None
        if not detect:
            self._unframed, self._detector = samples[:0], None
            if start is None:
                return Processed(samples, [], [])
        is_quiet = len(samples) >= _SHORTEST_PIECE and ac_power(samples) < QUIET_POWER
        self._quiet_samples = self._quiet_samples + len(samples) if is_quiet else 0
        no_echo = start is None or (self._canceller is not None and self._canceller.ruled_out)
        skip = no_echo and self._quiet_samples >= _SETTLING_SAMPLES
        if skip:
            self._skipped_pieces += start is not None
        elif start is not None:
            samples = self._cancel_echo(samples, start)
        if not (detect and self._models.new_detector):
            return Processed(samples, [], [])
        frames, self._unframed = whole_frames(self._unframed, samples)
        if skip and self._skips_quiet:
            return Processed(samples, frames, [0.0] * len(frames))
        detector = self._detector = self._detector or self._models.new_detector()
        return Processed(samples, frames, [detector(frame) for frame in frames])

    def _cancel_echo(self, samples: Samples, start: int) -> Samples:
        begin = start - echo.BEFORE_SAMPLES
        begin = self._played_until if begin < self._played_until <= start else begin
        self._played_until = start + len(samples)
        canceller = self._canceller = self._canceller or echo.EchoCanceller(float(samples.mean()))
        canceller.skip(self._skipped_pieces)
        self._skipped_pieces = 0
        return canceller.process(samples, self._playback.loudspeaker(begin, self._played_until + echo.AFTER_SAMPLES))
