"""Writes keys and values to their pages, and attends over a ragged batch."""

# Triton's decorator and parameters have no static types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import math
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from duplex_model.minicpmo.kernels.fused.launch import FEW_ROWS, await_inputs, launch, start_next
from duplex_model.minicpmo.kernels.layout import TILE_ROWS, Layout

_STEP_ROWS = 16
_STEP_KEYS = 64


@triton.jit(do_not_specialize=["writes"])
def _rotate_and_store(
    qkv, norms, rope, writes, cache, queries, eps,
    heads: tl.constexpr, key_heads: tl.constexpr, half: tl.constexpr,
    block_heads: tl.constexpr, block_half: tl.constexpr, most: tl.constexpr, early: tl.constexpr,
):  # fmt: skip
    await_inputs(early)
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
        **launch(qkv.device),
    )  # fmt: skip
    return queries


@triton.jit
def _attend(
    queries, cache, slots, tiles, out, log_sums, query_stride, scale,
    key_heads: tl.constexpr, group: tl.constexpr, size: tl.constexpr, causal: tl.constexpr,
    fewer_rows: tl.constexpr, block_rows: tl.constexpr, block_keys: tl.constexpr, block_size: tl.constexpr,
    early: tl.constexpr,
):  # fmt: skip
    """One tile, one key head with all its query heads, and one share of the keys.

    It leaves a tile that fits in `fewer_rows`, or does not fit in `block_rows`, to another launch.
    """
    await_inputs(early)
    key_head, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    tile = tiles + 4 * tl.program_id(2)
    rows = tl.load(tile + 1)
    if (rows * group <= fewer_rows) | (rows * group > block_rows):
        return
    first_row, first_key, keys = tl.load(tile), tl.load(tile + 2), tl.load(tile + 3)

    packed = tl.arange(0, block_rows)
    row, head = packed // group, key_head * group + packed % group
    column = tl.arange(0, block_size)[None, :]
    inside = (row < rows)[:, None] & (column < size)
    query = tl.load(queries + ((first_row + row) * query_stride + head * size)[:, None] + column, inside, 0.0)
    scales = tl.full([block_rows, 1], scale, tl.float32)
    if cache.dtype.element_ty == tl.float8e4nv and query.dtype == tl.bfloat16:
        # One instruction widens fp8 to fp16. Each query is first stretched to fill that type's narrow range.
        stretch = 2.0**14 / tl.maximum(tl.max(tl.abs(query.to(tl.float32)), 1, keep_dims=True), 1e-20)
        query, scales = (query * stretch).to(tl.float16), scales / stretch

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
        score = tl.where(visible, tl.dot(query, tl.trans(key), input_precision="ieee") * scales, -float("inf"))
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
    parts, log_sums, out,
    splits: tl.constexpr, size: tl.constexpr, block_size: tl.constexpr, few_rows: tl.constexpr, early: tl.constexpr,
):  # fmt: skip
    start_next(early and few_rows)
    await_inputs(early)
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
    block_keys = 16 if queries.element_size() > 2 else 32 if block_size * cache.element_size() > 128 else 64
    parts, log_sums = _new_parts(queries, heads, splits)
    # Over an 8-bit cache the arithmetic takes longer than the loads, so decode steps get a smaller block.
    group, blocks = heads // key_heads, [0, TILE_ROWS]
    if cache.element_size() == 1 and layout.causal:
        blocks = [0, _STEP_ROWS] + [TILE_ROWS] * (rows * group > _STEP_ROWS)
    for fewer_rows, block_rows in pairwise(blocks):
        _attend[(key_heads, splits, len(layout.tiles))](
            queries, cache, layout.slots, layout.tiles, parts, log_sums,
            queries.stride(0), math.log2(math.e) / math.sqrt(size),
            key_heads, group, size, layout.causal,
            fewer_rows, block_rows, block_keys, block_size, num_stages=5, **launch(cache.device),
        )  # fmt: skip
    return _merged(parts, log_sums, queries.dtype, few_rows=False)


@triton.jit
def _load_pages(cache, slots, position, count, head, column, heads: tl.constexpr, size: tl.constexpr):
    slot = tl.load(slots + position, position < count, 0).to(tl.int64)
    page, present = cache + (slot * 2 * heads + head) * size + column, (position < count) & (column < size)
    return tl.load(page, present, 0.0), tl.load(page + heads * size, present, 0.0)


