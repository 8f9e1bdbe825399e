"""The kernels in Triton. `plain` documents each operation.

No kernel is compiled for a batch's size, and lengths come from device memory. So one compiled kernel serves many
batches, and a captured graph stays right when lengths change.
"""

# Triton's decorator and parameters have no static types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from duplex_model.minicpmo.kernels.layout import TILE_ROWS, Layout
from duplex_model.minicpmo.kernels.matrix import GROUP, Matrix, Quantised

_FEW_ROWS = 2  # up to here `_row_product` beats cuBLAS


@functools.cache
def _launch(device: torch.device) -> dict[str, Any]:
    """From Hopper on, a kernel may start while the one before it ends, which hides most of a small kernel's cost."""
    early = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"early": True, "launch_pdl": True} if early else {"early": False}


@triton.jit
def _await_inputs(early: tl.constexpr):
    """Before this, a kernel may read only weights."""
    if early:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _rms_norm(x, weight, out, eps, width: tl.constexpr, block: tl.constexpr, early: tl.constexpr):
    column = tl.arange(0, block)
    inside = column < width
    gain = tl.load(weight + column, inside, 0.0).to(tl.float32)
    _await_inputs(early)
    at = tl.program_id(0) * width + column
    exact = tl.load(x + at, inside, 0.0).to(tl.float32)
    tl.store(out + at, exact * tl.rsqrt(tl.sum(exact * exact) / width + eps) * gain, inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, width = x.shape
    out = torch.empty_like(x)
    block = triton.next_power_of_2(width)
    _rms_norm[(rows,)](x, weight, out, eps, width, block, num_warps=8 if block > 1024 else 4, **_launch(x.device))
    return out


@triton.jit
def _silu_gate(gate_up, out, width: tl.constexpr, block: tl.constexpr, early: tl.constexpr):
    _await_inputs(early)
    row = tl.program_id(0)
    column = tl.program_id(1) * block + tl.arange(0, block)
    inside = column < width
    gate = tl.load(gate_up + 2 * row * width + column, inside).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * width + column, inside).to(tl.float32)
    tl.store(out + row * width + column, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def _row_product(
    x, norm, weight, out, eps,
    width: tl.constexpr, outputs: tl.constexpr, gated: tl.constexpr,
    block_outputs: tl.constexpr, block_width: tl.constexpr, early: tl.constexpr,
):  # fmt: skip
    """A few outputs of one row. With a `norm` they are stored, and without one they are added."""
    row = tl.program_id(0)
    output = tl.program_id(1) * block_outputs + tl.arange(0, block_outputs)
    column = tl.arange(0, block_width)[None, :]
    inside = (output < outputs)[:, None] & (column < width)
    weights = tl.load(weight + output[:, None] * width + column, inside, 0.0)
    if gated:
        up_weights = tl.load(weight + (outputs + output[:, None]) * width + column, inside, 0.0)
    _await_inputs(early)

    exact = tl.load(x + row * width + column, column < width, 0.0).to(tl.float32)
    if norm is not None:
        gain = tl.load(norm + column, column < width, 0.0).to(tl.float32)
        exact *= tl.rsqrt(tl.sum(exact * exact) / width + eps) * gain
    total = tl.sum(exact * weights.to(tl.float32), 1)
    if gated:
        total *= tl.sigmoid(total) * tl.sum(exact * up_weights.to(tl.float32), 1)
    if norm is None:
        total += tl.load(out + row * outputs + output, output < outputs).to(tl.float32)
    tl.store(out + row * outputs + output, total, output < outputs)


def _multiply_rows(x: Tensor, norm: Tensor | None, eps: float, weight: Tensor, out: Tensor, gated: bool) -> None:
    (rows, width), outputs = x.shape, out.shape[1]
    block_width = triton.next_power_of_2(width)
    block_outputs = 8 if block_width <= 1024 else 4 if block_width <= 4096 else 1
    _row_product[(rows, triton.cdiv(outputs, block_outputs))](
        x, norm, weight, out, eps, width, outputs, gated, block_outputs, block_width, **_launch(x.device)
    )


@triton.jit(do_not_specialize=["rows"])
def _quantised_product(
    x, codes, scales, zeros, out, rows,
    width: tl.constexpr, outputs: tl.constexpr, group: tl.constexpr, adds: tl.constexpr,
    block_rows: tl.constexpr, block_outputs: tl.constexpr, early: tl.constexpr,
):  # fmt: skip
    """A tile of the product. Every code is exact in the activations' type, so the scales are applied to the sums."""
    _await_inputs(early)
    row = tl.program_id(0) * block_rows + tl.arange(0, block_rows)[:, None]
    output = tl.program_id(1) * block_outputs + tl.arange(0, block_outputs)[None, :]
    given, own = x + tl.minimum(row, rows - 1) * width, tl.minimum(output, outputs - 1)  # so no load needs a mask
    total = tl.zeros([block_rows, block_outputs], tl.float32)
    if zeros is None:
        column = tl.arange(0, group)
        for start in range(0, width, group):
            part = tl.load(given + start + column[None, :])
            bits = tl.load(codes + own * width + start + column[:, None]).to(tl.uint16)
            # As fp16 these bits are the E4M3 value / 256. Ampere has no instruction for that type.
            weight = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
            total += tl.dot(part, weight.to(part.dtype), input_precision="ieee")
        total *= 256 * tl.load(scales + own)
    else:
        pair = tl.arange(0, group // 2)
        for index in range(width // group):
            first = tl.load(given + index * group + pair[None, :])
            second = tl.load(given + index * group + group // 2 + pair[None, :])
            both = tl.load(codes + own * (width // 2) + index * (group // 2) + pair[:, None]).to(tl.int32)
            zero = tl.load(zeros + own * (width // group) + index).to(tl.int32)
            sums = tl.dot(first, ((both & 15) - zero).to(first.dtype), input_precision="ieee")
            sums += tl.dot(second, ((both >> 4) - zero).to(first.dtype), input_precision="ieee")
            total += sums * tl.load(scales + own * (width // group) + index).to(tl.float32)
    inside = (row < rows) & (output < outputs)
    if adds:
        total += tl.load(out + row * outputs + output, inside, 0.0).to(tl.float32)
    tl.store(out + row * outputs + output, total, inside)


def _multiply_quantised(x: Tensor, weight: Quantised, out: Tensor, *, adds: bool) -> Tensor:
    (rows, width), outputs = x.shape, len(weight)
    group = math.gcd(width, GROUP) if weight.zeros is None else width // weight.scales.shape[1]
    block_rows, block_outputs = (16, 32) if rows <= 32 or x.element_size() > 2 else (64, 64)
    _quantised_product[(triton.cdiv(rows, block_rows), triton.cdiv(outputs, block_outputs))](
        x, weight.codes, weight.scales, weight.zeros, out, rows,
        width, outputs, group, adds, block_rows, block_outputs, **_launch(x.device),
    )  # fmt: skip
    return out


def normed_product(x: Tensor, norm: Tensor, eps: float, weight: Matrix, *, gated: bool) -> Tensor:
    rows, outputs = len(x), len(weight) // (2 if gated else 1)
    if isinstance(weight, Quantised):
        product = _multiply_quantised(rms_norm(x, norm, eps), weight, x.new_empty(rows, len(weight)), adds=False)
    elif rows > _FEW_ROWS:
        product = functional.linear(rms_norm(x, norm, eps), weight)
    else:
        _multiply_rows(x, norm, eps, weight, out := x.new_empty(rows, outputs), gated)
        return out
    if not gated:
        return product
    out = x.new_empty(rows, outputs)
    _silu_gate[(rows, triton.cdiv(outputs, 1024))](product, out, outputs, 1024, **_launch(x.device))
    return out


def add_product(total: Tensor, x: Tensor, weight: Matrix) -> None:
    if isinstance(weight, Quantised):
        _multiply_quantised(x, weight, total, adds=True)
    elif len(x) > _FEW_ROWS:
        total.addmm_(x, weight.T)
    else:
        _multiply_rows(x, None, 0.0, weight, total, gated=False)


@triton.jit
def _rotate_and_store(
    qkv, norms, rope, writes, cache, queries, eps,
    heads: tl.constexpr, key_heads: tl.constexpr, half: tl.constexpr,
    block_heads: tl.constexpr, block_half: tl.constexpr, most: tl.constexpr, early: tl.constexpr,
):  # fmt: skip
    _await_inputs(early)
    row = tl.program_id(0)
    head = tl.program_id(1) * block_heads + tl.arange(0, block_heads)[:, None]  # of queries, keys, then values
    pair = tl.arange(0, block_half)[None, :]
    inside = (head < heads + 2 * key_heads) & (pair < half)
    source = qkv + (row * (heads + 2 * key_heads) + head) * 2 * half + pair
    first = tl.load(source, inside, 0.0).to(tl.float32)
    second = tl.load(source + half, inside, 0.0).to(tl.float32)

    a, b = first, second
    if norms is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * half) + eps)
        weight = norms + tl.where(head < heads, 0, 2 * half) + pair
        a = a * scale * tl.load(weight, inside, 0.0).to(tl.float32)
        b = b * scale * tl.load(weight + half, inside, 0.0).to(tl.float32)
    cos = tl.load(rope + row * 2 * half + pair, pair < half, 0.0)
    sin = tl.load(rope + row * 2 * half + half + pair, pair < half, 0.0)
    is_value = head >= heads + key_heads
    first = tl.where(is_value, first, a * cos - b * sin)
    second = tl.where(is_value, second, b * cos + a * sin)

    query = queries + (row * heads + head) * 2 * half + pair
    tl.store(query, first, inside & (head < heads))
    tl.store(query + half, second, inside & (head < heads))
    page = cache + (tl.load(writes + row) * 2 * key_heads + head - heads) * 2 * half + pair
    tl.store(page, tl.clamp(first, -most, most), inside & (head >= heads))
    tl.store(page + half, tl.clamp(second, -most, most), inside & (head >= heads))


def rotate_and_store(
    qkv: Tensor, norms: Tensor | None, eps: float, rope: Tensor, cache: Tensor, writes: Tensor
) -> Tensor:
    rows, all_heads, size = qkv.shape
    key_heads = cache.shape[2]
    heads = all_heads - 2 * key_heads
    queries = qkv.new_empty(rows, heads, size)
    _rotate_and_store[(rows, triton.cdiv(all_heads, 16))](
        qkv, norms, rope, writes, cache, queries, eps,
        heads, key_heads, size // 2, 16, triton.next_power_of_2(size // 2), torch.finfo(cache.dtype).max,
        **_launch(qkv.device),
    )  # fmt: skip
    return queries


@triton.jit
def _attend(
    queries, cache, slots, tiles, out, log_sums, query_stride, scale,
    key_heads: tl.constexpr, group: tl.constexpr, size: tl.constexpr, causal: tl.constexpr,
    block_rows: tl.constexpr, block_keys: tl.constexpr, block_size: tl.constexpr, early: tl.constexpr,
):  # fmt: skip
    """One tile, one key head with all its query heads, and one share of the keys."""
    _await_inputs(early)
    key_head, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    tile = tiles + 4 * tl.program_id(2)
    rows = tl.load(tile + 1)
    if rows == 0:
        return
    first_row, first_key, keys = tl.load(tile), tl.load(tile + 2), tl.load(tile + 3)

    packed = tl.arange(0, block_rows)
    row, head = packed // group, key_head * group + packed % group
    column = tl.arange(0, block_size)[None, :]
    inside = (row < rows)[:, None] & (column < size)
    query = tl.load(queries + ((first_row + row) * query_stride + head * size)[:, None] + column, inside, 0.0)

    share = tl.cdiv(keys, splits * block_keys) * block_keys
    stop = tl.minimum(keys, (split + 1) * share)
    peak = tl.full([block_rows], -1e30, tl.float32)  # finite, since a row may see no key in this share
    total = tl.zeros([block_rows], tl.float32)
    mixed = tl.zeros([block_rows, block_size], tl.float32)
    for start in range(split * share, stop, block_keys):
        position = start + tl.arange(0, block_keys)
        slot = tl.load(slots + first_key + position, position < stop, 0).to(tl.int64)
        page = cache + ((slot * 2 * key_heads + key_head) * size)[:, None] + column
        present = (position < stop)[:, None] & (column < size)
        key = tl.load(page, present, 0.0).to(query.dtype)
        value = tl.load(page + key_heads * size, present, 0.0).to(query.dtype)
        visible = (position < stop)[None, :]
        if causal:
            visible = visible & (position[None, :] <= (keys - rows + row)[:, None])
        score = tl.where(visible, tl.dot(query, tl.trans(key), input_precision="ieee") * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1))
        weight = tl.exp2(score - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weight, 1)
        mixed = mixed * decay[:, None] + tl.dot(weight.to(query.dtype), value, input_precision="ieee")
        peak = new_peak

    total = tl.maximum(total, 1e-30)
    part = ((first_row + row) * key_heads * group + head) * splits + split
    tl.store(out + part[:, None] * size + column, mixed / total[:, None], inside)
    if log_sums is not None:
        tl.store(log_sums + part, peak + tl.log2(total), row < rows)


@triton.jit
def _merge(
    parts, log_sums, out, splits: tl.constexpr, size: tl.constexpr, block_size: tl.constexpr, early: tl.constexpr
):
    _await_inputs(early)
    part = tl.program_id(0) * splits + tl.arange(0, splits)
    column = tl.arange(0, block_size)
    log_sum = tl.load(log_sums + part)
    weight = tl.exp2(log_sum - tl.max(log_sum))
    mixed = tl.load(parts + part[:, None] * size + column[None, :], column[None, :] < size, 0.0)
    tl.store(
        out + tl.program_id(0) * size + column,
        tl.sum(mixed * weight[:, None], 0) / tl.sum(weight),
        column < size,
    )


def attend(queries: Tensor, cache: Tensor, layout: Layout) -> Tensor:
    """`queries` may be a slice of wider rows. `layout.splits` must be a power of two."""
    rows, heads, size = queries.shape
    key_heads, splits = cache.shape[2], layout.splits
    block_size = max(16, triton.next_power_of_2(size))  # the least that a matrix instruction takes
    # The slots and then their pages load some blocks ahead. These sizes let that fit the smallest shared memory.
    block_keys = 16 if queries.element_size() > 2 else 32 if block_size > 64 else 64
    out = parts = queries.new_empty(rows, heads, size)
    log_sums = None
    if splits > 1:
        parts = queries.new_empty(rows, heads, splits, size, dtype=torch.float32)
        log_sums = queries.new_empty(rows, heads, splits, dtype=torch.float32)
    _attend[(key_heads, splits, len(layout.tiles))](
        queries, cache, layout.slots, layout.tiles, parts, log_sums,
        queries.stride(0), math.log2(math.e) / math.sqrt(size),
        key_heads, heads // key_heads, size, layout.causal,
        TILE_ROWS, block_keys, block_size, num_stages=5, **_launch(cache.device),
    )  # fmt: skip
    if splits > 1:
        _merge[(rows * heads,)](parts, log_sums, out, splits, size, block_size, num_warps=1, **_launch(cache.device))
    return out
