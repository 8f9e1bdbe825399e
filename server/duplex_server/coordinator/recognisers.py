"""The pool of speech recognisers that all calls share. Each runs in a worker process, or one on the engine's GPU."""

import asyncio
import contextvars
import logging
import math
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

from duplex_model.cascade.options import CascadeOptions
from duplex_model.engine import EngineInfo, Recognised, Samples, WhisperEngine, WhisperInfo
from duplex_model.errors import EngineFaultError, EngineLostError, StartupError
from duplex_model.fairness import FairQueue
from duplex_model.resources import usable_cores
from duplex_model.speech.partial_transcript import PartialTranscript
from duplex_model.speech.recognition import Recogniser, load_and_transcribe
from duplex_model.speech.whisper import Decoded, WhisperRequest
from duplex_server.coordinator.workers import STUCK_S, ModelWorkers, running
from duplex_server.ipc.worker import ModelWorker, Worker, vitals_of, yield_cpu

log = logging.getLogger(__name__)

_CALLS_PER_WORKER = 16
_MOST_WORKERS = 8
_GPU_PLACES = 16  # for transcripts that run at once. A worker process has one
_PARTIALS_PER_PLACE = 2  # a later one would come too late to judge an interruption
_WAITING_PER_PLACE = 4  # transcripts, beyond which those that nobody waits for are dropped
_LOSS = "interruptions are judged by their length alone, and the server makes no transcripts"


@dataclass(frozen=True)
class RecogniserInfo:
    name: str
    languages: frozenset[str]


class RecogniserPool(ModelWorkers):
    """Both methods give None if the workers have failed, or if the job was dropped under load."""

    def __init__(
        self, workers: Sequence[ModelWorker] = (), info: RecogniserInfo | None = None, places: int = 1
    ) -> None:
        """Each worker runs `places` transcripts at once."""
        super().__init__(workers)
        self.info, self._places = info, places
        self.apart: Callable[[Samples, str | None], Recognised] | None = None  # the same model, for any other process
        self._transcribing = FairQueue(len(workers) * places)
        self._waiting_since: list[float] = []

    @property
    def wait_s(self) -> float:
        """How long the oldest queued transcript has waited."""
        return asyncio.get_running_loop().time() - self._waiting_since[0] if self._waiting_since else 0

    def vitals(self) -> dict[str, float]:
        return vitals_of("recognisers", self._workers)

    async def transcribe_partial(self, samples: Samples, language: str | None) -> PartialTranscript | None:
        partial: PartialTranscript | None = await self._run_soon(
            "transcribe_partial", _PARTIALS_PER_PLACE * self._places, samples, language
        )
        return partial

    async def recognise(self, samples: Samples, language: str | None, awaited: bool) -> Recognised | None:
        """One that is `awaited`, by a client or by tools, is never dropped. A call asks for one at a time."""
        most_waiting = _WAITING_PER_PLACE * self._places * self.ready
        if not self.ready or (not awaited and len(self._waiting_since) >= most_waiting):
            return None
        self._waiting_since.append(since := asyncio.get_running_loop().time())
        try:
            release = await self._transcribing.acquire()
        finally:
            self._waiting_since.remove(since)
        job = asyncio.create_task(self._recognise(samples, language))
        job.add_done_callback(lambda _: release())
        return await asyncio.shield(job)

    async def _recognise(self, samples: Samples, language: str | None) -> Recognised | None:
        """If a worker fails, one other is tried."""
        words: Recognised | None = None
        tried: list[ModelWorker] = []
        while words is None and len(tried) < 2 and (worker := self._least_busy("recognise", tried)):
            tried.append(worker)
            words = await self._start("recognise", worker, samples, language)
        return words