@triton.jit(do_not_specialize=["writes"])
def _attend_step(
    qkv, rope, cache, slots, tiles, writes, out, log_sums, scale,
    heads: tl.constexpr, size: tl.constexpr, block_keys: tl.constexpr, block_size: tl.constexpr,
    few_rows: tl.constexpr, early: tl.constexpr,
):  # fmt: skip
    """One head of one row, and every so many blocks of its earlier keys. The first share also takes the new key."""
    start_next(early and few_rows)
    head, split, splits, row = tl.program_id(0), tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    tile, column = tiles + 4 * row, tl.arange(0, block_size)[None, :]
    slots, count = slots + tl.load(tile + 2), (tl.load(tile + 3) - 1) * tl.load(tile + 1)
    position, inside = split * block_keys + tl.arange(0, block_keys)[:, None], column < size
    keys, values = _load_pages(cache, slots, position, count, head, column, heads, size)
    angle = rope + row * size + column % (size // 2)
    cos, sin = tl.load(angle), tl.load(angle + size // 2) * tl.where(column < size // 2, -1.0, 1.0)
    page = cache + (tl.load(writes + row) * 2 * heads + head) * size + column
    await_inputs(early)

    own, paired = qkv + (row * 3 * heads + head) * size, (column + size // 2) % size
    query = tl.load(own + column, inside, 0.0) * cos + tl.load(own + paired, inside, 0.0) * sin
    key = tl.load(own + heads * size + column, inside, 0.0) * cos + tl.load(own + heads * size + paired) * sin
    value = tl.load(own + 2 * heads * size + column, inside, 0.0)
    key, query = key.to(value.dtype), query * scale
    if split == 0:
        tl.store(page, key, inside)
        tl.store(page + heads * size, value, inside)

    total = tl.where(split == 0, 1.0, 0.0)
    peak, mixed = tl.where(split == 0, tl.sum(query * key), -1e30), total * value.to(tl.float32)
    for _ in range(split * block_keys, count, splits * block_keys):
        score = tl.where(position < count, tl.sum(query * keys, 1, keep_dims=True), -float("inf"))
        new_peak = tl.maximum(peak, tl.max(score))
        weight, decay = tl.exp2(score - new_peak), tl.exp2(peak - new_peak)
        total, mixed = total * decay + tl.sum(weight), mixed * decay + tl.sum(weight * values, 0, keep_dims=True)
        peak, position = new_peak, position + splits * block_keys
        keys, values = _load_pages(cache, slots, position, count, head, column, heads, size)

    total, part = tl.maximum(total, 1e-30), (row * heads + head) * splits + split
    tl.store(out + part * size + column, mixed / total, inside)
    if log_sums is not None:
        tl.store(log_sums + part, peak + tl.log2(total))


def self_attend(qkv: Tensor, norms: Tensor | None, eps: float, rope: Tensor, cache: Tensor, layout: Layout) -> Tensor:
    """The speech decoder's steps take one kernel, which loads the earlier keys before the new one is known."""
    (rows, all_heads, size), heads = qkv.shape, cache.shape[2]
    if not (layout.steps and norms is None and all_heads == 3 * heads and cache.dtype == qkv.dtype):
        return attend(rotate_and_store(qkv, norms, eps, rope, cache, layout.writes), cache, layout)
    parts, log_sums = _new_parts(qkv, heads, layout.splits)
    _attend_step[(heads, layout.splits, rows)](
        qkv, rope, cache, layout.slots, layout.tiles, layout.writes, parts, log_sums,
        math.log2(math.e) / math.sqrt(size),
        heads, size, _STEP_KEYS, triton.next_power_of_2(size), rows <= FEW_ROWS, **launch(cache.device),
    )  # fmt: skip
    return _merged(parts, log_sums, qkv.dtype, few_rows=rows <= FEW_ROWS)


def _new_parts(like: Tensor, heads: int, splits: int) -> tuple[Tensor, Tensor | None]:
    """What each share of the keys gives, and the logarithm of its weight. A single share is the result itself."""
    rows, _, size = like.shape
    if splits == 1:
        return like.new_empty(rows, heads, size), None
    log_sums = like.new_empty(rows, heads, splits, dtype=torch.float32)
    return log_sums.new_empty(rows, heads, splits, size), log_sums


def _merged(parts: Tensor, log_sums: Tensor | None, dtype: torch.dtype, *, few_rows: bool) -> Tensor:
    if log_sums is None:
        return parts
    rows, heads, splits, size = parts.shape
    out = parts.new_empty(rows, heads, size, dtype=dtype)
    _merge[(rows * heads,)](
        parts, log_sums, out, splits, size, triton.next_power_of_2(size), few_rows,
        num_warps=1, **launch(parts.device),
    )  # fmt: skip
    return out
