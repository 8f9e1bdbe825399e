"""The flow model's estimator, a DiT, and the solver that turns noise into a mel with it (SPEC 8.3).

Activations are [batch, frames, branch, width]. The solver's times are fixed, so everything that depends on
time is worked out once.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from duplex_model.minicpmo.kernels import kernels_for
from duplex_model.minicpmo.kernels.layout import Layout
from duplex_model.minicpmo.kernels.token2wav import token2wav_kernels_for
from duplex_model.minicpmo.kernels.token2wav.plain import History, Norm
from duplex_model.minicpmo.nn.token2wav.config import Token2WavConfig
from duplex_model.minicpmo.nn.token2wav.layers import BRANCHES, Carry, load_norm, load_window_product
from duplex_model.minicpmo.nn.token2wav.predictor import Predictor
from duplex_model.minicpmo.nn.weights import Linear, Weights

_TIME_FEATURES = 256
_EPS = 1e-6


@dataclass(frozen=True)
class Step:
    """One evaluation of the estimator."""

    sample: Tensor  # [batch, frames, mel bins], fp32
    conditions: Tensor  # [batch, frames, 3 * mel bins]
    hidden: Tensor  # [batch, frames, branch, width]: the input of the final linear layer
    velocities: Tensor  # [batch, frames, branch, mel bins]


@dataclass(frozen=True)
class _Modulation:
    """What one sublayer does at one time: `x += gate * f(norm(x))`."""

    norm: Norm
    gate: Tensor


def _embed_times(weights: Weights, times: list[float], width: int) -> Tensor:
    half = _TIME_FEATURES // 2
    rates = torch.exp(torch.arange(half) * (-math.log(10000) / half))
    angles = (1000 * torch.tensor(times)[:, None] * rates).to(weights.device)
    x = Linear.load(weights["mlp.0"], _TIME_FEATURES, width)(torch.cat([angles.cos(), angles.sin()], dim=1))
    return functional.silu(Linear.load(weights["mlp.2"], width, width)(functional.silu(x)))


def _modulate(weights: Weights, times: Tensor, vectors: int) -> Tensor:
    """[steps, vectors, width] in fp32."""
    steps, width = times.shape
    linear = Linear.load(weights["adaLN_modulation.1"].to(torch.float32), width, vectors * width)
    return linear(times).view(steps, vectors, width)


class _Block:
    def __init__(self, weights: Weights, config: Token2WavConfig, times: Tensor) -> None:
        width, size = config.estimator_width, config.estimator_head_size
        inner = config.estimator_heads * size
        self.qkv = Linear.stack(*(Linear.load(weights[f"attn.to_{part}"], width, inner) for part in "qkv"))
        query, key = (load_norm(weights[f"attn.{part}_norm"], size) for part in "qk")
        self.head_norms = Norm(torch.stack([query.weight, key.weight]), torch.stack([query.bias, key.bias]), query.eps)
        self.out = Linear.load(weights["attn.proj"], inner, width)
        self.first_conv = load_window_product(weights["conv.block.1"], width, 3)
        self.conv_norm = load_norm(weights["conv.block.3"], width)
        self.second_conv = load_window_product(weights["conv.block.6"], width, 3)
        self.up = Linear.load(weights["mlp.fc1"], width, config.estimator_mlp_width)
        self.down = Linear.load(weights["mlp.fc2"], config.estimator_mlp_width, width)
        # By step: for the attention, the MLP and the convolution, which is not the order they run in.
        self.modulations = [
            [_Modulation(Norm(1 + scale, shift, _EPS), gate) for shift, scale, gate in step.view(3, 3, width)]
            for step in _modulate(weights, times, 9)
        ]


class Estimator:
    """Evaluates the first `evaluations` of `steps`. The last one goes on to the end, and `predictor` corrects that."""

    def __init__(
        self, weights: Weights, config: Token2WavConfig, steps: int, evaluations: int, predictor: Predictor | None
    ) -> None:
        width, self._heads = config.estimator_width, config.estimator_heads
        times = [1 - math.cos(math.pi * step / (2 * steps)) for step in range(steps + 1)]
        embedded = _embed_times(weights["t_embedder"].to(torch.float32), times[:-1], width)
        self.times = [*times[:evaluations], times[-1]]
        self._intervals = [end - start for start, end in itertools.pairwise(self.times)]
        self._predictor = predictor
        self._guidance = config.guidance
        self._attend = kernels_for(weights.device).attend
        self._kernels = token2wav_kernels_for(weights.device)
        self._in = Linear.load(weights["in_proj"], 4 * config.mel_bins, width)
        self._blocks = [
            _Block(weights[f"blocks.{index}"], config, embedded) for index in range(config.estimator_blocks)
        ]
        self._final_norms = [
            Norm(1 + scale, shift, _EPS) for shift, scale in _modulate(weights["final_layer"], embedded, 2)
        ]
        self._out = Linear.load(weights["final_layer.linear"], width, config.mel_bins)

    def solve(
        self,
        noise: Tensor,
        conditions: Tensor,
        frames: Tensor,
        cache: Tensor,
        layout: Layout,
        old: Carry,
        new: Carry,
        trace: bool,
    ) -> tuple[Tensor, list[Step]]:
        """Integrates the fp32 `noise` [batch, time, mel bins] to a mel, in place. With `trace`, returns each step too.

        `conditions` holds mu, the speaker and the known mel side by side. `cache` is
        [evaluations * blocks, slots, 2, branches * heads, head size].
        """
        x, bins = noise, noise.shape[2]
        inputs = conditions.new_zeros(*x.shape[:2], BRANCHES, 4 * bins)
        inputs[:, :, 0, bins:] = conditions
        steps = []
        for step, interval in enumerate(self._intervals):
            inputs[..., :bins] = x[:, :, None]
            hidden = self._hidden(inputs, step, frames, cache, layout, old, new)
            velocities = self._out(hidden)
            if trace or self._predictor:
                steps.append(Step(x.clone(), conditions, hidden, velocities))
            del hidden  # so that the next step can reuse its memory
            guided, free = velocities.unbind(2)
            x.add_(guided, alpha=interval * (1 + self._guidance)).sub_(free, alpha=interval * self._guidance)
        if self._predictor:
            last = cache[-len(self._blocks) :]

            def attend(block: int, queries: Tensor) -> Tensor:
                return self._attend(queries.flatten(0, 1), last[block], layout).view_as(queries)

            x += self._predictor([*(step.sample for step in steps), x], conditions, steps[-1].hidden, frames, attend)
        return x, steps if trace else []

    def _hidden(
        self, inputs: Tensor, step: int, frames: Tensor, cache: Tensor, layout: Layout, old: Carry, new: Carry
    ) -> Tensor:
        kernels = self._kernels
        update, gate = self._in(inputs), None  # each update joins the stream in the next sublayer's norm
        stream = torch.zeros_like(update, dtype=torch.float32)
        for layer, block in enumerate(self._blocks, step * len(self._blocks)):
            attention, mlp, conv = block.modulations[step]
            first, second = (History(old.estimator[:, layer, i], new.estimator[:, layer, i], frames) for i in (0, 1))

            x = kernels.add_norm(stream, update, gate, attention.norm)
            qkv = block.qkv(x).view(len(layout.writes), BRANCHES, 3, self._heads, -1)
            queries = kernels.norm_and_store(qkv, block.head_norms, cache[layer], layout.writes)
            update = block.out(self._attend(queries, cache[layer], layout).view(*x.shape[:3], -1))

            x = block.first_conv(kernels.add_norm_windows(stream, update, attention.gate, conv.norm, first))
            update = block.second_conv(kernels.norm_mish_windows(x, block.conv_norm, second))

            x = block.up(kernels.add_norm(stream, update, conv.gate, mlp.norm))
            update, gate = block.down(functional.gelu(x, approximate="tanh")), mlp.gate
        return kernels.add_norm(stream, update, gate, self._final_norms[step])
