"""The kernels in Triton. `plain` documents each operation.

No kernel is compiled for a batch's size, and lengths come from device memory. So one compiled kernel serves many
batches, and a captured graph stays right when lengths change.
"""

# Triton's decorator and parameters have no static types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import functools
import math
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from duplex_model.minicpmo.kernels.layout import TILE_ROWS, Layout
from duplex_model.minicpmo.kernels.matrix import GROUP, Matrix, Quantised

_FEW_ROWS = 2  # up to here `_row_product` beats cuBLAS
_STEP_ROWS = 16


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
def _widened(weights):
    """As fp32. An E4M3 code comes out 2**120 times too small, by shifting its bits, which needs no fp8 hardware."""
    if weights.dtype == tl.uint8:
        return (weights.to(tl.int8, bitcast=True).to(tl.int32) << 20 & -0x78100000).to(tl.float32, bitcast=True)
    else:  # noqa: RET505, as Triton compiles what follows a return
        return weights.to(tl.float32)


@triton.jit
def _row_product(
    x, norm, weight, scales, out, eps,
    width: tl.constexpr, outputs: tl.constexpr, gated: tl.constexpr, adds: tl.constexpr,
    block_outputs: tl.constexpr, block_width: tl.constexpr, early: tl.constexpr,
):  # fmt: skip
    """A few outputs of one row. With `scales`, the weights are fp8 codes."""
    row = tl.program_id(0)
    output = tl.program_id(1) * block_outputs + tl.arange(0, block_outputs)
    column = tl.arange(0, block_width)[None, :]
    inside = (output < outputs)[:, None] & (column < width)
    weights = tl.load(weight + output[:, None] * width + column, inside, 0)
    if gated:
        up_weights = tl.load(weight + (outputs + output[:, None]) * width + column, inside, 0)
    _await_inputs(early)

    exact = tl.load(x + row * width + column, column < width, 0.0).to(tl.float32)
    if norm is not None:
        gain = tl.load(norm + column, column < width, 0.0).to(tl.float32)
        exact *= tl.rsqrt(tl.sum(exact * exact) / width + eps) * gain
    if scales is not None:
        exact *= 2.0**64  # and the sums by 2**56, so that no product leaves fp32's range
    total = tl.sum(exact * _widened(weights), 1)
    if scales is not None:
        total *= 2.0**56 * tl.load(scales + output, output < outputs)
    if gated:
        up = tl.sum(exact * _widened(up_weights), 1)
        if scales is not None:
            up *= 2.0**56 * tl.load(scales + outputs + output, output < outputs)
        total *= tl.sigmoid(total) * up
    if adds:
        total += tl.load(out + row * outputs + output, output < outputs).to(tl.float32)
    tl.store(out + row * outputs + output, total, output < outputs)


def _by_rows(x: Tensor, weight: Matrix) -> bool:
    return len(x) <= _FEW_ROWS and (isinstance(weight, Tensor) or weight.zeros is None)


def _multiply_rows(
    x: Tensor, norm: Tensor | None, eps: float, weight: Matrix, out: Tensor, *, gated: bool, adds: bool
) -> Tensor:
    (rows, width), outputs = x.shape, out.shape[1]
    values, scales = (weight, None) if isinstance(weight, Tensor) else (weight.codes, weight.scales)
    block_width = triton.next_power_of_2(width)
    block_outputs = 8 if block_width <= 1024 else 4 if block_width <= 4096 else 1
    _row_product[(rows, triton.cdiv(outputs, block_outputs))](
        x, norm, values, scales, out, eps,
        width, outputs, gated, adds, block_outputs, block_width, **_launch(x.device),
    )  # fmt: skip
    return out


@triton.jit
def _from_fp8(codes, dtype: tl.constexpr):
    """Ampere has no instruction for E4M3, and later GPUs have none from it to bf16."""
    if dtype == tl.bfloat16:
        return tl.inline_asm_elementwise(
            """{
            .reg .b32 a, b, sa, sb, k, z;
            prmt.b32 a, $2, 0, 0x1404;
            prmt.b32 b, $2, 0, 0x3424;
            and.b32 sa, a, 0x80008000;
            and.b32 sb, b, 0x80008000;
            shr.u32 a, a, 4;
            shr.u32 b, b, 4;
            lop3.b32 a, a, 0x07f007f0, sa, 0xea;
            lop3.b32 b, b, 0x07f007f0, sb, 0xea;
            mov.b32 k, 0x7b807b80;
            mov.b32 z, 0x80008000;
            fma.rn.bf16x2 $0, a, k, z;
            fma.rn.bf16x2 $1, b, k, z;
            }""",
            "=r,=r,r", [codes], tl.bfloat16, is_pure=True, pack=4,
        )  # fmt: skip
    else:  # noqa: RET505
        return (_widened(codes) * 2.0**120).to(dtype)


