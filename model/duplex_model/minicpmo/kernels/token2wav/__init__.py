"""Token2Wav's own kernels. `plain` defines them in torch, and `fused` computes the same in Triton.

A second of speech passes through 80 estimator blocks and 72 vocoder convolutions, all small. Its time is
set by the number of kernels, so everything between two matrix products is one.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from duplex_model.minicpmo.kernels.token2wav.plain import History, Norm


class Token2WavKernels(Protocol):
    def add_norm(self, x: Tensor, update: Tensor, gate: Tensor | None, norm: Norm) -> Tensor: ...

    def add_norm_windows(self, x: Tensor, update: Tensor, gate: Tensor, norm: Norm, history: History) -> Tensor: ...

    def norm_mish_windows(self, x: Tensor, norm: Norm, history: History) -> Tensor: ...

    def norm_and_store(self, qkv: Tensor, norms: Norm, cache: Tensor, writes: Tensor) -> Tensor: ...

    def snake(
        self, x: Tensor, bias: Tensor | None, residual: Tensor | None, alpha: Tensor, lengths: Tensor
    ) -> Tensor: ...

    def leaky_sum(
        self, parts: Sequence[Tensor], bias: Tensor, scale: float, slope: float, lengths: Tensor
    ) -> Tensor: ...


def token2wav_kernels_for(device: torch.device) -> Token2WavKernels:
    if device.type == "cuda":
        from duplex_model.minicpmo.kernels.token2wav import fused

        return fused
    from duplex_model.minicpmo.kernels.token2wav import plain

    return plain
