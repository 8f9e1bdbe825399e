"""Moves pages between a pool and pinned host memory, which a kernel can address as it does the GPU's own."""

# Triton's decorator and parameters have no static types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import math

import triton
import triton.language as tl
from torch import Tensor

# Two programs this large fill a PCIe 5 link. With more, cuBLAS's kernels lack multiprocessors and take a second wave.
_PROGRAMS, _WARPS, _BLOCK_WORDS = 2, 32, 16384


@triton.jit(do_not_specialize=["count"])
def _move_pages(
    data, table, count, layer_words,
    layers: tl.constexpr, words: tl.constexpr, alignment: tl.constexpr, to_host: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    for page in range(tl.program_id(0), count, tl.num_programs(0)):
        host = tl.multiple_of(tl.load(table + 2 * page).to(data.dtype), alignment)
        device = data + tl.load(table + 2 * page + 1) * words
        for start in range(0, layers * words, block):
            at = start + tl.arange(0, block)
            inside, scattered = at < layers * words, device + (at // words).to(tl.int64) * layer_words + at % words
            if to_host:
                tl.store(host + at, tl.load(scattered, inside), inside)
            else:
                tl.store(scattered, tl.load(host + at, inside), inside)


def move_pages(data: Tensor, table: Tensor, *, to_host: bool) -> None:
    """`data` is [layers, slots, words]. A row of `table` is the address of a page's [layers, words], and its slot."""
    layers, _, words = data.shape
    _move_pages[(_PROGRAMS,)](
        data, table, len(table), data.stride(0), layers, words, math.gcd(words * data.itemsize, 16),
        to_host, _BLOCK_WORDS, num_warps=_WARPS,
    )  # fmt: skip
