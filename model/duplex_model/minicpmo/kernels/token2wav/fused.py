"""Token2Wav's kernels in Triton. `plain` documents each operation. All but a `History` must be contiguous."""

# Triton's decorator and parameters have no static types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from duplex_model.minicpmo.kernels.token2wav.plain import History, Norm


@triton.jit
def _normalised(value, weight, bias, eps, column, width: tl.constexpr):
    """`value` is fp32, and zero in the columns past `width`."""
    inside = column < width
    centred = tl.where(inside, value - tl.sum(value, -1, keep_dims=True) / width, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, -1, keep_dims=True) / width + eps)
    return centred * scale * tl.load(weight + column, inside, 0.0) + tl.load(bias + column, inside, 0.0)


@triton.jit
def _added(x, update, gate, row, column, width: tl.constexpr):
    inside = column < width
    at = row * width + column
    value = tl.load(update + at, inside, 0.0).to(tl.float32)
    if gate is not None:
        value *= tl.load(gate + column, inside, 0.0)
    value += tl.load(x + at, inside, 0.0)
    tl.store(x + at, value, inside)
    return value


@triton.jit
def _add_norm(x, update, gate, weight, bias, out, eps, width: tl.constexpr, block: tl.constexpr):
    row, column = tl.program_id(0), tl.arange(0, block)
    value = _normalised(_added(x, update, gate, row, column, width), weight, bias, eps, column, width)
    tl.store(out + row * width + column, value, column < width)


