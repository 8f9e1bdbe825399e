"""What Token2Wav's networks share: small layers, and the state carried from one chunk to the next.

Sequences are [batch, time, channels], padded at the end.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from duplex_model.minicpmo.kernels.token2wav.plain import Norm
from duplex_model.minicpmo.nn.token2wav.config import OVERLAP_FRAMES, OVERLAP_SAMPLES, Token2WavConfig
from duplex_model.minicpmo.nn.weights import Linear, Weights

BRANCHES = 2
"""The estimator runs with its conditions and without them."""


def _shapes(config: Token2WavConfig, steps: int) -> dict[str, tuple[int, ...]]:
    return {
        "estimator": (steps * config.estimator_blocks, 2, 2, BRANCHES, config.estimator_width),
        "lookahead": (2, config.encoder_width),
        "upsampler": (4, config.encoder_width),
        "speaker": (config.mel_bins,),
        "mel": (OVERLAP_FRAMES, config.mel_bins),
        "source": (OVERLAP_SAMPLES,),
        "samples": (OVERLAP_SAMPLES,),
    }


def carry_size(config: Token2WavConfig, steps: int) -> int:
    return sum(map(math.prod, _shapes(config, steps).values()))


@dataclass(frozen=True)
class Carry:
    """Views of one flat fp32 row for each member of a batch."""

    estimator: Tensor  # [batch, steps * blocks, convolution, frame, branch, width]
    lookahead: Tensor  # the last inputs of the encoder's two causal convolutions
    upsampler: Tensor
    speaker: Tensor  # already projected
    mel: Tensor  # the vocoder's overlap
    source: Tensor
    samples: Tensor

    @classmethod
    def view(cls, rows: Tensor, config: Token2WavConfig, steps: int) -> "Carry":
        shapes = _shapes(config, steps)
        parts = rows.split_with_sizes([math.prod(shape) for shape in shapes.values()], dim=1)
        return cls(**{name: part.view(-1, *shapes[name]) for name, part in zip(shapes, parts, strict=True)})


def load_norm(weights: Weights, width: int, eps: float = 1e-5) -> Norm:
    exact = weights.to(torch.float32)
    return Norm(exact.take("weight", width), exact.take("bias", width), eps)


def load_window_product(weights: Weights, width: int, kernel: int) -> Linear:
    """A convolution as one product with its windows, which hold `kernel` inputs each, oldest first."""
    weight = weights.take("weight", width, width, kernel)
    return Linear(weight.transpose(1, 2).flatten(1), weights.take("bias", width))


def windows(x: Tensor, kernel: int) -> Tensor:
    return x.unfold(1, kernel, 1).transpose(2, 3).contiguous().flatten(2)


def padding_of(steps: int, lengths: Tensor) -> Tensor:
    """[batch, steps], true from each row's length on."""
    return torch.arange(steps, device=lengths.device) >= lengths[:, None]


def zero_padding(x: Tensor, lengths: Tensor) -> Tensor:
    """Whatever the padding held, even NaN, a convolution then sees what it would at the end of a lone row."""
    padding = padding_of(x.shape[1], lengths)
    return x.masked_fill(padding.view(*padding.shape, *[1] * (x.dim() - 2)), 0)


def spans(x: Tensor, starts: Tensor, steps: int) -> Tensor:
    """`x[row, starts[row]:][:steps]` for every row. A step outside `x` repeats the nearest one."""
    at = (starts[:, None] + torch.arange(steps, device=x.device)).clamp(0, x.shape[1] - 1)
    return x[torch.arange(len(x), device=x.device)[:, None], at]


def finite_rows(x: Tensor, lengths: Tensor) -> Tensor:
    """[batch]: whether a row is finite up to its length."""
    return zero_padding(x, lengths).isfinite().flatten(1).all(dim=1)
