"""Scales keys and values so that an 8-bit cache can never clip them, whatever the input.

A norm's output is at most sqrt(width) long before its gain, which bounds every key and value that is made from it.
Each scale is a power of two. It is folded into the weights that write the cache, and its inverse into those that read
it. So only the cache's rounding changes, and a step does no more work.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from duplex_model.minicpmo.kernels.matrix import Matrix, dense
from duplex_model.minicpmo.nn.weights import EncoderLayer, Linear

_MOST = 384  # E4M3 ends at 448. An eviction rotates keys that are rounded already, and so up to 1/16 larger
_MOST_EXPONENT = 40  # for a channel that is always zero


def scale_keys(head_norms: Tensor) -> Tensor:
    """Takes the gains of the queries' and the keys' norms, [2, head size]. A RoPE pair shares a scale."""
    gains = head_norms[1].float().abs().view(2, -1).amax(0).repeat(2)
    scales = _scales(gains * math.sqrt(len(gains)))
    return (head_norms * torch.stack([1 / scales, scales])).to(head_norms.dtype)


def scale_values(gain: Tensor, values: Matrix, out: Matrix) -> tuple[Matrix, Matrix]:
    """`gain` is that of the norm before `values`. One scale serves all, as a quantised `out` has none for an input."""
    scale = _scales(_bounds(dense(values, torch.float32), gain).max())
    return _times(values, scale), _times(out, 1 / scale)


def scale_encoder_layer(layer: EncoderLayer) -> EncoderLayer:
    """Each channel of the keys and the values has its own scale."""
    norm, qkv, out = layer.attention_norm, layer.qkv, layer.out
    assert qkv.bias is not None
    offsets = (qkv.weight.float() * norm.bias).sum(1) + qkv.bias
    _, keys, values = _scales(_bounds(qkv.weight, norm.weight) + offsets.abs()).to(qkv.weight.dtype).chunk(3)
    rows = torch.cat([1 / keys, keys, values])
    return replace(
        layer, qkv=Linear(qkv.weight * rows[:, None], qkv.bias * rows), out=Linear(out.weight / values, out.bias)
    )


def _bounds(weight: Tensor, gain: Tensor) -> Tensor:
    return ((weight.float() * gain).square().sum(1) * len(gain)).sqrt()


def _scales(bounds: Tensor) -> Tensor:
    """The largest that fit, which keeps small values furthest from E4M3's subnormals."""
    return (_MOST / bounds).log2().floor().clamp(-_MOST_EXPONENT, _MOST_EXPONENT).exp2()


def _times(matrix: Matrix, factor: Tensor) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix * factor
    return replace(matrix, scales=matrix.scales.float() * factor)  # int4's fp16 scales could underflow
