"""Batched sampling of text tokens (SPEC 5.3, 9.3) and speech codes (SPEC 7.2, 9.3), without host synchronisation.

Every row has its own parameters. Randomness enters only as `draws`, uniform numbers in (0, 1] from the call's own
generator, so a call's tokens do not depend on the other calls in its batch.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from duplex_model.minicpmo.processing.tokenizer import Vocabulary

CODE_PENALTY_WINDOW = 16
_CODE_CANDIDATES = 32
_FEWEST_CODES = 3  # that a filter keeps


class Rules(IntEnum):
    DUPLEX = 0
    SPOKEN_TURN = 1
    WRITTEN_TURN = 2


class TextParams(NamedTuple):
    temperature: float = 1.0  # 0 picks greedily
    top_k: float = 0  # 0: off
    top_p: float = 0  # 0: off
    repetition_penalty: float = 1.0
    length_penalty: float = 1.0
    listen_scale: float = 1.0
    listen_top_k: float = 0  # 0: off
    rules: float = Rules.DUPLEX


class CodeParams(NamedTuple):
    temperature: float = 1.0  # 0 picks greedily
    penalty: float = 1.0
    top_p: float = 0  # 0: neither filter
    top_k: float = 0  # at most 32


class TextDistribution(NamedTuple):
    chunk_eos: Tensor  # [rows]: the chance that the first draw ends the unit
    listens: Tensor  # [rows]: `listen` is among the `listen_top_k` and needs no second draw
    tokens: Tensor  # [rows, candidates], likeliest first
    probs: Tensor  # [rows, candidates]: of the second draw


def draw(probs: Tensor, draws: Tensor) -> Tensor:
    """Inverse transform sampling: the index at which each row's cumulative sum reaches its draw."""
    sums = probs.cumsum(-1) * (probs > 0)
    return (sums >= draws[:, None] * sums.amax(-1, keepdim=True)).to(torch.uint8).argmax(-1)


def _lower(logits: Tensor, factor: Tensor) -> Tensor:
    """Makes tokens less likely, for a factor above 1, whatever their logits' sign."""
    return torch.where(logits > 0, logits / factor, logits * factor)


class TextSampler:
    def __init__(self, vocabulary: Vocabulary, device: torch.device) -> None:
        def table(*by_rules: Sequence[int]) -> tuple[Tensor, Tensor]:
            """All the listed tokens, and a mask of those that each of the `Rules` lists."""
            tokens = sorted({token for named in by_rules for token in named})
            return torch.tensor(tokens, device=device), torch.tensor(
                [[token in named for token in tokens] for named in map(set, by_rules)], device=device
            )

        self._forbidden = table(vocabulary.forbidden, vocabulary.unspeakable, [])
        self._ends = table([vocabulary.turn_eos], vocabulary.answer_ends, vocabulary.answer_ends)
        self._listen, self._chunk_eos = vocabulary.listen, vocabulary.chunk_eos

    def distribution(self, logits: Tensor, params: Tensor, history: Tensor, candidates: int) -> TextDistribution:
        """`params` holds a `TextParams` for each row. A token may be in `history` any number of times.

        Only the likeliest `candidates` are sorted, which changes nothing if every row's `top_k` keeps fewer.
        """
        *sampling, rules = params[..., None].unbind(1)
        temperature, top_k, top_p, penalty, length_penalty, listen_scale, listen_top_k = sampling
        greedy, duplex, rules = temperature == 0, rules == Rules.DUPLEX, rules[:, 0].long()
        logits = logits.to(torch.float32, copy=True)
        ends = logits.argmax(-1) == self._chunk_eos
        chunk_eos = torch.where(greedy[:, 0], ends, logits.softmax(-1)[:, self._chunk_eos]) * duplex[:, 0]

        tokens, named = self._forbidden
        logits[:, tokens] = logits[:, tokens].masked_fill(named[rules], -torch.inf)
        repeated = logits.gather(1, history)
        logits.scatter_(1, history, torch.where(duplex, repeated / penalty, _lower(repeated, penalty)))
        tokens, named = self._ends
        logits[:, tokens] = _lower(logits[:, tokens], torch.where(named[rules], length_penalty, 1))
        listen = logits[:, self._listen, None]
        listen.copy_(_lower(listen, 1 / listen_scale))
        listens = (logits > listen).sum(-1) < listen_top_k[:, 0]

        top, tokens = logits.topk(candidates)
        kth = top.gather(1, (torch.where(top_k > 0, top_k, candidates).clamp(max=candidates) - 1).long())
        probs = torch.where(top >= kth, top / torch.where(greedy, 1, temperature), -torch.inf).softmax(-1)
        kept = (probs.cumsum(-1) - probs <= top_p) | (top_p == 0)
        probs = torch.where(greedy, torch.arange(candidates, device=top.device) == 0, probs * kept)
        return TextDistribution(chunk_eos, listens, tokens, probs / probs.sum(-1, keepdim=True))

    def pick(self, distribution: TextDistribution, draws: Tensor) -> Tensor:
        """[rows, 2]: the token, and whether it enters the history. `draws` is [rows, 2]."""
        ends = draws[:, 0] <= distribution.chunk_eos
        drawn = distribution.tokens.gather(1, draw(distribution.probs, draws[:, 1])[:, None])[:, 0]
        token = torch.where(ends, self._chunk_eos, torch.where(distribution.listens, self._listen, drawn))
        return torch.stack([token, ~(ends | distribution.listens)], dim=1)


class CodeSampler:
    """The draws of one batch. `params` holds a `CodeParams` for each row."""

    def __init__(self, params: Tensor, *, filtered: bool) -> None:
        """Without `filtered`, no row may have a filter or a padded history, and each draw takes fewer kernels."""
        temperature, self._penalty, self._top_p, self._top_k = params.T.contiguous()[..., None]
        self._temperature, self._filtered = temperature.clamp(min=1e-6), filtered

    def pick(self, logits: Tensor, history: Tensor, eos_bias: Tensor, draws: Tensor, out: Tensor) -> None:
        if logits.is_cuda and not self._filtered:
            from duplex_model.minicpmo.kernels.fused.codes import draw_code

            draw_code(logits, self._temperature, self._penalty, history, CODE_PENALTY_WINDOW, eos_bias, draws, out)
        else:
            out.copy_(draw(self.probs(logits, history, eos_bias), draws))

    def probs(self, logits: Tensor, history: Tensor, eos_bias: Tensor) -> Tensor:
        """`history` [rows, any] holds the codes so far. It is padded in front with EOS, which is never a code."""
        logits = logits / self._temperature
        recent = history[:, -CODE_PENALTY_WINDOW:]
        counts = (recent[:, :, None] == recent[:, None, :]).sum(-1)
        if self._filtered:
            counts = counts * (recent != logits.shape[1] - 1)
        logits.scatter_(1, recent, _lower(logits.gather(1, recent), self._penalty**counts))
        if self._filtered:
            top = logits.topk(_CODE_CANDIDATES).values
            probs = (top - logits.logsumexp(-1, keepdim=True)).exp()
            rank = torch.arange(top.shape[1], device=top.device)
            kept = ((probs.cumsum(-1) - probs < self._top_p) & (rank < self._top_k)) | (rank < _FEWEST_CODES)
            applies = (self._top_p > 0) & counts.any(-1, keepdim=True)  # an answer's first draw has no filter
            logits = logits.masked_fill(
                applies & (logits < top.masked_fill(~kept, torch.inf).amin(-1, True)), -torch.inf
            )
        logits[:, -1].add_(eos_bias)
        return logits.softmax(-1)
