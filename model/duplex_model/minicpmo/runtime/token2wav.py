"""The Token2Wav stage: voice prompts and chunks of speech from all calls, over paged caches."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from duplex_model.minicpmo.cache.pages import PagePool
from duplex_model.minicpmo.cache.voice import VoiceState
from duplex_model.minicpmo.nn.token2wav.config import (
    CODE_FRAMES,
    LOOKAHEAD_CODES,
    MAX_CACHED_FRAMES,
    MAX_CALL_CODES,
    MAX_PROMPT_CODES,
    OVERLAP_FRAMES,
    SILENCE_CODE,
    TAIL_FRAMES,
    Token2WavConfig,
)
from duplex_model.minicpmo.nn.token2wav.layers import BRANCHES, carry_size
from duplex_model.minicpmo.nn.token2wav.model import Token2Wav
from duplex_model.minicpmo.processing.voice_prompt import VoicePrompt
from duplex_model.minicpmo.runtime.graphs import StageThread, sizes_up_to
from duplex_model.minicpmo.runtime.token2wav_graphs import Row, Speech, Token2WavGraphs

logger = logging.getLogger(__name__)

_BATCH_SIZES = (1, 2, 4, 8, 16, 32)
_TYPICAL_PROMPT_FRAMES = 300  # six seconds
_MIN_PROMPT_CODES = 25
_MIN_OPEN_CODES = LOOKAHEAD_CODES + OVERLAP_FRAMES // CODE_FRAMES  # a call must fill the overlap that it leaves


@dataclass(frozen=True)
class Prime:
    """Makes `state` that of a turn about to begin in this voice."""

    prompt: VoicePrompt
    state: VoiceState

    def __post_init__(self) -> None:
        codes = len(self.prompt.codes)
        if not _MIN_PROMPT_CODES <= codes <= MAX_PROMPT_CODES:
            raise ValueError(f"a voice prompt has {_MIN_PROMPT_CODES} to {MAX_PROMPT_CODES} codes, not {codes}")
        if len(self.prompt.mel) != self.frames:
            raise ValueError(f"{codes} codes need {self.frames} mel frames, not {len(self.prompt.mel)}")

    @property
    def frames(self) -> int:
        return len(self.prompt.codes) * CODE_FRAMES


@dataclass(frozen=True)
class Vocode:
    """Speaks `codes` and advances `state`. Unless the call is final, the last three are look-ahead."""

    state: VoiceState
    codes: Sequence[int]
    final: bool
    seed: int  # of the vocoder's noise; the same seed in two calls repeats the same hiss

    def __post_init__(self) -> None:
        least = 1 if self.final else _MIN_OPEN_CODES
        if not least <= len(self.codes) <= MAX_CALL_CODES:
            raise ValueError(f"this call takes {least} to {MAX_CALL_CODES} codes, not {len(self.codes)}")
        if not self.state.prompt_frames:
            raise ValueError("the state has not been primed with a voice")

    @property
    def frames(self) -> int:
        return (len(self.codes) - (0 if self.final else LOOKAHEAD_CODES)) * CODE_FRAMES


@dataclass(frozen=True)
class _PoolPlan:
    capacity: int
    layers: int
    page_shape: tuple[int, ...]
    dtype: torch.dtype


def _plan_pools(
    config: Token2WavConfig, steps: int, dtype: torch.dtype, speakers: int, voices: int
) -> dict[str, _PoolPlan]:
    call_frames = MAX_CALL_CODES * CODE_FRAMES
    # A turn's tail stays that of its voice's prompt, whose pages it shares.
    typical = (speakers + voices) * _TYPICAL_PROMPT_FRAMES + min(speakers, _BATCH_SIZES[-1]) * call_frames
    frames = max(typical, MAX_CACHED_FRAMES + call_frames)
    encoder_page = (2, config.encoder_heads, config.encoder_width // config.encoder_heads)
    estimator_page = (2, BRANCHES * config.estimator_heads, config.estimator_head_size)
    carries = max(2, 3 * speakers + voices)  # a speaker's last, its next, and one that a snapshot holds
    return {
        "encoder": _PoolPlan(frames // CODE_FRAMES, config.encoder_blocks, encoder_page, dtype),
        "up_encoder": _PoolPlan(frames, config.up_encoder_blocks, encoder_page, dtype),
        "estimator": _PoolPlan(frames, steps * config.estimator_blocks, estimator_page, dtype),
        "carry": _PoolPlan(carries, 1, (carry_size(config, steps),), torch.float32),
    }


def token2wav_pool_bytes(config: Token2WavConfig, steps: int, dtype: torch.dtype, *, speakers: int, voices: int) -> int:
    """The device memory that the pools of a stage with these arguments take."""
    return sum(
        (plan.capacity + 1) * plan.layers * math.prod(plan.page_shape) * plan.dtype.itemsize
        for plan in _plan_pools(config, steps, dtype, speakers, voices).values()
    )


class Token2WavStage:
    """The pools hold `speakers` turns and `voices` primed states of six-second voices. Others are parked.

    A row that overflows in `model` is run again, alone, by `fallback`: the same weights in fp32.
    An `eager` stage is for a trial at the start: it captures no graphs, and leaves it to its user to report a failure.
    """

    def __init__(
        self,
        model: Token2Wav,
        fallback: Token2Wav | None,
        *,
        speakers: int,
        voices: int,
        max_batch: int,
        trace: bool = False,
        eager: bool = False,
    ) -> None:
        self.thread = StageThread("token2wav", model.device, eager=eager)
        self.pools = {
            name: PagePool(plan.capacity, plan.layers, plan.page_shape, plan.dtype, model.device)
            for name, plan in _plan_pools(model.config, model.steps, model.dtype, speakers, voices).items()
        }
        self.trims = 0  # calls after which the caches were cut
        self.fallbacks = 0  # rows that were run again
        self.failures = 0  # rows that stayed non-finite, and were silenced
        rows = min(max_batch, _BATCH_SIZES[-1])
        # Calls, voice prompts, and pages of the largest pool. The encoder's pools fill in step with that one.
        self.limits = (rows, 1, self.pools["estimator"].capacity, self.pools["carry"].capacity)
        self._config, self._eager = model.config, eager
        self._graphs = Token2WavGraphs(self.thread, model, self.pools, sizes_up_to(rows, _BATCH_SIZES), trace=trace)
        self._fallback = None
        if fallback is not None:
            self._fallback = Token2WavGraphs(self.thread, fallback, self.pools, [1], trace=trace, tf32=True)

    def new_state(self) -> VoiceState:
        return VoiceState.empty(self.pools)

    def cost(self, request: Prime | Vocode) -> Sequence[int]:
        if isinstance(request, Prime):
            return 0, 1, request.frames, 1
        return 1, 0, len(request.state.estimator) + request.frames, 2

    def plan(self, batch: Sequence[Prime | Vocode]) -> Callable[[], list[Speech]]:
        codes = [self._checked_codes(request) for request in batch]
        for request in batch:
            if isinstance(request, Prime):
                request.state.clear()
                request.state.prompt_frames = request.frames
            request.state.grow(request.frames // CODE_FRAMES, request.frames)
        placed = {
            name: pool.place([request.state.pages[name] for request in batch]) for name, pool in self.pools.items()
        }

        # Trimming frees slots that this batch still reads. That is safe once everything is placed, since no
        # slot is given out again before the next batch.
        rows = []
        for index, request in enumerate(batch):
            state, slots = request.state, {name: found[index] for name, found in placed.items()}
            slots["encoder"] = slots["encoder"][state.encoder_order]
            newest = slots["estimator"]  # come first there, and its attention has no positions
            slots["estimator"] = np.concatenate([newest[request.frames :], newest[: request.frames]])
            if isinstance(request, Prime):
                rows.append(Row(codes[index], request.frames, slots))
            else:
                rows.append(Row(codes[index], request.frames, slots, state.has_spoken, request.final, request.seed))
                state.has_spoken = True
            self.trims += state.cut(TAIL_FRAMES)
        prompts = [request.prompt if isinstance(request, Prime) else None for request in batch]
        return lambda: self._run(rows, prompts)

    def _checked_codes(self, request: Prime | Vocode) -> Sequence[int]:
        codes = (
            [*request.prompt.codes, *[SILENCE_CODE] * LOOKAHEAD_CODES] if isinstance(request, Prime) else request.codes
        )
        # On a GPU an index out of range would end the process, and every call with it.
        if min(codes) < 0 or max(codes) >= self._config.vocab_size:
            raise ValueError(f"speech codes must be from 0 to {self._config.vocab_size - 1}")
        return codes

    def _run(self, rows: Sequence[Row], prompts: Sequence[VoicePrompt | None]) -> list[Speech]:
        calls = [row for row, prompt in zip(rows, prompts, strict=True) if prompt is None]
        spoken = iter(self._graphs.speak(calls) if calls else ())
        results = []
        for row, prompt in zip(rows, prompts, strict=True):
            result = next(spoken) if prompt is None else self._graphs.prime(row, prompt)
            results.append(result if result.finite else self._recover(result, row, prompt))
        return results

    def _recover(self, result: Speech, row: Row, prompt: VoicePrompt | None) -> Speech:
        """A call writes only new pages, so running it again starts from the same state."""
        if self._fallback is not None:
            self.fallbacks += 1
            if self.fallbacks == 1:
                logger.warning("Token2Wav overflowed fp16. Such chunks are run again in fp32, which is slower.")
            result = self._fallback.speak([row])[0] if prompt is None else self._fallback.prime(row, prompt)
        if not result.finite:
            self.failures += 1
            if self.failures == 1 and not self._eager:
                logger.error("Token2Wav's output is not finite. Such chunks are replaced by silence.")
        return result
