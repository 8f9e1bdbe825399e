"""The models that make sense of callers' sound. They run in a worker's process, and know nothing of calls."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from duplex_model.cascade.options import CascadeOptions
from duplex_model.engine import EngineInfo, Samples
from duplex_model.errors import StartupError
from duplex_model.speech.activity import VoiceActivity, whole_frames
from duplex_model.speech.echo import EchoCanceller
from duplex_model.speech.partial_transcript import PartialTranscript
from duplex_model.speech.recognition import Recogniser
from duplex_model.synthetic.recogniser import RandomRecogniser

log = logging.getLogger(__name__)

Detector = Callable[[Samples], float]


@dataclass(frozen=True)
class EarOptions:
    """None is a flag that was not given."""

    asr_model: str | None = None
    asr_language: str | None = None
    recognise: bool = True


@dataclass(frozen=True)
class Abilities:
    detects: bool = False
    cancels_echo: bool = False
    recogniser: str | None = None  # its name
    languages: frozenset[str] = frozenset()


class Sound(NamedTuple):
    """A microphone's next piece. Samples are float32 as bytes, which pickle several times faster than arrays."""

    samples: bytes
    loudspeaker: bytes | None  # as `EchoCanceller.process` takes it; None where there can be no echo
    skipped: int  # quiet pieces since the last, while the loudspeaker played
    unframed: bytes | None  # what the detector has yet to hear before these samples; None: it is not wanted
    afresh: bool  # the detector has missed some sound


class Finding(NamedTuple):
    samples: bytes
    probabilities: list[float]  # of speech, for each frame that is now whole
    echo_ruled_out: bool


@dataclass
class _Stream:
    detector: Detector | None = None
    canceller: EchoCanceller | None = None


class Listener:
    """Each job has a thread of its own: sound never waits for words, nor an interruption for a transcript."""

    def __init__(
        self, new_detector: Callable[[], Detector] | None, recogniser: Recogniser | None, *, cancels_echo: bool
    ) -> None:
        self._new_detector, self._recogniser, self._cancels_echo = new_detector, recogniser, cancels_echo
        self._streams: defaultdict[int, _Stream] = defaultdict(_Stream)
        self._glimpses, self._transcripts = ThreadPoolExecutor(1, "glimpses"), ThreadPoolExecutor(1, "transcripts")

    @classmethod
    def load(cls, options: EarOptions, engine: EngineInfo, *, quietly: bool = False) -> "Listener":
        """What is not installed is done without, since MiniCPM-o runs without the CPU engine's libraries."""
        log.disabled = quietly
        cancels_echo = _has("pywebrtc_audio", "echo is not cancelled")
        if not _has("silero_vad", "the server cannot tell when a caller interrupts"):
            return cls(None, None, cancels_echo=cancels_echo)
        return cls(VoiceActivity.load().stream, _recogniser(options, engine), cancels_echo=cancels_echo)

    def abilities(self) -> Abilities:
        name, languages = (self._recogniser.name, self._recogniser.languages) if self._recogniser else (None, ())
        return Abilities(self._new_detector is not None, self._cancels_echo, name, frozenset(languages))

    def hear(self, microphone: int, sound: Sound) -> Finding:
        stream, samples, probabilities = self._streams[microphone], np.frombuffer(sound.samples, np.float32), []
        if sound.loudspeaker is not None:
            stream.canceller = stream.canceller or EchoCanceller()
            stream.canceller.skip(sound.skipped)
            samples = stream.canceller.process(samples, np.frombuffer(sound.loudspeaker, np.float32))
        if sound.unframed is not None and self._new_detector:
            if sound.afresh or not stream.detector:
                stream.detector = self._new_detector()
            frames, _ = whole_frames(np.frombuffer(sound.unframed, np.float32), samples)
            probabilities = [stream.detector(frame) for frame in frames]
        return Finding(samples.tobytes(), probabilities, bool(stream.canceller and stream.canceller.ruled_out))

    def forget(self, microphone: int) -> None:
        self._streams.pop(microphone, None)

    async def glimpse(self, samples: Samples, language: str | None) -> PartialTranscript:
        assert self._recogniser
        return await asyncio.wrap_future(self._glimpses.submit(self._recogniser.transcribe_partial, samples, language))

    async def transcribe(self, samples: Samples, language: str | None) -> str:
        assert self._recogniser
        return await asyncio.wrap_future(self._transcripts.submit(self._recogniser.transcribe, samples, language))


def _has(module: str, loss: str) -> bool:
    if find_spec(module) is None:
        log.warning("The package %s is not installed, so %s.", module.replace("_", "-"), loss)
        return False
    return True


def _recogniser(options: EarOptions, engine: EngineInfo) -> Recogniser | None:
    loss = "interruptions are judged by their length alone, and the server makes no transcripts"
    if not options.recognise or not _has("ctranslate2", loss):
        return None
    workers = 1 if engine.transcripts else 2
    if engine.scripted and options.asr_model is None:
        return RandomRecogniser.make(workers)
    language = options.asr_language or (CascadeOptions.asr_language if engine.transcripts else "auto")
    try:
        recogniser = Recogniser.load(options.asr_model or CascadeOptions.asr_model, language, 1, workers)
    except StartupError as error:
        if options != EarOptions():
            raise
        log.warning("%s Until then, %s.", error, loss)
        return None
    recogniser.warm_up()
    return recogniser
