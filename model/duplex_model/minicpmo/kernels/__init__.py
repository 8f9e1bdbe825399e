"""The operations that have a Triton kernel. `plain` defines them in torch, and `fused` computes the same."""

from typing import Protocol

import torch
from torch import Tensor

from duplex_model.minicpmo.kernels.layout import Layout
from duplex_model.minicpmo.kernels.matrix import Matrix


class Kernels(Protocol):
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor: ...

    def product(self, x: Tensor, weight: Matrix) -> Tensor: ...

    def normed_product(self, x: Tensor, norm: Tensor, eps: float, weight: Matrix, *, gated: bool) -> Tensor: ...

    def add_product(self, total: Tensor, x: Tensor, weight: Matrix) -> None: ...

    def self_attend(
        self, qkv: Tensor, norms: Tensor | None, eps: float, rope: Tensor, cache: Tensor, layout: Layout
    ) -> Tensor: ...

    def attend(self, queries: Tensor, cache: Tensor, layout: Layout) -> Tensor: ...


def kernels_for(device: torch.device) -> Kernels:
    if device.type == "cuda":
        from duplex_model.minicpmo.kernels import fused

        return fused
    from duplex_model.minicpmo.kernels import plain

    return plain
