"""Lets a kernel start while the one before it ends."""

# Triton's decorator and parameters have no static types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

FEW_ROWS = 2  # up to here, a product of one row at a time beats cuBLAS


@functools.cache
def launch(device: torch.device) -> dict[str, Any]:
    """From Hopper on, a kernel may start while the one before it ends, which hides most of a small kernel's cost."""
    early = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"early": True, "launch_pdl": True} if early else {"early": False}


@triton.jit
def start_next(early: tl.constexpr):
    """Lets the next kernel start before this one has its inputs, so a chain of them loads its weights far ahead.

    The waiting kernels hold multiprocessors that other stages could use, so this is for batches of `FEW_ROWS`.
    """
    if early:
        gdc_launch_dependents()


@triton.jit
def await_inputs(early: tl.constexpr):
    """Before this, a kernel may read only what is older than its pass over the layers, such as weights."""
    if early:
        gdc_wait()
        gdc_launch_dependents()
