"""The kernels in plain torch. A `cache` is one layer of a pool: [slots, 2 (key, value), key heads, head size]."""

import torch
from torch import Tensor
from torch.nn import functional

from duplex_model.minicpmo.kernels.layout import Layout
from duplex_model.minicpmo.kernels.matrix import Matrix, dense


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    exact = x.float()
    return exact * torch.rsqrt(exact.square().mean(-1, keepdim=True) + eps) * weight


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _rms_norm(x, weight, eps).to(x.dtype)


def product(x: Tensor, weight: Matrix) -> Tensor:
    return functional.linear(x, dense(weight, x.dtype))


def normed_product(x: Tensor, norm: Tensor, eps: float, weight: Matrix, *, gated: bool) -> Tensor:
    """`x` [rows, width], normalised, times `weight` [outputs, width]. If gated, the first half gates the second."""
    both = product(rms_norm(x, norm, eps), weight)
    if not gated:
        return both
    gate, up = both.chunk(2, dim=-1)
    return functional.silu(gate) * up


def add_product(total: Tensor, x: Tensor, weight: Matrix) -> None:
    total.addmm_(x, dense(weight, x.dtype).T)


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts to a cache's type. Values out of range are clamped, since they would become NaN in fp8."""
    most = torch.finfo(dtype).max
    return x.float().clamp(-most, most).to(dtype)


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """RoPE in fp32 on `x` [..., heads, head size]. `rope` [..., head size] holds the cosines, then the sines."""
    cos, sin = rope.unsqueeze(-2).chunk(2, dim=-1)
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def rotate_and_store(
    qkv: Tensor, norms: Tensor | None, eps: float, rope: Tensor, cache: Tensor, writes: Tensor
) -> Tensor:
    """Splits `qkv` [rows, heads + 2 * key heads, head size], stores keys and values, and returns the queries.

    `norms` [2, head size] holds the RMSNorm weights of the queries and the keys, if the model has them.
    """
    key_heads = cache.shape[2]
    queries, keys, values = qkv.split_with_sizes([qkv.shape[1] - 2 * key_heads, key_heads, key_heads], dim=1)
    if norms is not None:
        queries, keys = _rms_norm(queries, norms[0], eps), _rms_norm(keys, norms[1], eps)
    cache[writes] = narrow(torch.stack([rotate(keys, rope), values.float()], dim=1), cache.dtype)
    return rotate(queries, rope).to(qkv.dtype)


def attend(queries: Tensor, cache: Tensor, layout: Layout) -> Tensor:
    """Attention of `queries` [rows, heads, head size] over their pages, in the queries' shape and type."""
    result = torch.zeros_like(queries, memory_format=torch.contiguous_format)
    for first_row, rows, first_key, keys in layout.tiles.tolist():
        if rows == 0:
            continue
        key, value = cache[layout.slots[first_key : first_key + keys]].to(queries.dtype).permute(1, 2, 0, 3)
        mask = None
        if layout.causal and rows > 1:
            mask = torch.ones(rows, keys, dtype=torch.bool, device=cache.device).tril(keys - rows)
        tile = queries[first_row : first_row + rows].transpose(0, 1)
        attended = functional.scaled_dot_product_attention(tile[None], key[None], value[None], mask, enable_gqa=True)
        result[first_row : first_row + rows] = attended[0].transpose(0, 1)
    return result


def self_attend(qkv: Tensor, norms: Tensor | None, eps: float, rope: Tensor, cache: Tensor, layout: Layout) -> Tensor:
    return attend(rotate_and_store(qkv, norms, eps, rope, cache, layout.writes), cache, layout)
