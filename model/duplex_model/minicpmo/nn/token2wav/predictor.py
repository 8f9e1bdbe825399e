"""A small network that stands in for the solver's later steps. `duplex-train flow` trains this same code.

The solver evaluates the estimator for its first steps only, and jumps to the end along the last velocity. The
predictor corrects that jump. It has no state: it attends over keys that the last evaluation has cached anyway.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from duplex_model.minicpmo.nn.token2wav.config import Token2WavConfig
from duplex_model.minicpmo.nn.token2wav.layers import BRANCHES, windows, zero_padding
from duplex_model.minicpmo.nn.weights import LayerNorm, Linear, Weights

Attend = Callable[[int, Tensor], Tensor]
"""Takes one of the estimator's blocks, and queries [batch, frames, branches * heads, head size] for its keys."""


class _Block:
    def __init__(self, weights: Weights, config: Token2WavConfig, width: int) -> None:
        inner, exact = BRANCHES * config.estimator_heads * config.estimator_head_size, weights.to(torch.float32)
        self.attention_norm = LayerNorm(exact["attention_norm"], width)
        self.query = Linear.load(weights["query"], width, inner)
        self.out = Linear.load(weights["out"], inner, width)
        self.mlp_norm = LayerNorm(exact["mlp_norm"], width)
        self.up = Linear.load(weights["up"], 3 * width, 2 * width)  # sees a frame and its two neighbours
        self.down = Linear.load(weights["down"], 2 * width, width)


class Predictor:
    """Has a block for each of the estimator's `layers`. Computes in `weights.dtype`, with an fp32 residual stream."""

    def __init__(
        self, weights: Weights, config: Token2WavConfig, evaluations: int, layers: Sequence[int], width: int
    ) -> None:
        self._dtype, self._head_size = weights.dtype, config.estimator_head_size
        features = (evaluations + 1 + 3) * config.mel_bins + BRANCHES * config.estimator_width
        self._in = Linear.load(weights["in"], features, width)
        self._blocks = [(layer, _Block(weights[f"blocks.{i}"], config, width)) for i, layer in enumerate(layers)]
        self._out = Linear.load(weights["out"], width, config.mel_bins)

    def __call__(
        self, samples: Sequence[Tensor], conditions: Tensor, hidden: Tensor, frames: Tensor, attend: Attend
    ) -> Tensor:
        """What to add to the jump's result, [batch, frames, mel bins].

        `samples` are the input of each evaluation, and then the jump's result. `hidden` is the last evaluation's.
        """
        dtype = self._dtype
        stream = self._in(torch.cat([part.to(dtype) for part in (*samples, conditions, hidden.flatten(2))], 2)).float()
        for layer, block in self._blocks:
            queries = block.query(block.attention_norm(stream).to(dtype)).unflatten(2, (-1, self._head_size))
            stream = stream + block.out(attend(layer, queries).flatten(2))
            x = functional.pad(zero_padding(block.mlp_norm(stream).to(dtype), frames), (0, 0, 1, 1))
            stream = stream + block.down(functional.gelu(block.up(windows(x, 3)), approximate="tanh"))
        return self._out(stream.to(dtype))
