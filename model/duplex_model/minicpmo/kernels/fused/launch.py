"""Lets a kernel start while the one before it ends."""

# Triton's decorator and parameters have no static types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@functools.cache
def launch(device: torch.device) -> dict[str, Any]:
    """From Hopper on, a kernel may start while the one before it ends, which hides most of a small kernel's cost."""
    early = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"early": True, "launch_pdl": True} if early else {"early": False}


@triton.jit
def await_inputs(early: tl.constexpr):
    """Before this, a kernel may read only weights."""
    if early:
        gdc_wait()
        gdc_launch_dependents()
