"""The suite's clips. Speech is synthesised at first use and cached; the other sounds are quick to make again."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from duplex_bench.errors import BenchError
from duplex_bench.simulation.player import AUDIBLE_LEVEL
from duplex_bench.suites.turns import sounds
from duplex_bench.suites.turns.phrases import ANSWERS, BACKCHANNELS, COMMANDS, HUMS, INTERRUPTIONS, Kind
from duplex_bench.suites.turns.recordings import Content, Recording
from duplex_model import hub
from duplex_model.engine import INPUT_RATE, OUTPUT_RATE, Samples

if TYPE_CHECKING:
    from duplex_model.cascade.tts.synthesis import Synthesiser

VOICES = ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")
SYNTHETIC, RECORDED = "synthetic", "recorded"
_SPOKEN = {
    Kind.INTERRUPTION: INTERRUPTIONS,
    Kind.COMMAND: COMMANDS,
    Kind.BACKCHANNEL: BACKCHANNELS,
    Kind.ANSWER: ANSWERS,
}
_BACKCHANNEL_S = 0.31, 0.89
_MARGIN_SAMPLES = INPUT_RATE // 20
_RECORDED = {Kind.INTERRUPTION: Content.TURNS, Kind.NOISE: Content.NOISES}
_LONGEST_RECORDED_S = 8
_BELOW_PEAK = 0.1  # where a recording becomes audible, since it has a level and a room tone of its own


@dataclass(frozen=True)
class Clip:
    words: str  # or what the noise is, in brackets
    voice: str
    samples: Samples = field(repr=False)  # at INPUT_RATE
    audible_level: float = AUDIBLE_LEVEL

    @property
    def audible(self) -> tuple[int, int]:
        """Its first audible sample, and the one after its last."""
        loud = np.flatnonzero(np.abs(self.samples) >= self.audible_level)
        return int(loud[0]), int(loud[-1]) + 1

    @property
    def seconds(self) -> float:
        first, end = self.audible
        return (end - first) / INPUT_RATE


@dataclass
class ClipLibrary:
    """A clip depends on its kind and its number alone, so every run has the same ones."""

    progress: Callable[[str], None]
    _voices: dict[str, "Synthesiser"] = field(default_factory=dict)

    def clip(self, kind: Kind, number: int) -> Clip:
        rng = np.random.default_rng([number, *kind.encode()])
        if kind == Kind.COUGH:
            count = (1, 2, 1, 2, 3)[number % 5]
            return _made(f"[{count} cough{'s' * (count > 1)}]", sounds.cough(rng, count), rng.uniform(0.4, 0.9), rng)
        if kind == Kind.NOISE:
            name, make = list(sounds.NOISES.items())[number % len(sounds.NOISES)]
            return _made(f"[{name}]", make(rng), rng.uniform(0.2, 0.8), rng)
        words, voice = _SPOKEN[kind][number], VOICES[number % len(VOICES)]
        if words in HUMS:
            return _made(words, sounds.hum(rng, HUMS[words]), rng.uniform(0.1, 0.2), rng)
        return _spoken(kind, words, voice, self.speech(words, voice), rng)

    def speech(self, words: str, voice: str) -> Samples:
        """At OUTPUT_RATE."""
        path = hub.cache_folder() / "turn-clips" / f"{voice}-{hashlib.sha256(words.encode()).hexdigest()[:16]}.f32"
        try:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                partial = path.with_suffix(f".{os.getpid()}")
                self._synthesiser(voice).speak(words).astype("<f4").tofile(partial)
                partial.replace(path)
            return np.fromfile(path, "<f4")
        except OSError as error:
            raise BenchError(f"Cannot keep the clips in {path.parent}: {error}. DUPLEX_CACHE moves them.") from error

    def _synthesiser(self, voice: str) -> "Synthesiser":
        from duplex_model.cascade.tts.synthesis import Synthesiser

        if voice not in self._voices:
            self.progress(f"Making clips in the voice {voice}. This happens once.")
            self._voices[voice] = Synthesiser.load(voice, threads=os.cpu_count() or 1)
        return self._voices[voice]


def recorded(recording: Recording) -> Clip:
    """At its own level, with at most `_LONGEST_RECORDED_S` from its onset. Raises `BadInputError`."""
    samples = recording.read()
    level = _BELOW_PEAK * float(np.abs(samples).max())
    end = Clip("", "", samples, level).audible[0] + _LONGEST_RECORDED_S * INPUT_RATE
    return Clip(recording.name, RECORDED, samples[:end], level)


def with_recordings(recordings: Sequence[Recording], other: Callable[[Kind, int], Clip]) -> Callable[[Kind, int], Clip]:
    """For `schedule`: interruptions, over an echo too, and noises are recordings, as far as there are any."""

    def clip(kind: Kind, number: int) -> Clip:
        fitting = [each for each in recordings if each.content is _RECORDED.get(kind)]
        return recorded(fitting[number % len(fitting)]) if fitting else other(kind, number)

    return clip


def _spoken(kind: Kind, words: str, voice: str, speech: Samples, rng: np.random.Generator) -> Clip:
    """Played faster or slower, which also moves the pitch, a voice passes for several."""
    import soxr

    speed, speech = rng.uniform(0.92, 1.1), speech * np.float32(10 ** (rng.uniform(-4, 2) / 20))

    def at(speed: float) -> Clip:
        return _trimmed(Clip(words, voice, soxr.resample(speech, OUTPUT_RATE * speed, INPUT_RATE).clip(-1, 1)))

    clip = at(speed)
    return at(speed * clip.seconds / np.clip(clip.seconds, *_BACKCHANNEL_S)) if kind == Kind.BACKCHANNEL else clip


def _made(words: str, wave: sounds.Wave, peak: float, rng: np.random.Generator) -> Clip:
    wave = sounds.in_a_room(rng, wave)
    return _trimmed(Clip(words, SYNTHETIC, (wave * peak / np.abs(wave).max()).astype(np.float32)))


def _trimmed(clip: Clip) -> Clip:
    first, end = clip.audible
    return Clip(clip.words, clip.voice, clip.samples[max(0, first - _MARGIN_SAMPLES) : end + _MARGIN_SAMPLES])
