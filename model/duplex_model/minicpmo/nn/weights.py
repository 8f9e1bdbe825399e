"""Named access to a checkpoint's tensors, and the basic layers that load from it.

A network asks for each tensor by its name and shape in the checkpoint. Building it from a `Manifest` therefore
lists what a checkpoint must hold, and the same constructor serves files and random weights.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

Shape = tuple[int, ...]
Source = Callable[[str, Shape], Tensor]


@dataclass(frozen=True)
class Weights:
    """A view of a source under a name prefix: `weights["layers.0"].take("bias", 768)`."""

    source: Source
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""

    def __getitem__(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def to(self, dtype: torch.dtype) -> "Weights":
        return replace(self, dtype=dtype)

    def take(self, name: str, *shape: int) -> Tensor:
        return self.source(self.prefix + name, shape).to(self.device).to(self.dtype)

    def take_normed(self, *shape: int) -> Tensor:
        """A weight-normalised `weight`, folded into a plain one."""
        exact = self["parametrizations.weight"].to(torch.float32)
        gain = exact.take("original0", shape[0], *[1] * (len(shape) - 1))
        direction = exact.take("original1", *shape)
        return (gain * direction / direction.flatten(1).square().sum(1).sqrt().view_as(gain)).to(self.dtype)


class Manifest(dict[str, Shape]):
    """A source that records the names and shapes that are requested. Use it with the `meta` device."""

    def __call__(self, name: str, shape: Shape) -> Tensor:
        self[name] = shape
        return torch.empty(shape, device="meta")

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.values()))


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None = None

    @classmethod
    def load(cls, weights: Weights, inputs: int, outputs: int, *, bias: bool = True) -> "Linear":
        return cls(weights.take("weight", outputs, inputs), weights.take("bias", outputs) if bias else None)

    @classmethod
    def stack(cls, *parts: "Linear") -> "Linear":
        """One linear layer whose output is the parts' outputs, concatenated."""
        weight = torch.cat([part.weight for part in parts])
        if all(part.bias is None for part in parts):
            return cls(weight)
        biases = [weight.new_zeros(len(part.weight)) if part.bias is None else part.bias for part in parts]
        return cls(weight, torch.cat(biases))

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.bias)


class HostTable:
    """Embeddings of text tokens. A batch reads a few rows of a gigabyte, so the table stays in host memory."""

    def __init__(self, weights: Weights, tokens: int, width: int) -> None:
        self.tokens, self.dtype = tokens, weights.dtype
        table = weights.source(f"{weights.prefix}weight", (tokens, width)).to(weights.dtype)
        # A copy, since a source may map a file, and no call should wait for a disk.
        self._bytes = table.to("meta" if table.is_meta else "cpu", copy=True).view(torch.uint8)
        self.size_bytes = self._bytes.numel()

    def rows(self, tokens: NDArray[np.integer]) -> NDArray[np.uint8]:
        """As bytes, because numpy has no bf16. On the device, view them as `dtype`."""
        rows: NDArray[np.uint8] = self._bytes.numpy()[tokens]
        return rows


class LayerNorm:
    def __init__(self, weights: Weights, width: int, eps: float = 1e-5) -> None:
        self.weight = weights.take("weight", width)
        self.bias = weights.take("bias", width)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


def load_attention(weights: Weights, width: int, *, key_bias: bool) -> tuple[Linear, Linear]:
    """The joined query, key and value projections, and the output projection."""
    qkv = Linear.stack(
        Linear.load(weights["q_proj"], width, width),
        Linear.load(weights["k_proj"], width, width, bias=key_bias),
        Linear.load(weights["v_proj"], width, width),
    )
    return qkv, Linear.load(weights["out_proj"], width, width)


@dataclass(frozen=True)
class EncoderLayer:
    attention_norm: LayerNorm
    qkv: Linear
    out: Linear
    mlp_norm: LayerNorm
    up: Linear
    down: Linear
    gelu: str  # "none" is the exact form

    def __call__(self, x: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        x = x + self.out(attend(self.qkv(self.attention_norm(x))))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x)), approximate=self.gelu))
