"""Token2Wav's kernels in plain torch, and their argument types. Each computes in fp32 and rounds once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Norm:
    """A LayerNorm over the last axis, with its parameters in fp32."""

    weight: Tensor
    bias: Tensor
    eps: float


@dataclass(frozen=True)
class History:
    """The last inputs of a causal convolution, in fp32. Only the batch axis may have gaps in memory."""

    old: Tensor  # [batch, kernel - 1, ...]: what precedes this call
    new: Tensor  # the same shape: takes what precedes the next call
    lengths: Tensor  # [batch]: where each row ends and its padding begins


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts to a narrower type without overflow. Infinities in `x`'s own type are left to be noticed."""
    if x.dtype == dtype:
        return x
    limit = torch.finfo(dtype).max
    return x.clamp(-limit, limit).to(dtype)


def causal_windows(x: Tensor, history: History) -> Tensor:
    """A causal convolution's inputs, oldest first: [batch, time, ..., width] -> [..., kernel * width]."""
    kept = history.old.shape[1]
    joined = torch.cat([history.old.to(x.dtype), x], dim=1)
    last = history.lengths[:, None] + torch.arange(kept, device=x.device)
    history.new.copy_(joined[torch.arange(len(x), device=x.device)[:, None], last])
    return joined.unfold(1, kept + 1, 1).transpose(-1, -2).contiguous().flatten(-2)


def _norm(x: Tensor, norm: Norm) -> Tensor:
    return functional.layer_norm(x.float(), x.shape[-1:], norm.weight, norm.bias, norm.eps)


def add_norm(x: Tensor, update: Tensor, gate: Tensor | None, norm: Norm) -> Tensor:
    """Adds `gate * update` to the fp32 `x` in place, and returns the normalised sum in `update`'s type."""
    x += update if gate is None else gate * update
    return _norm(x, norm).to(update.dtype)


def add_norm_windows(x: Tensor, update: Tensor, gate: Tensor, norm: Norm, history: History) -> Tensor:
    """`add_norm` on [batch, frames, branches, width], then `causal_windows` for a kernel of 3.

    Every row has at least two frames.
    """
    return causal_windows(add_norm(x, update, gate, norm), history)


def norm_mish_windows(x: Tensor, norm: Norm, history: History) -> Tensor:
    """LayerNorm and Mish, then windows as in `add_norm_windows`."""
    return causal_windows(functional.mish(_norm(x, norm)).to(x.dtype), history)


def norm_and_store(qkv: Tensor, norms: Norm, cache: Tensor, writes: Tensor) -> Tensor:
    """Splits `qkv` [rows, branches, 3, heads, head size], stores keys and values, and returns the queries.

    `norms` holds the parameters of the queries, then the keys: [2, head size]. The branches become further
    heads, both in the result and in `cache` [slots, 2, branches * heads, head size].
    """
    queries, keys, values = (part.flatten(1, 2) for part in qkv.unbind(2))
    queries = _norm(queries, Norm(norms.weight[0], norms.bias[0], norms.eps)).to(qkv.dtype)
    keys = _norm(keys, Norm(norms.weight[1], norms.bias[1], norms.eps)).to(qkv.dtype)
    cache[writes] = saturate(torch.stack([keys, values], dim=1), cache.dtype)
    return queries


def snake(x: Tensor, bias: Tensor | None, residual: Tensor | None, alpha: Tensor, lengths: Tensor) -> Tensor:
    """The activation of `x + bias + residual` [batch, time, channels], with zeros from each row's length on.

    If there is a residual, the sum replaces `x`.
    """
    total = x.float() if bias is None else x.float() + bias
    if residual is not None:
        total = total + residual
        x.copy_(total)
    return _zeroed_from(lengths, torch.addcdiv(total, (total * alpha).sin_().square_(), alpha + 1e-9).to(x.dtype))


def leaky_sum(parts: Sequence[Tensor], bias: Tensor, scale: float, slope: float, lengths: Tensor) -> Tensor:
    """The leaky ReLU of `scale` times the sum of `parts` and the fp32 `bias`, with zeros from each row's length on."""
    return _zeroed_from(lengths, functional.leaky_relu(scale * sum(parts, bias), slope).to(parts[0].dtype))


def _zeroed_from(lengths: Tensor, x: Tensor) -> Tensor:
    padding = torch.arange(x.shape[1], device=x.device) >= lengths[:, None]
    return x.masked_fill_(padding[..., None], 0)