def _warps(block: int) -> int:
    """No more threads than columns: a thread with a copy of a column could read it after it was updated."""
    return min(4, max(1, block // 256))


def add_norm(x: Tensor, update: Tensor, gate: Tensor | None, norm: Norm) -> Tensor:
    width = x.shape[-1]
    block = triton.next_power_of_2(width)
    out = torch.empty_like(update)
    _add_norm[(x.numel() // width,)](
        x, update, gate, norm.weight, norm.bias, out, norm.eps, width, block, num_warps=_warps(block)
    )
    return out


@triton.jit
def _norm_windows(
    x, update, gate, weight, bias, old, new, lengths, out, history_stride, eps,
    width: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    """One frame of one branch, which goes into its own window and the next two."""
    frame, branch, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    frames, branches = tl.num_programs(0), tl.num_programs(1)
    row = (sequence * frames + frame) * branches + branch
    column = tl.arange(0, block)
    inside = column < width
    if update is not None:
        value = _normalised(_added(x, update, gate, row, column, width), weight, bias, eps, column, width)
    else:
        value = tl.load(x + row * width + column, inside, 0.0).to(tl.float32)
        value = _normalised(value, weight, bias, eps, column, width)
        grown = tl.exp(tl.minimum(value, 20.0))
        ratio = grown * (grown + 2.0)
        value *= ratio / (ratio + 2.0)  # tanh(softplus(value))
    value = value.to(out.dtype.element_ty)

    window, later = out + row * 3 * width + column, branches * 3 * width
    tl.store(window + 2 * width, value, inside)
    if frame + 1 < frames:
        tl.store(window + later + width, value, inside)
    if frame + 2 < frames:
        tl.store(window + 2 * later, value, inside)

    kept = sequence * history_stride + branch * width + column
    if frame < 2:
        before = tl.load(old + kept + frame * branches * width, inside, 0.0)
        tl.store(window, before, inside)
        if frame == 1:
            tl.store(window - later + width, before, inside)
    place = frame + 2 - tl.load(lengths + sequence)
    if (place >= 0) & (place < 2):
        tl.store(new + kept + place * branches * width, value, inside)


def _windows(x: Tensor, update: Tensor | None, gate: Tensor | None, norm: Norm, history: History) -> Tensor:
    batch, frames, branches, width = x.shape
    block = triton.next_power_of_2(width)
    out = (x if update is None else update).new_empty(batch, frames, branches, 3 * width)
    _norm_windows[(frames, branches, batch)](
        x, update, gate, norm.weight, norm.bias, history.old, history.new, history.lengths, out,
        history.old.stride(0), norm.eps, width, block, num_warps=_warps(block),
    )  # fmt: skip
    return out


def add_norm_windows(x: Tensor, update: Tensor, gate: Tensor, norm: Norm, history: History) -> Tensor:
    return _windows(x, update, gate, norm, history)


def norm_mish_windows(x: Tensor, norm: Norm, history: History) -> Tensor:
    return _windows(x, None, None, norm, history)


@triton.jit
def _norm_and_store(
    qkv, weight, bias, writes, cache, queries, eps,
    limit: tl.constexpr, heads: tl.constexpr, size: tl.constexpr,
    block_heads: tl.constexpr, block_size: tl.constexpr,
):  # fmt: skip
    row, branch, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)  # queries, keys or values
    branches = tl.num_programs(1)
    head, column = tl.arange(0, block_heads)[:, None], tl.arange(0, block_size)[None, :]
    inside, at = (head < heads) & (column < size), head * size + column
    value = tl.load(qkv + ((row * branches + branch) * 3 + part) * heads * size + at, inside, 0.0).to(tl.float32)
    if part < 2:
        value = _normalised(value, weight + part * size, bias + part * size, eps, column, size)
    if part == 0:
        tl.store(queries + (row * branches + branch) * heads * size + at, value, inside)
    else:
        if limit is not None:
            value = tl.minimum(tl.maximum(value, -limit), limit)
        page = tl.load(writes + row) * 2 + part - 1
        tl.store(cache + (page * branches + branch) * heads * size + at, value, inside)


def norm_and_store(qkv: Tensor, norms: Norm, cache: Tensor, writes: Tensor) -> Tensor:
    rows, branches, _, heads, size = qkv.shape
    queries = qkv.new_empty(rows, branches * heads, size)
    limit = None if cache.dtype == qkv.dtype else torch.finfo(cache.dtype).max
    _norm_and_store[(rows, branches, 3)](
        qkv, norms.weight, norms.bias, writes, cache, queries, norms.eps,
        limit, heads, size, triton.next_power_of_2(heads), triton.next_power_of_2(size), num_warps=2,
    )  # fmt: skip
    return queries


@triton.jit
def _snake(
    x, bias, residual, alpha, lengths, out, steps,
    channels: tl.constexpr, block_steps: tl.constexpr, block_channels: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(1)
    step = tl.program_id(0) * block_steps + tl.arange(0, block_steps)[:, None]
    channel = tl.arange(0, block_channels)[None, :]
    inside = (step < steps) & (channel < channels)
    at = (sequence * steps + step) * channels + channel
    value = tl.load(x + at, inside, 0.0).to(tl.float32)
    if bias is not None:
        value += tl.load(bias + channel, channel < channels, 0.0).to(tl.float32)
    if residual is not None:
        value += tl.load(residual + at, inside, 0.0).to(tl.float32)
        tl.store(x + at, value, inside)
    rate = tl.load(alpha + channel, channel < channels, 1.0)
    wave = tl.sin(value * rate)
    value += wave * wave * (1.0 / (rate + 1e-9))
    tl.store(out + at, tl.where(step < tl.load(lengths + sequence), value, 0.0), inside)


def snake(x: Tensor, bias: Tensor | None, residual: Tensor | None, alpha: Tensor, lengths: Tensor) -> Tensor:
    batch, steps, channels = x.shape
    block_channels = triton.next_power_of_2(channels)
    block_steps = max(1, 1024 // block_channels)
    out = torch.empty_like(x)
    _snake[(triton.cdiv(steps, block_steps), batch)](
        x, bias, residual, alpha, lengths, out, steps, channels, block_steps, block_channels
    )
    return out


@triton.jit
def _leaky_sum(
    parts, bias, lengths, out, steps, scale, slope,
    channels: tl.constexpr, block_steps: tl.constexpr, block_channels: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(1)
    step = tl.program_id(0) * block_steps + tl.arange(0, block_steps)[:, None]
    channel = tl.arange(0, block_channels)[None, :]
    inside = (step < steps) & (channel < channels)
    at = (sequence * steps + step) * channels + channel
    value = tl.zeros([block_steps, block_channels], tl.float32) + tl.load(bias + channel, channel < channels, 0.0)
    for index in tl.static_range(len(parts)):
        value += tl.load(parts[index] + at, inside, 0.0).to(tl.float32)
    value *= tl.where(value < 0, scale * slope, scale)
    tl.store(out + at, tl.where(step < tl.load(lengths + sequence), value, 0.0), inside)


def leaky_sum(parts: Sequence[Tensor], bias: Tensor, scale: float, slope: float, lengths: Tensor) -> Tensor:
    out = torch.empty_like(parts[0])
    batch, steps, channels = out.shape
    block_channels = triton.next_power_of_2(channels)
    block_steps = max(1, 1024 // block_channels)
    _leaky_sum[(triton.cdiv(steps, block_steps), batch)](
        tuple(parts), bias, lengths, out, steps, float(scale), float(slope), channels, block_steps, block_channels
    )
    return out
