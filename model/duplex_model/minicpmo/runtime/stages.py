"""`Runtime` holds all the stages and their pools. A call submits work to them through a `Job`."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from duplex_model.minicpmo.cache.context import Context, Eviction
from duplex_model.minicpmo.cache.pages import PagePool, Pages
from duplex_model.minicpmo.cache.reserve import PageReserve
from duplex_model.minicpmo.config import AudioConfig, DecoderConfig
from duplex_model.minicpmo.nn.networks import Networks
from duplex_model.minicpmo.processing.images import Frame
from duplex_model.minicpmo.processing.tokenizer import Vocabulary
from duplex_model.minicpmo.runtime.audio import AudioStage
from duplex_model.minicpmo.runtime.llm import (
    CHAT_TOKENS,
    MAX_FEED_TOKENS,
    Feed,
    FeedResult,
    Guess,
    LanguageStage,
    RopeShift,
    Sampling,
)
from duplex_model.minicpmo.runtime.memory import MAX_UNIT_TOKENS, MemoryPlan
from duplex_model.minicpmo.runtime.scheduler import Request, Result, Scheduler, Stage
from duplex_model.minicpmo.runtime.token2wav import Token2WavStage
from duplex_model.minicpmo.runtime.tts import SpeechStage
from duplex_model.minicpmo.runtime.vision import VisionStage
from duplex_model.minicpmo.runtime.whisper import WhisperStage

UNIT_SECONDS = 1.0
PROMPT_SECONDS = 2.0  # a later deadline than any unit's, so that live calls go before new ones
_UNIT_TOKENS = 256  # more than a second of audio and a frame in two slices
_CPU_SLICE_TOKENS = 32  # its time grows with every token, where a GPU's hardly does


@dataclass(frozen=True)
class SpeechStages:
    tts: SpeechStage
    token2wav: Token2WavStage


class Runtime:
    """Building this allocates every pool and, on a GPU, compiles every kernel and captures every graph."""

    def __init__(
        self,
        networks: Networks,
        token2wav: Token2WavStage | None,
        vocabulary: Vocabulary,
        plan: MemoryPlan,
        window_tokens: int,
        *,
        cache_dtype: torch.dtype,
        trace: bool,
        whisper: WhisperStage | None = None,
    ) -> None:
        """`cache_dtype` is for the keys and values of the language model and the audio encoder."""

        def pool(config: DecoderConfig | AudioConfig, pages: int, dtype: torch.dtype, pinned: int = 0) -> PagePool:
            return PagePool(pages, config.layers, config.page_shape, dtype, networks.device, pinned_pages=pinned)

        self.scheduler = Scheduler()
        self.long_chat = asyncio.Lock()  # chats longer than a call's window run one at a time, to leave pages for calls
        self.tool_pages = PageReserve(plan.pools.tool_pages)
        self.trace = trace
        self.trims = Counter[str]()  # how often each kind of cache has reached its end, and been cut or emptied
        llm, audio = networks.llm.decoder.config, networks.audio.config
        self.llm = LanguageStage(
            networks.llm,
            vocabulary,
            pool(llm, plan.pools.llm_pages, cache_dtype, plan.pools.pinned_pages),
            plan.calls,
            longest=min(max(window_tokens, CHAT_TOKENS) + MAX_UNIT_TOKENS, plan.pools.llm_pages),
            trace=trace,
        )
        self.audio = AudioStage(
            networks.audio, pool(audio, plan.pools.audio_pages, cache_dtype), plan.calls, trace=trace
        )
        self.vision = VisionStage(networks.vision, networks.device, plan.calls)
        self.whisper = whisper
        self.pools = self.llm.pools | self.audio.pools
        self.speech = None
        if networks.tts and token2wav:
            tts_pool = pool(networks.tts.config.decoder, plan.pools.tts_pages, networks.dtype)
            self.speech = SpeechStages(
                SpeechStage(networks.tts, tts_pool, llm.width, plan.calls, trace=trace), token2wav
            )
            self.pools |= self.speech.tts.pools | token2wav.pools

    def vitals(self) -> dict[str, float]:
        """Raises after a CUDA fault or a hang, from which a process cannot recover."""
        self.scheduler.check_progress()
        for pool in self.pools.values():
            pool.check()
        vitals = {f"{name}_pool_share": pool.share_in_use for name, pool in self.pools.items()}
        vitals["pages_moved"] = sum(pool.pages_moved for pool in self.pools.values() if not pool.pinned_pages)
        if self.llm.pool.pinned_pages:
            vitals["parking_bytes_moved"] = self.llm.pool.pages_moved * self.llm.pool.page_bytes
        vitals |= {f"{name}_trims": count for name, count in self.trims.items()}
        if self.speech:
            vitals["token2wav_trims"] = self.speech.token2wav.trims
            vitals["token2wav_fallbacks"] = self.speech.token2wav.fallbacks
            vitals["speech_failures"] = self.speech.token2wav.failures
        if (device := self.llm.thread.device).type == "cuda":
            free, total = torch.cuda.mem_get_info(device)
            vitals["gpu_used_bytes"] = total - free
        return vitals


class Job:
    """The work for one unit or prompt. It has one deadline, and keeps the time that each stage took."""

    def __init__(self, runtime: Runtime, seconds: float = UNIT_SECONDS) -> None:
        self.runtime = runtime
        self.timings_ms: dict[str, float] = {}
        self.trace: dict[str, list[Tensor]] = {}
        self.deadline = time.monotonic() + seconds
        self.speech_failed = False  # some of its speech was not finite, and is silence

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.timings_ms[name] = self.timings_ms.get(name, 0) + 1000 * (time.perf_counter() - start)

    def record(self, **tensors: Tensor | None) -> None:
        if self.runtime.trace:
            for name, tensor in tensors.items():
                if tensor is not None:
                    self.trace.setdefault(name, []).append(tensor)

    async def run(self, stage: Stage[Request, Result], request: Request) -> Result:
        return await self.runtime.scheduler.submit(stage, request, self.deadline)

    async def feed(
        self,
        pages: Pages,
        offset: int,
        tokens: Sequence[int],
        embeddings: Sequence[Tensor] = (),
        sampling: Sampling | None = None,
        guess: Guess | None = None,
    ) -> FeedResult:
        """Feeds the language model. A long input goes in slices, so that other calls' steps run in between."""
        waiting, stage, scheduler = list(embeddings), self.runtime.llm, self.runtime.scheduler
        is_bulk = len(tokens) > _UNIT_TOKENS
        size = _CPU_SLICE_TOKENS if is_bulk and stage.thread.device.type == "cpu" else MAX_FEED_TOKENS
        submit = scheduler.submit_bulk if is_bulk else scheduler.submit
        for start in range(0, len(tokens), size):
            some = tokens[start : start + size]
            last = start + size >= len(tokens)
            given = waiting if last else take_rows(waiting, sum(token < 0 for token in some))
            request = Feed(pages, offset, some, given, sampling, guess) if last else Feed(pages, offset, some, given)
            with pages.busy():
                await scheduler.fetch(pages)
                fed = await submit(stage, request, self.deadline)
        assert fed is not None
        return fed

    async def encode_frames(self, frames: Sequence[Frame]) -> list[Tensor]:
        """Submits one batch of slices at a time, so that a call with many does not delay other calls' frames."""
        stage, embeddings = self.runtime.vision, []
        pieces = [piece for frame in frames for piece in frame.pieces]
        with self.timed("vision"):
            for start in range(0, len(pieces), stage.limits[0]):
                for encoded in await asyncio.gather(
                    *(self.run(stage, each) for each in pieces[start:][: stage.limits[0]])
                ):
                    self.record(vpm=encoded.states, vision_embeds=encoded.embeddings)
                    embeddings.append(encoded.embeddings)
        return embeddings

    async def evict(self, context: Context, eviction: Eviction) -> None:
        """Drops the oldest units from `context`, and shifts its prompt up to the first that remains (SPEC 6)."""
        if context.pending:
            await self.feed(context.pages, context.offset, context.pending)
            context.pending = ()
        shifted = context.prompt.pool.new()
        try:
            await self.runtime.scheduler.fetch(context.prompt)
            await self.run(self.runtime.llm, RopeShift(context.prompt, shifted, context.prompt_position(eviction)))
            context.evict(eviction, shifted)
        finally:
            shifted.clear()


def take_rows(parts: list[Tensor], count: int) -> list[Tensor]:
    """Removes the first `count` rows from `parts`, as views: outside a stage, no stream would wait for a copy."""
    taken = []
    while count:
        part = parts.pop(0)
        if len(part) > count:
            parts.insert(0, part[count:])
        taken.append(part[:count])
        count -= len(taken[-1])
    return taken
