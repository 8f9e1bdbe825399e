"""Norms and matrix products, on plain or quantised weights."""

# Triton's decorator and parameters have no static types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from duplex_model.minicpmo.kernels.fused.launch import FEW_ROWS, await_inputs, launch, start_next
from duplex_model.minicpmo.kernels.matrix import GROUP, Matrix, Quantised


@triton.jit
def _rms_norm(x, weight, out, eps, width: tl.constexpr, block: tl.constexpr, early: tl.constexpr):
    column = tl.arange(0, block)
    inside = column < width
    gain = tl.load(weight + column, inside, 0.0).to(tl.float32)
    await_inputs(early)
    at = tl.program_id(0) * width + column
    exact = tl.load(x + at, inside, 0.0).to(tl.float32)
    tl.store(out + at, exact * tl.rsqrt(tl.sum(exact * exact) / width + eps) * gain, inside)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, width = x.shape
    out = torch.empty_like(x)
    block = triton.next_power_of_2(width)
    _rms_norm[(rows,)](x, weight, out, eps, width, block, num_warps=8 if block > 1024 else 4, **launch(x.device))
    return out


@triton.jit
def _silu_gate(gate_up, out, width: tl.constexpr, block: tl.constexpr, early: tl.constexpr):
    await_inputs(early)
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
    start_next(early)
    row = tl.program_id(0)
    output = tl.program_id(1) * block_outputs + tl.arange(0, block_outputs)
    column = tl.arange(0, block_width)[None, :]
    inside = (output < outputs)[:, None] & (column < width)
    weights = tl.load(weight + output[:, None] * width + column, inside, 0)
    if gated:
        up_weights = tl.load(weight + (outputs + output[:, None]) * width + column, inside, 0)
    if norm is not None:
        gain = tl.load(norm + column, column < width, 0.0)
    if scales is not None:
        scale = tl.load(scales + output, output < outputs)
        if gated:
            up_scale = tl.load(scales + outputs + output, output < outputs)
    await_inputs(early)

    exact = tl.load(x + row * width + column, column < width, 0.0).to(tl.float32)
    if adds:
        before = tl.load(out + row * outputs + output, output < outputs)
    if norm is not None:
        exact *= tl.rsqrt(tl.sum(exact * exact) / width + eps) * gain.to(tl.float32)
    if scales is not None:
        exact *= 2.0**64  # and the sums by 2**56, so that no product leaves fp32's range
    total = tl.sum(exact * _widened(weights), 1)
    if scales is not None:
        total *= 2.0**56 * scale
    if gated:
        up = tl.sum(exact * _widened(up_weights), 1)
        if scales is not None:
            up *= 2.0**56 * up_scale
        total *= tl.sigmoid(total) * up
    if adds:
        total += before.to(tl.float32)
    tl.store(out + row * outputs + output, total, output < outputs)


def _by_rows(x: Tensor, weight: Matrix) -> bool:
    return len(x) <= FEW_ROWS and (isinstance(weight, Tensor) or weight.zeros is None)


def _multiply_rows(
    x: Tensor, norm: Tensor | None, eps: float, weight: Matrix, out: Tensor, *, gated: bool, adds: bool
) -> Tensor:
    (rows, width), outputs = x.shape, out.shape[1]
    values, scales = (weight, None) if isinstance(weight, Tensor) else (weight.codes, weight.scales)
    block_width = triton.next_power_of_2(width)
    block_outputs = 8 if block_width <= 1024 else 4 if block_width <= 4096 else 1
    _row_product[(rows, triton.cdiv(outputs, block_outputs))](
        x, norm, values, scales, out, eps,
        width, outputs, gated, adds, block_outputs, block_width, **launch(x.device),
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
    await_inputs(early)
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
    await_inputs(early)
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
        num_warps=tile.warps, num_stages=tile.stages, **launch(x.device),
    )  # fmt: skip
    if splits > 1:
        _sum_shares[(triton.cdiv(out.numel(), 512),)](shares, out, out.numel(), splits, adds, 512, **launch(x.device))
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
    _silu_gate[(rows, triton.cdiv(outputs, 1024))](both, out, outputs, 1024, **launch(x.device))
    return out


def add_product(total: Tensor, x: Tensor, weight: Matrix) -> None:
    if _by_rows(x, weight):
        _multiply_rows(x, None, 0.0, weight, total, gated=False, adds=True)
    elif isinstance(weight, Quantised):
        _multiply_quantised(x, weight, total, adds=True)
    else:
        total.addmm_(x, weight.T)
