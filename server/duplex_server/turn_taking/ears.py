"""What all calls share to make sense of their callers' sound: a voice detector, a recogniser, and their threads."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TypeVar

from duplex_model.cascade.options import CascadeOptions
from duplex_model.engine import EngineInfo, Samples
from duplex_model.errors import BadInputError, StartupError
from duplex_model.resources import usable_cores
from duplex_model.speech.activity import VoiceActivity
from duplex_model.speech.glimpse import Glimpse
from duplex_model.speech.random_recogniser import RandomRecogniser
from duplex_model.speech.recognition import Recogniser

log = logging.getLogger(__name__)

_WAITING_TRANSCRIPTS = 8  # for each thread

T = TypeVar("T")


@dataclass(frozen=True)
class EarOptions:
    """None is a flag that was not given."""

    asr_model: str | None = None
    asr_language: str | None = None
    recognise: bool = True


class _Lane:
    """Threads that refuse work once they have `places` jobs."""

    def __init__(self, name: str, threads: int, places: int) -> None:
        self._threads, self._free = ThreadPoolExecutor(threads, name), places

    async def run(self, work: Callable[[], T]) -> T | None:
        if not self._free:
            return None
        self._free -= 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            self._free += 1


class Ears:
    """Each job has threads of its own: sound never waits for words, nor an interruption for a transcript."""

    def __init__(
        self,
        activity: Callable[[], Callable[[Samples], float]] | None = None,
        recogniser: Recogniser | None = None,
        *,
        cancels_echo: bool = False,
        threads: int = 1,
    ) -> None:
        self.activity, self.recogniser, self.cancels_echo = activity, recogniser, cancels_echo
        self._sound = ThreadPoolExecutor(threads, "sound")
        self._glimpses = _Lane("glimpses", threads, 2 * threads)
        self._transcripts = _Lane("transcripts", threads, _WAITING_TRANSCRIPTS * threads)

    @classmethod
    def load(cls, options: EarOptions, engine: EngineInfo) -> "Ears":
        """Blocks. What is not installed is done without, since MiniCPM-o runs without the CPU engine's libraries."""
        threads = min(max(1, usable_cores() // 4), 8)
        cancels_echo = _has("pywebrtc_audio", "echo is not cancelled")
        if not _has("silero_vad", "the server cannot tell when a caller interrupts"):
            return cls(cancels_echo=cancels_echo, threads=threads)
        recogniser = _recogniser(options, engine, threads)
        return cls(VoiceActivity.load().stream, recogniser, cancels_echo=cancels_echo, threads=threads)

    def describe(self, engine: EngineInfo) -> EngineInfo:
        """What a caller gets from that engine on this server."""
        if not self.recogniser:
            return engine
        return replace(engine, transcripts=True, details={"recogniser": self.recogniser.name, **engine.details})

    def check_language(self, language: str | None) -> None:
        if language is not None and self.recogniser and not self.recogniser.speaks(language):
            raise BadInputError(f"The recogniser has no language {language[:16]!r}. Give a code such as en or zh.")

    async def process(self, work: Callable[[], T]) -> T:
        """A call has one such job at a time, so their number is bounded."""
        return await asyncio.get_running_loop().run_in_executor(self._sound, work)

    async def glimpse(self, samples: Samples, language: str | None) -> Glimpse | None:
        """None if the recogniser is overloaded."""
        recogniser = self.recogniser
        assert recogniser
        return await self._glimpses.run(lambda: recogniser.glimpse(samples, language))

    async def transcribe(self, samples: Samples, language: str | None) -> str | None:
        """None if the recogniser is overloaded."""
        recogniser = self.recogniser
        assert recogniser
        return await self._transcripts.run(lambda: recogniser.transcribe(samples, language))


def _has(module: str, loss: str) -> bool:
    if find_spec(module) is None:
        log.warning("The package %s is not installed, so %s.", module.replace("_", "-"), loss)
        return False
    return True


def _recogniser(options: EarOptions, engine: EngineInfo, threads: int) -> Recogniser | None:
    loss = "interruptions are judged by their length alone, and the server makes no transcripts"
    if not options.recognise or not _has("ctranslate2", loss):
        return None
    workers = threads if engine.transcripts else 2 * threads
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