@triton.jit(do_not_specialize=["rows"])
def _quantised_product(
    x, codes, scales, zeros, out, rows, width, outputs,
    block_rows: tl.constexpr, block_outputs: tl.constexpr, step: tl.constexpr, adds: tl.constexpr, early: tl.constexpr,
):  # fmt: skip
    """A tile of the product over one share of the inputs, `step` at a time. With int4, that is a group.

    Every code is exact in the activations' type, so the scales are applied to the sums. The weights are the left
    operand, which Hopper's matrix instructions take from registers.
    """
    _await_inputs(early)
    row = tl.program_id(0) * block_rows + tl.arange(0, block_rows)[None, :]
    output = tl.program_id(1) * block_outputs + tl.arange(0, block_outputs)[:, None]
    given, own = x + tl.minimum(row, rows - 1) * width, tl.minimum(output, outputs - 1)  # so no load needs a mask
    split, steps = tl.program_id(2), width // step // tl.num_programs(2)
    total = tl.zeros([block_outputs, block_rows], tl.float32)
    if zeros is None:
        column = tl.arange(0, step)
        for index in range(split * steps, (split + 1) * steps):
            part = tl.load(given + index * step + column[:, None])
            weight = _from_fp8(tl.load(codes + own * width + index * step + column[None, :]), part.dtype)
            total = tl.dot(weight, part, total, input_precision="ieee")
        total *= tl.load(scales + own)
    else:
        pair, groups = tl.arange(0, step // 2), width // step
        for index in range(split * steps, (split + 1) * steps):
            first = tl.load(given + index * step + pair[:, None])
            second = tl.load(given + index * step + step // 2 + pair[:, None])
            both = tl.load(codes + (own * groups + index) * (step // 2) + pair[None, :]).to(tl.int32)
            zero = tl.load(zeros + own * groups + index).to(tl.int32)
            sums = tl.dot(((both & 15) - zero).to(first.dtype), first, input_precision="ieee")
            sums = tl.dot(((both >> 4) - zero).to(first.dtype), second, sums, input_precision="ieee")
            total += sums * tl.load(scales + own * groups + index).to(tl.float32)
    at, inside = out + (split * rows + row) * outputs + output, (row < rows) & (output < outputs)
    if adds:
        total += tl.load(at, inside, 0.0).to(tl.float32)
    tl.store(at, total, inside)


@triton.jit(do_not_specialize=["splits"])
def _sum_shares(shares, out, size, splits, adds: tl.constexpr, block: tl.constexpr, early: tl.constexpr):
    _await_inputs(early)
    at = tl.program_id(0) * block + tl.arange(0, block)
    total = tl.load(out + at, (at < size) & adds, 0.0).to(tl.float32)
    for split in range(splits):
        total += tl.load(shares + split * size + at, at < size, 0.0)
    tl.store(out + at, total, at < size)


class _Tiling(NamedTuple):
    rows: int
    outputs: int
    step: int
    warps: int
    stages: int
    programs: int  # the inputs are split until there are this many


# The fastest on an H100 for the LLM's four shapes, by the rows that they serve.
_FP8_TILINGS = (
    _Tiling(16, 32, 256, 2, 4, 256),
    _Tiling(32, 64, 128, 4, 4, 256),
    _Tiling(64, 64, 128, 4, 4, 256),
    _Tiling(128, 64, 64, 4, 4, 256),
    _Tiling(256, 64, 64, 4, 3, 200),
)
_INT4_TILINGS = _Tiling(16, 64, GROUP, 4, 4, 512), _Tiling(64, 64, GROUP, 4, 4, 256)


def _tiling(x: Tensor, weight: Quantised) -> _Tiling:
    tilings = _FP8_TILINGS if weight.zeros is None else _INT4_TILINGS
    if x.element_size() > 2:  # fp32 takes twice the shared memory
        return tilings[0]._replace(step=GROUP)
    return next((tiling for tiling in tilings if len(x) <= tiling.rows), tilings[-1])


def _multiply_quantised(x: Tensor, weight: Quantised, out: Tensor, *, adds: bool) -> Tensor:
    (rows, width), outputs, tile, splits = x.shape, len(weight), _tiling(x, weight), 1
    step = math.gcd(width, tile.step) if weight.zeros is None else width // weight.scales.shape[1]
    grid = triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs)
    while math.prod(grid) * splits < tile.programs and width // step % (2 * splits) == 0:
        splits *= 2
    shares = out if splits == 1 else x.new_empty(splits, rows, outputs, dtype=torch.float32)
    _quantised_product[(*grid, splits)](
        x, weight.codes, weight.scales, weight.zeros, shares, rows, width, outputs,
        tile.rows, tile.outputs, step, adds and splits == 1,
        num_warps=tile.warps, num_stages=tile.stages, **_launch(x.device),
    )  # fmt: skip
    if splits > 1:
        _sum_shares[(triton.cdiv(out.numel(), 512),)](shares, out, out.numel(), splits, adds, 512, **_launch(x.device))
    return out


def product(x: Tensor, weight: Matrix) -> Tensor:
    if isinstance(weight, Tensor):
        return functional.linear(x, weight)
    out = x.new_empty(len(x), len(weight))
    if _by_rows(x, weight):
        return _multiply_rows(x, None, 0.0, weight, out, gated=False, adds=False)
    return _multiply_quantised(x, weight, out, adds=False)


def normed_product(x: Tensor, norm: Tensor, eps: float, weight: Matrix, *, gated: bool) -> Tensor:
    rows, outputs = len(x), len(weight) // (2 if gated else 1)
    if _by_rows(x, weight):
        return _multiply_rows(x, norm, eps, weight, x.new_empty(rows, outputs), gated=gated, adds=False)
    both = product(rms_norm(x, norm, eps), weight)
    if not gated:
        return both
    out = x.new_empty(rows, outputs)
    _silu_gate[(rows, triton.cdiv(outputs, 1024))](both, out, outputs, 1024, **_launch(x.device))
    return out


def add_product(total: Tensor, x: Tensor, weight: Matrix) -> None:
    if _by_rows(x, weight):
        _multiply_rows(x, None, 0.0, weight, total, gated=False, adds=True)
    elif isinstance(weight, Quantised):
        _multiply_quantised(x, weight, total, adds=True)
    else:
        total.addmm_(x, weight.T)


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
    fewer_rows: tl.constexpr, block_rows: tl.constexpr, block_keys: tl.constexpr, block_size: tl.constexpr,
    early: tl.constexpr,
):  # fmt: skip
    """One tile, one key head with all its query heads, and one share of the keys.

    It leaves a tile that fits in `fewer_rows`, or does not fit in `block_rows`, to another launch.
    """
    _await_inputs(early)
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
    block_keys = 16 if queries.element_size() > 2 else 32 if block_size * cache.element_size() > 128 else 64
    out = parts = queries.new_empty(rows, heads, size)
    log_sums = None
    if splits > 1:
        parts = queries.new_empty(rows, heads, splits, size, dtype=torch.float32)
        log_sums = queries.new_empty(rows, heads, splits, dtype=torch.float32)
    # Over an 8-bit cache the arithmetic takes longer than the loads, so decode steps get a smaller block.
    group, blocks = heads // key_heads, [0, TILE_ROWS]
    if cache.element_size() == 1 and layout.causal:
        blocks = [0, _STEP_ROWS] + [TILE_ROWS] * (rows * group > _STEP_ROWS)
    for fewer_rows, block_rows in pairwise(blocks):
        _attend[(key_heads, splits, len(layout.tiles))](
            queries, cache, layout.slots, layout.tiles, parts, log_sums,
            queries.stride(0), math.log2(math.e) / math.sqrt(size),
            key_heads, group, size, layout.causal,
            fewer_rows, block_rows, block_keys, block_size, num_stages=5, **_launch(cache.device),
        )  # fmt: skip
    if splits > 1:
        _merge[(rows * heads,)](parts, log_sums, out, splits, size, block_size, num_warps=1, **_launch(cache.device))
    return out
