"""Cancels the echo in a caller's audio, and runs the voice detector on it. Both are quick enough for the event loop."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.speech import echo
from duplex_model.speech.activity import Detector, VoiceActivity, speech_probabilities, whole_frames
from duplex_model.speech.offset import ac_power
from duplex_server.turn_taking.playback import Playback

QUIET_POWER = 10 ** (-55 / 10)
_SETTLING_SAMPLES = INPUT_RATE // 4  # of quiet, which the models must hear before they may be skipped
_LOUDER = 10 ** (3 / 10)
_SHORTEST_PIECE = INPUT_RATE // 500  # in less, speech cannot be told from an offset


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


class Frame(NamedTuple):
    samples: Samples
    position: int  # in the caller's audio, of the piece that completed it
    is_silent: bool  # without a run of the detector


class AudioInput:
    def __init__(self, models: AudioModels, playback: Playback, *, skips_quiet: bool) -> None:
        """With `skips_quiet`, audio under -55 dB counts as silence without a run of the detector."""
        self.waiting: list[Frame] = []  # for `detect`
        self.got_louder = False  # with the latest piece, as when a caller begins to speak
        self._usual_power = 0.0
        self._models, self._playback, self._skips_quiet = models, playback, skips_quiet
        self._detector: Detector | None = None
        self._canceller: echo.EchoCanceller | None = None
        self._unframed: Samples = np.zeros(0, np.float32)
        self._quiet_samples = 0
        self._skipped_pieces = 0  # that the canceller has not seen
        self._played_until = 0  # the canceller has the loudspeaker's audio up to this time

    def add(self, samples: Samples, position: int, *, cancel_echo: bool, detect: bool) -> Samples:
        """Returns the samples for the engine. With `detect`, the frames that are now whole join `waiting`."""
        start = self._playback.place_input(len(samples), echo.BEFORE_SAMPLES)
        start = start if cancel_echo else None
        if not detect:
            self._unframed, self._detector, self.waiting = samples[:0], None, []
            if start is None:
                return samples
        power = _power(samples)
        self._quiet_samples = self._quiet_samples + len(samples) if power < QUIET_POWER else 0
        no_echo = start is None or (self._canceller is not None and self._canceller.ruled_out)
        skip = no_echo and self._quiet_samples >= _SETTLING_SAMPLES
        if skip:
            self._skipped_pieces += start is not None
        elif start is not None:
            samples = self._cancel_echo(samples, start)
            power = power if no_echo else _power(samples)
        self.got_louder = power > max(_LOUDER * self._usual_power, QUIET_POWER)
        self._usual_power += (power - self._usual_power) * min(1, len(samples) / _SETTLING_SAMPLES)
        if detect and self._models.new_detector:
            self._detector = self._detector or self._models.new_detector()
            frames, self._unframed = whole_frames(self._unframed, samples)
            self.waiting += [Frame(frame, position, skip and self._skips_quiet) for frame in frames]
        return samples

    def detect(self) -> list[tuple[Frame, float]]:
        """Takes the waiting frames, and gives each with its probability of speech."""
        frames, self.waiting = self.waiting, []
        heard = [frame.samples for frame in frames if not frame.is_silent]
        speech = iter(speech_probabilities(self._detector, heard) if self._detector else ())
        return [(frame, 0.0 if frame.is_silent else next(speech)) for frame in frames]

    def _cancel_echo(self, samples: Samples, start: int) -> Samples:
        begin = start - echo.BEFORE_SAMPLES
        begin = self._played_until if begin < self._played_until <= start else begin
        self._played_until = start + len(samples)
        canceller = self._canceller = self._canceller or echo.EchoCanceller(float(samples.mean()))
        canceller.skip(self._skipped_pieces)
        self._skipped_pieces = 0
        return canceller.process(samples, self._playback.loudspeaker(begin, self._played_until + echo.AFTER_SAMPLES))


def _power(samples: Samples) -> float:
    return ac_power(samples) if len(samples) >= _SHORTEST_PIECE else 1
