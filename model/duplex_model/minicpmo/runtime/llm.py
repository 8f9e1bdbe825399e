"""The language-model stage. Prefills and decode steps of different calls share one pass over the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplex_model.minicpmo.cache.host import SCRATCH_SLOT, Ids
from duplex_model.minicpmo.cache.pages import PagePool, Pages
from duplex_model.minicpmo.kernels.layout import TILE_ROWS, Layout
from duplex_model.minicpmo.kernels.plain import narrow, rotate
from duplex_model.minicpmo.nn.decoder import LanguageModel
from duplex_model.minicpmo.nn.sampling import TextParams, TextSampler
from duplex_model.minicpmo.processing.tokenizer import Vocabulary
from duplex_model.minicpmo.runtime.graphs import (
    Graphs,
    HostBuffer,
    Padding,
    StageThread,
    lay_out,
    padding_layout,
    sizes_up_to,
)

MAX_FEED_TOKENS = 512
CHAT_TOKENS = 8192
MAX_HISTORY_TOKENS = 1024
_TOKEN_SIZES = (1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)
_ROW_SIZES = (1, 2, 4, 16, 64)
MANY_CALLS = 160  # beyond this, 64 rows a batch cannot keep up with their steps
_CANDIDATES = 128
_NARROW_TOP_K = 100  # leaves room among the candidates for ties
_SHIFT_SIZES = (128, 384)  # in pages


@dataclass(frozen=True)
class Sampling:
    """Asks to sample a token after the last one fed."""

    params: TextParams
    history: Sequence[int]
    draws: Sequence[float]


class Pick(NamedTuple):
    token: int
    in_history: bool  # it counts for the repetition penalty


class Guess(NamedTuple):
    """A token that is fed too, in case it is the one sampled. If it is not, the caller drops its page."""

    token: int
    sampling: Sampling  # of the token after it


@dataclass(frozen=True)
class Feed:
    pages: Pages
    offset: int  # the position of the first page
    tokens: Sequence[int]
    embeddings: Sequence[Tensor] = ()  # together, one row for each AUDIO or IMAGE
    sampling: Sampling | None = None
    guess: Guess | None = None  # with a `sampling`

    @property
    def all_tokens(self) -> Sequence[int]:
        return [*self.tokens, self.guess.token] if self.guess else self.tokens


@dataclass(frozen=True)
class RopeShift:
    """Fill the empty `target` with a copy of `source` whose keys are `distance` positions further on."""

    source: Pages
    target: Pages
    distance: int


@dataclass(frozen=True)
class FeedResult:
    hidden: Tensor  # [1, width], of the last token
    pick: Pick | None = None
    logits: Tensor | None = None  # only when tracing
    guessed: "FeedResult | None" = None  # what feeding the guess gave


class LanguageStage:
    def __init__(
        self,
        model: LanguageModel,
        vocabulary: Vocabulary,
        pool: PagePool,
        max_calls: int,
        longest: int,
        *,
        trace: bool,
    ) -> None:
        """`longest` is the most pages that one call or chat can have."""
        device, config = pool.data.device, model.decoder.config
        self.thread = StageThread("llm", device, urgent=True)
        self.pool, self.pools = pool, {"llm": pool}
        self._model, self.longest, self._trace = model, longest, trace
        self._tile_rows = TILE_ROWS * config.key_heads // config.heads
        self._sampler = TextSampler(vocabulary, device)
        row_sizes = sizes_up_to(2 * max_calls, _ROW_SIZES) + [128] * (max_calls > MANY_CALLS)
        self._rows = row_sizes[-1]
        self.limits = self._rows, _TOKEN_SIZES[-1], pool.capacity
        # Passes from one graph to the next.
        self._last = torch.zeros(self._rows, config.width, dtype=model.embeddings.dtype, device=device)
        self._picks = HostBuffer(self.thread, torch.int64, self._rows, 2)
        self._forward = Graphs(self.thread, self._run_decoder, self._feed_padding, _TOKEN_SIZES)
        self._shift = Graphs(self.thread, self._run_shift, _shift_padding, sizes_up_to(2 * max_calls, _SHIFT_SIZES))
        # Sorting the whole vocabulary is slow, so only batches with a call that needs it do so.
        self._pick_narrow, self._pick_wide = (
            Graphs(self.thread, partial(self._run_sampler, candidates), self._sampling_padding, row_sizes)
            for candidates in (min(_CANDIDATES, model.embeddings.tokens), model.embeddings.tokens)
        )

    def cost(self, request: Feed | RopeShift) -> tuple[int, int, int]:
        if isinstance(request, RopeShift):
            return 1, 0, 2 * len(request.source)
        tokens = len(request.all_tokens)
        return 2 if request.guess else 1, tokens, len(request.pages) + tokens

    def plan(self, batch: Sequence[Feed | RopeShift]) -> Callable[[], list[FeedResult | None]]:
        order = [i for i, request in enumerate(batch) if isinstance(request, Feed) and request.sampling]
        order += [i for i, request in enumerate(batch) if isinstance(request, Feed) and not request.sampling]
        feeds = [request for i in order if isinstance(request := batch[i], Feed)]
        shifts = [request for request in batch if isinstance(request, RopeShift)]
        for feed in feeds:
            feed.pages.grow(len(feed.all_tokens))
        for shift in shifts:
            shift.target.grow(len(shift.source))
        slots = self.pool.place([feed.pages for feed in feeds] + [p for s in shifts for p in (s.source, s.target)])

        def work() -> list[FeedResult | None]:
            if moves := slots[len(feeds) :]:
                distances = np.repeat([shift.distance for shift in shifts], [len(source) for source in moves[::2]])
                self._shift.run_all(
                    sources=np.concatenate(moves[::2]), targets=np.concatenate(moves[1::2]), distances=distances
                )
            results = dict(zip(order, self._feed(feeds, slots[: len(feeds)]) if feeds else [], strict=True))
            return [results.get(i) for i in range(len(batch))]

        return work

    def _feed(self, feeds: Sequence[Feed], slots: Sequence[Ids]) -> list[FeedResult]:
        """The feeds that sample a token must come first."""
        fed = [feed.all_tokens for feed in feeds]
        counts = list(map(len, fed))
        ends = [feed.offset + len(mine) for feed, mine in zip(feeds, slots, strict=True)]
        tokens = np.array([token for some in fed for token in some])
        last_rows, samplings = list[int](), list[Sampling]()
        for feed, stop in zip(feeds, accumulate(counts), strict=True):
            last_rows += [stop - 2, stop - 1] if feed.guess else [stop - 1]
            samplings += filter(None, [feed.sampling, feed.guess and feed.guess.sampling])
        self._forward.run(
            len(tokens),
            words=self._model.embeddings.rows(tokens.clip(min=0)),
            given=tokens < 0,
            positions=[
                position for end, count in zip(ends, counts, strict=True) for position in range(end - count, end)
            ],
            embeddings=[part for feed in feeds for part in feed.embeddings],
            last_rows=last_rows,
            **lay_out(slots, counts, self._tile_rows, causal=True),
        )
        results = iter(self._sample(self._last[: len(last_rows)].clone().split(1), samplings))
        return [replace(next(results), guessed=next(results)) if feed.guess else next(results) for feed in feeds]

    def _sample(self, hidden: Sequence[Tensor], samplings: Sequence[Sampling]) -> list[FeedResult]:
        """A result for each of `hidden`. The first of them have `samplings`."""
        answered = []
        if samplings:
            few = all(each.params.temperature == 0 or 0 < each.params.top_k <= _NARROW_TOP_K for each in samplings)
            graphs = self._pick_narrow if few else self._pick_wide
            logits = graphs.run(len(samplings), **self._pack_samplings(samplings))
            answered = [
                FeedResult(hidden[i], Pick(token, bool(in_history)), logits[i].clone() if self._trace else None)
                for i, (token, in_history) in enumerate(self._picks.read(len(samplings)).tolist())
            ]
        return answered + [FeedResult(state) for state in hidden[len(samplings) :]]

    def _pack_samplings(self, samplings: Sequence[Sampling]) -> dict[str, NDArray[Any]]:
        history = np.zeros((len(samplings), MAX_HISTORY_TOKENS), np.int64)
        for row, sampling in zip(history, samplings, strict=True):
            row[:] = sampling.history[0] if sampling.history else 0
            row[: len(sampling.history)] = sampling.history
        params = [each.params if each.history else each.params._replace(repetition_penalty=1) for each in samplings]
        return {
            "params": np.array(params),
            "history": history,
            "draws": np.array([sampling.draws for sampling in samplings]),
        }

    def _run_shift(self, sources: Tensor, targets: Tensor, distances: Tensor) -> None:
        data = self.pool.data
        pages = data[:, sources]
        pages[:, :, 0] = narrow(rotate(pages[:, :, 0], self._model.decoder.rope(distances)), data.dtype)
        data[:, targets] = pages

    def _feed_padding(self, tokens: int) -> Padding:
        rows = min(tokens, self._rows)
        return {
            "words": self._model.embeddings.rows(np.zeros(tokens, np.int64)),
            "given": np.zeros(tokens, np.bool_),
            "positions": np.zeros(tokens, np.int64),
            "embeddings": self._last.new_zeros(tokens, self._last.shape[1]),
            "last_rows": np.zeros(rows, np.int64),
            **padding_layout(tokens, rows + (tokens - rows) // self._tile_rows, rows * self.longest),
        }

    def _run_decoder(
        self, words: Tensor, given: Tensor, positions: Tensor, embeddings: Tensor, last_rows: Tensor, **layout: Tensor
    ) -> None:
        decoder = self._model.decoder
        x = torch.where(given[:, None], embeddings[(given.cumsum(0) - 1).clamp(min=0)], words.view(embeddings.dtype))
        splits = 16 if len(x) <= 16 else 8 if len(x) <= 64 else 4 if len(x) <= 256 else 1
        ragged = Layout(layout["slots"], layout["tiles"], layout["writes"], causal=True, splits=splits)
        hidden = decoder(x, decoder.rope(positions), self.pool.data, ragged)
        self._last[: len(last_rows)] = hidden[last_rows]

    def _sampling_padding(self, rows: int) -> Padding:
        return {
            "params": np.array([TextParams()] * rows, np.float32),
            "history": np.zeros((rows, MAX_HISTORY_TOKENS), np.int64),
            "draws": np.ones((rows, 2), np.float32),
        }

    def _run_sampler(self, candidates: int, params: Tensor, history: Tensor, draws: Tensor) -> Tensor:
        logits = self._model.head(self._last[: len(params)])
        self._picks.write(self._sampler.pick(self._sampler.distribution(logits, params, history, candidates), draws))
        return logits


def _shift_padding(pages: int) -> Padding:
    scratch = np.full(pages, SCRATCH_SLOT, np.int64)
    return {"sources": scratch, "targets": scratch, "distances": np.zeros(pages, np.int64)}