@asynccontextmanager
async def open_pool(
    model: str | None,
    language: str | None,
    engine: EngineInfo,
    running_engine: Callable[[], WhisperEngine | None] = lambda: None,
) -> AsyncIterator[RecogniserPool]:
    """Raises `StartupError` if the operator named a model or a language. Otherwise it does without a recogniser."""
    if engine.whisper:
        chosen = _chosen(model, language, engine)
        with closing(_EngineRecogniser(engine.whisper, chosen and chosen[1], running_engine)) as worker:
            pool = RecogniserPool(
                [worker], RecogniserInfo(engine.whisper.name, frozenset(worker.languages)), _GPU_PLACES
            )
            if chosen and find_spec("ctranslate2"):
                pool.apart = partial(load_and_transcribe, *chosen)
            yield pool
        return
    if not find_spec("ctranslate2"):
        log.warning("The package ctranslate2 is not installed, so %s.", _LOSS)
        yield RecogniserPool()
        return
    count = max(1, min(math.ceil(engine.max_calls / _CALLS_PER_WORKER), usable_cores() // 2, _MOST_WORKERS))
    make = partial(_RecogniserWorker, model, language, engine, shares_cores=count > 1)
    workers = [Worker("A recogniser process", make) for _ in range(count)]
    async with AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(running(workers))
        except StartupError as error:
            if model or language:
                raise
            log.warning("%s Until then, %s.", error, _LOSS)
            yield RecogniserPool()
            return
        pool = RecogniserPool(workers, await workers[0].call("info"))
        if chosen := _chosen(model, language, engine):
            pool.apart = partial(load_and_transcribe, *chosen)
        yield pool


def _chosen(model: str | None, language: str | None, engine: EngineInfo) -> tuple[str, str] | None:
    """The model and its default language. Beside random weights it has random weights too, unless one is named."""
    if engine.scripted and model is None:
        return None
    return model or CascadeOptions.asr_model, language or (
        CascadeOptions.asr_language if engine.transcripts else "auto"
    )


class _RecogniserWorker:
    """Each kind of job has a thread, so that an interruption never waits for a transcript."""

    def __init__(self, model: str | None, language: str | None, engine: EngineInfo, *, shares_cores: bool) -> None:
        if shares_cores:  # a pool can fill the machine, and audio must not wait for words
            yield_cpu()
        threads = 1 if engine.transcripts else 2
        self._recogniser: Recogniser
        if chosen := _chosen(model, language, engine):
            self._recogniser = Recogniser.load(*chosen, 1, threads)
            self._recogniser.warm_up()
        else:
            from duplex_model.synthetic.recogniser import RandomRecogniser

            self._recogniser = RandomRecogniser.make(threads)
        self._partials, self._transcripts = ThreadPoolExecutor(1, "partials"), ThreadPoolExecutor(1, "transcripts")

    def info(self) -> RecogniserInfo:
        return RecogniserInfo(self._recogniser.name, frozenset(self._recogniser.languages))

    async def transcribe_partial(self, samples: Samples, language: str | None) -> PartialTranscript:
        return await asyncio.wrap_future(self._partials.submit(self._recogniser.transcribe_partial, samples, language))

    async def recognise(self, samples: Samples, language: str | None) -> Recognised:
        return await asyncio.wrap_future(self._transcripts.submit(self._recogniser.recognise, samples, language))


class _EngineRecogniser:
    """Applies the recogniser's rules in this process, on a thread for each job. Whichever engine is up runs Whisper."""

    def __init__(self, whisper: WhisperInfo, language: str | None, engine: Callable[[], WhisperEngine | None]) -> None:
        """Without `language`, the weights are random."""
        self.languages, self.ready = whisper.languages, asyncio.Event()
        self.ready.set()
        self._engine, self._loop = engine, asyncio.get_running_loop()
        if language:
            self._recogniser = Recogniser(self, whisper.name, language)
        else:
            from duplex_model.synthetic.recogniser import RandomRecogniser

            self._recogniser = RandomRecogniser(self, whisper.name, "auto")
        self._threads = ThreadPoolExecutor(_GPU_PLACES * (1 + _PARTIALS_PER_PLACE), "recogniser")

    async def call(self, method: str, *arguments: object) -> Any:
        job = partial(contextvars.copy_context().run, getattr(self._recogniser, method), *arguments)
        try:
            return await self._loop.run_in_executor(self._threads, job)
        except EngineFaultError:
            raise
        except Exception as error:
            log.exception("The recogniser failed")
            raise EngineFaultError.caused_by(error) from None

    def run(self, request: WhisperRequest) -> Decoded:
        if not (engine := self._engine()):
            raise EngineLostError("The engine is not running.")
        return asyncio.run_coroutine_threadsafe(engine.run_whisper(request), self._loop).result(STUCK_S)

    async def kill(self) -> None:
        """The server watches the engine itself."""

    def usage(self) -> tuple[float, int]:
        return 0, 0  # it is part of the engine's and of this process's

    def close(self) -> None:
        self.ready.clear()
        self._threads.shutdown(wait=False)
