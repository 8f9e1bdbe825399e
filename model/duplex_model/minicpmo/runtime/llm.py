"""The language-model stage. Prefills and decode steps of different calls share one pass over the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplex_model.minicpmo.cache.pages import Ids, PagePool, Pages
from duplex_model.minicpmo.kernels.layout import TILE_ROWS, Layout
from duplex_model.minicpmo.kernels.plain import narrow, rotate
from duplex_model.minicpmo.nn.decoder import LanguageModel
from duplex_model.minicpmo.nn.sampling import TextControls, TextSampler
from duplex_model.minicpmo.processing.tokenizer import Vocabulary
from duplex_model.minicpmo.runtime.graphs import Blanks, Graphs, Lane, blank_layout, lay_out, sizes_up_to

MAX_FEED_TOKENS = 512
CHAT_TOKENS = 8192
MAX_HISTORY_TOKENS = 1024
_TOKEN_SIZES = (1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)
_ROW_SIZES = (1, 4, 16, 64)
_CANDIDATES = 128
_NARROW_TOP_K = 100  # leaves room among the candidates for ties
_TURN_PAGES = 128


@dataclass(frozen=True)
class Ask:
    """Pick a token after the last one fed."""

    controls: TextControls
    history: Sequence[int]
    luck: Sequence[float]


class Pick(NamedTuple):
    token: int
    remembered: bool  # it enters the penalty history


@dataclass(frozen=True)
class Feed:
    pages: Pages
    offset: int  # the position of the first page
    tokens: Sequence[int]
    embeddings: Sequence[Tensor] = ()  # together, one row for each AUDIO or IMAGE
    ask: Ask | None = None


@dataclass(frozen=True)
class Turn:
    """Fill the empty `target` with a copy of `source` whose keys are `distance` positions further on."""

    source: Pages
    target: Pages
    distance: int


@dataclass(frozen=True)
class Fed:
    hidden: Tensor  # [1, width], of the last token
    pick: Pick | None = None
    logits: Tensor | None = None  # only when tracing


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
        self.lane = Lane("llm", device, urgent=True)
        self.pool, self.pools = pool, {"llm": pool}
        self._model, self.longest, self._trace = model, longest, trace
        self._tile_rows = TILE_ROWS * config.key_heads // config.heads
        self._sampler = TextSampler(vocabulary, device)
        row_sizes = sizes_up_to(max_calls, _ROW_SIZES)
        self._rows = row_sizes[-1]
        self.limits = self._rows, _TOKEN_SIZES[-1], pool.capacity
        self._last = model.head.weight.new_zeros(self._rows, config.width)  # passes from one graph to the next
        self._forward = Graphs(self.lane, self._run_decoder, self._feed_blanks, _TOKEN_SIZES)
        # Sorting the whole vocabulary is slow, so only batches with a call that needs it do so.
        self._pick_narrow, self._pick_wide = (
            Graphs(self.lane, partial(self._run_sampler, candidates), self._ask_blanks, row_sizes)
            for candidates in (min(_CANDIDATES, model.embeddings.tokens), model.embeddings.tokens)
        )

    def cost(self, request: Feed | Turn) -> tuple[int, int, int]:
        if isinstance(request, Turn):
            return 1, 0, 2 * len(request.source)
        return 1, len(request.tokens), len(request.pages) + len(request.tokens)

    def plan(self, batch: Sequence[Feed | Turn]) -> Callable[[], list[Fed | None]]:
        order = [i for i, request in enumerate(batch) if isinstance(request, Feed) and request.ask]
        order += [i for i, request in enumerate(batch) if isinstance(request, Feed) and not request.ask]
        feeds = [request for i in order if isinstance(request := batch[i], Feed)]
        turns = [request for request in batch if isinstance(request, Turn)]
        for feed in feeds:
            feed.pages.grow(len(feed.tokens))
        for turn in turns:
            turn.target.grow(len(turn.source))
        slots = self.pool.place([feed.pages for feed in feeds] + [p for t in turns for p in (t.source, t.target)])

        def work() -> list[Fed | None]:
            moves = slots[len(feeds) :]
            for turn, source, target in zip(turns, moves[::2], moves[1::2], strict=True):
                self._turn(source, target, turn.distance)
            results = dict(zip(order, self._feed(feeds, slots[: len(feeds)]) if feeds else [], strict=True))
            return [results.get(i) for i in range(len(batch))]

        return work

    def _feed(self, feeds: Sequence[Feed], slots: Sequence[Ids]) -> list[Fed]:
        """The feeds that ask for a pick come first."""
        counts = [len(feed.tokens) for feed in feeds]
        ends = [feed.offset + len(mine) for feed, mine in zip(feeds, slots, strict=True)]
        tokens = np.array([token for feed in feeds for token in feed.tokens])
        self._forward.run(
            len(tokens),
            words=self._model.embeddings.rows(tokens.clip(min=0)),
            given=tokens < 0,
            positions=[
                position for end, count in zip(ends, counts, strict=True) for position in range(end - count, end)
            ],
            embeddings=[part for feed in feeds for part in feed.embeddings],
            last_rows=np.cumsum(counts) - 1,
            **lay_out(slots, counts, self._tile_rows, causal=True),
        )
        hidden = self._last[: len(feeds)].clone().split(1)
        asks = [feed.ask for feed in feeds if feed.ask]
        if not asks:
            return [Fed(state) for state in hidden]
        few = all(ask.controls.temperature == 0 or 0 < ask.controls.top_k <= _NARROW_TOP_K for ask in asks)
        picks, logits = (self._pick_narrow if few else self._pick_wide).run(len(asks), **self._pack_asks(asks))
        answered = [
            Fed(hidden[i], Pick(token, bool(remembered)), logits[i].clone() if self._trace else None)
            for i, (token, remembered) in enumerate(picks.tolist()[: len(asks)])
        ]
        return answered + [Fed(state) for state in hidden[len(asks) :]]

    def _pack_asks(self, asks: Sequence[Ask]) -> dict[str, NDArray[Any]]:
        history = np.zeros((len(asks), MAX_HISTORY_TOKENS), np.int64)
        for row, ask in zip(history, asks, strict=True):
            row[:] = ask.history[0] if ask.history else 0
            row[: len(ask.history)] = ask.history
        controls = [ask.controls if ask.history else ask.controls._replace(repetition_penalty=1) for ask in asks]
        return {
            "controls": np.array(controls),
            "history": history,
            "luck": np.array([ask.luck for ask in asks]),
        }

    def _turn(self, source: Ids, target: Ids, distance: int) -> None:
        data = self.pool.data
        turns = self._model.decoder.turns(torch.tensor(distance, device=data.device))
        for slots in torch.from_numpy(np.stack([source, target])).to(data.device).split(_TURN_PAGES, dim=1):
            pages = data[:, slots[0]]
            pages[:, :, 0] = narrow(rotate(pages[:, :, 0], turns), data.dtype)
            data[:, slots[1]] = pages

    def _feed_blanks(self, tokens: int) -> Blanks:
        rows = min(tokens, self._rows)
        return {
            "words": self._model.embeddings.rows(np.zeros(tokens, np.int64)),
            "given": np.zeros(tokens, np.bool_),
            "positions": np.zeros(tokens, np.int64),
            "embeddings": self._last.new_zeros(tokens, self._last.shape[1]),
            "last_rows": np.zeros(rows, np.int64),
            **blank_layout(tokens, rows + (tokens - rows) // self._tile_rows, rows * self.longest),
        }

    def _run_decoder(
        self, words: Tensor, given: Tensor, positions: Tensor, embeddings: Tensor, last_rows: Tensor, **layout: Tensor
    ) -> None:
        decoder = self._model.decoder
        x = torch.where(given[:, None], embeddings[(given.cumsum(0) - 1).clamp(min=0)], words.view(embeddings.dtype))
        splits = 16 if len(x) <= 16 else 8 if len(x) <= 64 else 4 if len(x) <= 256 else 1
        hidden = decoder(x, decoder.turns(positions), self.pool.data, Layout(**layout, causal=True, splits=splits))
        self._last[: len(last_rows)] = hidden[last_rows]

    def _ask_blanks(self, rows: int) -> Blanks:
        return {
            "controls": np.array([TextControls()] * rows, np.float32),
            "history": np.zeros((rows, MAX_HISTORY_TOKENS), np.int64),
            "luck": np.ones((rows, 2), np.float32),
        }

    def _run_sampler(self, candidates: int, controls: Tensor, history: Tensor, luck: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._model.head(self._last[: len(controls)])
        return self._sampler.pick(self._sampler.odds(logits, controls, history, candidates), luck), logits
