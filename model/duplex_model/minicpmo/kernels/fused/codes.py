"""Draws a speech code in one kernel. `CodeSampler` computes the same in some twenty."""

# Triton's decorator and parameters have no static types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl
from torch import Tensor

from duplex_model.minicpmo.kernels.fused.launch import await_inputs, launch


@triton.jit(do_not_specialize=["history", "eos_bias", "draws", "out", "earlier"])
def _draw_code(
    logits, temperature, penalty, history, eos_bias, draws, out, earlier, history_stride, draw_stride, out_stride,
    size: tl.constexpr, window: tl.constexpr, block: tl.constexpr, early: tl.constexpr,
):  # fmt: skip
    await_inputs(early)
    row, code = tl.program_id(0), tl.arange(0, block)
    score = tl.load(logits + row * size + code, code < size, -float("inf")).to(tl.float32) / tl.load(temperature + row)
    counts = tl.zeros([block], tl.float32)
    for back in tl.static_range(1, window + 1):
        counts += code == tl.load(history + row * history_stride + earlier - back, back <= earlier, -1).to(tl.int32)
    factor = tl.exp2(counts * tl.log2(tl.load(penalty + row)))
    score = tl.where(score > 0, score / factor, score * factor)
    score += tl.where(code == size - 1, tl.load(eos_bias + row), 0.0)
    weights = tl.exp(score - tl.max(score))
    sums = tl.where(weights > 0, tl.cumsum(weights), 0.0)
    reached = (weights > 0) & (sums >= tl.load(draws + row * draw_stride) * tl.max(sums))
    tl.store(out + row * out_stride, tl.min(tl.where(reached, code, size - 1)))


def draw_code(
    logits: Tensor,
    temperature: Tensor,
    penalty: Tensor,
    history: Tensor,
    window: int,
    eos_bias: Tensor,
    draws: Tensor,
    out: Tensor,
) -> None:
    """The last `window` codes of `history` [rows, any] are penalised. `history`, `draws` and `out` may be columns."""
    rows, size = logits.shape
    _draw_code[(rows,)](
        logits, temperature, penalty, history if history.numel() else out, eos_bias, draws, out,
        history.shape[1], history.stride(0), draws.stride(0), out.stride(0),
        size, window, triton.next_power_of_2(size), num_warps=16, **launch(logits.device),
    )  # fmt: skip
