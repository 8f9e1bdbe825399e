"""The speech-decoder stage: a condition and 25 draws in one replay (SPEC 7.2, 9.3)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplex_model.minicpmo.cache.host import SCRATCH_SLOT
from duplex_model.minicpmo.cache.pages import PagePool, Pages
from duplex_model.minicpmo.kernels.layout import Layout
from duplex_model.minicpmo.nn.decoder import SpeechModel
from duplex_model.minicpmo.nn.sampling import CODE_PENALTY_WINDOW, CodeParams, CodeSampler
from duplex_model.minicpmo.runtime.graphs import Graphs, HostBuffer, Padding, StageThread, sizes_up_to

UNIT_CODES = 25
"""The reference draws a 26th code and always throws it away. We feed the 25th and draw no more."""

CONDITION_ROWS = 32
_SPLITS = 4


@dataclass(frozen=True)
class TtsRequest:
    """Afterwards `pages` ends with UNIT_CODES new pages. The caller drops those of codes that were not generated."""

    pages: Pages
    tokens: Sequence[int]  # the condition, of at most CONDITION_ROWS
    hidden: Sequence[Tensor]  # one [1, LLM width] for each token, but for the markers at the end
    params: CodeParams
    draws: NDArray[np.floating]  # [UNIT_CODES]
    least: int = 0  # codes before it may stop
    history: Sequence[int] = ()  # at most CODE_PENALTY_WINDOW earlier codes; they need `params` with a filter
    lead: int | None = None  # a code that is fed in place of a condition

    @property
    def rows(self) -> int:
        return len(self.tokens) if self.lead is None else 1

    @property
    def new_pages(self) -> int:
        return self.rows + UNIT_CODES


@dataclass(frozen=True)
class TtsResult:
    codes: list[int]
    trace: dict[str, Tensor] = field(default_factory=dict)


class SpeechStage:
    def __init__(self, model: SpeechModel, pool: PagePool, llm_width: int, max_calls: int, *, trace: bool) -> None:
        self.thread = StageThread("tts", pool.data.device, urgent=True)
        self.pool, self.pools = pool, {"tts": pool}
        self.config = model.config
        self._model, self._llm_width, self._trace = model, llm_width, trace
        sizes = sizes_up_to(max_calls, (1, 2, 4, 16, 32))
        self._codes = HostBuffer(self.thread, torch.int64, sizes[-1], UNIT_CODES)
        # Filters slow every draw, so only batches with an answer of the turn-based modes pay for them.
        self._plain = Graphs(self.thread, partial(self._speak, False), self._padding, sizes)
        self._filtered = Graphs(
            self.thread, partial(self._speak, True), self._padding, {1, min(4, sizes[-1]), sizes[-1]}
        )
        self.limits = sizes[-1], pool.capacity

    def cost(self, request: TtsRequest) -> tuple[int, int]:
        return 1, len(request.pages) + request.new_pages

    def plan(self, batch: Sequence[TtsRequest]) -> Callable[[], list[TtsResult]]:
        tokens = np.zeros((len(batch), CONDITION_ROWS), np.int64)
        history = np.full((len(batch), CODE_PENALTY_WINDOW), self.config.audio_tokens - 1)
        spans, first_key = [], 0
        for row, recent, request in zip(tokens, history, batch, strict=True):
            row[: len(request.tokens)] = request.tokens
            recent[len(recent) - len(request.history) :] = request.history
            lead = -1 if request.lead is None else request.lead
            spans.append((first_key, len(request.pages), request.rows, len(request.hidden), request.least, lead))
            request.pages.grow(request.new_pages)
            first_key += len(request.pages)
        tokens = tokens.clip(max=self.config.text_tokens - 1)  # the LLM's table may have more padding rows than this
        graphs = self._filtered if any(request.params.top_p for request in batch) else self._plain
        slots = np.concatenate(self.pool.place([request.pages for request in batch]))

        def work() -> list[TtsResult]:
            inner = graphs.run(
                len(batch),
                words=self._model.text_embeddings.rows(tokens),
                hidden=[state for request in batch for state in request.hidden],
                spans=spans,
                slots=slots,
                params=[request.params for request in batch],
                history=history,
                draws=np.stack([request.draws for request in batch]),
            )
            drawn = self._codes.read(len(batch)).tolist()
            return [self._result(request, drawn[i], inner, i) for i, request in enumerate(batch)]

        return work

    def _result(self, request: TtsRequest, drawn: list[int], inner: Sequence[Tensor], row: int) -> TtsResult:
        eos = self._model.config.audio_tokens - 1
        codes = drawn[: drawn.index(eos)] if eos in drawn else drawn
        if not self._trace:
            return TtsResult(codes)
        condition, states, first_logits = (tensor[row].clone() for tensor in inner)
        trace = {
            "tts_condition": condition[: request.rows],
            "tts_hidden": states[: len(codes) + 1],
            "tts_first_logits": first_logits,
        }
        return TtsResult(codes, trace)

    def _padding(self, rows: int) -> Padding:
        return {
            "words": self._model.text_embeddings.rows(np.zeros((rows, CONDITION_ROWS), np.int64)),
            "hidden": self.pool.data.new_zeros(rows * CONDITION_ROWS, self._llm_width),
            "spans": np.zeros((rows, 6), np.int64),  # first key, cached pages, rows, rows of text, least codes, lead
            "params": np.array([CodeParams()] * rows, np.float32),
            "history": np.zeros((rows, CODE_PENALTY_WINDOW), np.int64),
            "draws": np.ones((rows, UNIT_CODES), np.float32),
            "slots": np.full(rows * self.config.positions, SCRATCH_SLOT, np.int32),
        }

    def _speak(
        self,
        filtered: bool,
        words: Tensor,
        hidden: Tensor,
        spans: Tensor,
        params: Tensor,
        history: Tensor,
        draws: Tensor,
        slots: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Draws the codes. For tracing, returns the condition, the state before each draw and the first logits."""
        model, caches = self._model, self.pool.data
        first_key, cached, counts, texts, least, lead = spans.unbind(1)
        row = torch.arange(len(spans), device=spans.device)

        def layouts(first_row: Tensor, rows: Tensor, positions: Tensor, fed: Tensor) -> list[Layout]:
            """One for each pass of `positions` [passes, batch, rows], made together to save kernels."""
            tiles = torch.stack(torch.broadcast_tensors(first_row, rows, first_key, positions[..., 0] + rows), -1)
            writes = torch.where(fed, slots[(first_key[:, None] + positions).clamp(max=len(slots) - 1)], SCRATCH_SLOT)
            passes = zip(tiles.int().contiguous(), writes.flatten(1).long().contiguous(), strict=True)
            splits, steps = _SPLITS if len(row) <= 4 else 1, positions.shape[2] == 1
            return [Layout(slots, *each, causal=True, splits=splits, steps=steps) for each in passes]

        column = torch.arange(CONDITION_ROWS, device=spans.device)
        is_text = column < texts[:, None]
        projected = model.project(hidden)[(is_text.flatten().cumsum(0) - 1).clamp(min=0)].view(*is_text.shape, -1)
        condition = words.view(hidden.dtype) + torch.where(is_text[..., None], projected, 0)
        if filtered:
            condition[:, 0] = torch.where(lead[:, None] < 0, condition[:, 0], model.code_embeddings[lead.clamp(min=0)])
        positions = cached[:, None] + column
        (fed,) = layouts(row * CONDITION_ROWS, counts, positions[None], column < counts[:, None])
        outputs = model.decoder(condition.flatten(0, 1).clone(), model.decoder.rope(positions.flatten()), caches, fed)
        states = [outputs[row * CONDITION_ROWS + (counts - 1).clamp(min=0)]]

        sampler = CodeSampler(params, filtered=filtered)
        eos_bias = torch.where(column[:UNIT_CODES, None] < least, -torch.inf, 0)
        active = counts > 0
        positions = column[:UNIT_CODES, None] + cached + counts
        rope = model.decoder.rope(positions)
        earlier = history.shape[1] * filtered
        drawn = torch.cat([history[:, :earlier], spans.new_zeros(len(row), UNIT_CODES)], dim=1)
        codes = drawn[:, earlier:]
        for step, fed in enumerate(layouts(row, active.long(), positions[..., None], active[:, None])):
            history = drawn[:, : earlier + step]
            sampler.pick(model.head(states[-1]), history, eos_bias[step], draws[:, step], out=codes[:, step])
            states.append(model.decoder(model.code_embeddings[codes[:, step]], rope[step], caches, fed))
        self._codes.write(codes)
        return condition, torch.stack(states, dim=1), model.head(states[0])
