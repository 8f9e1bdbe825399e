"""Allocates a memory plan on a device whose graphs may take more than the plan expects.

Graphs hold the addresses of the pools, so they are captured after those are sized, and only then is their size known.
"""

import gc
import logging
import re
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from duplex_model.errors import StartupError
from duplex_model.minicpmo.runtime.memory import GIB, MemoryPlan

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Only torch's allocator has an error class for this. CUDA, Triton, cuBLAS and cuDNN say it in words.
_OUT_OF_MEMORY = re.compile("out of memory|ALLOC(?:ATION)?_FAILED")


def allocate(plans: Iterable[MemoryPlan], build: Callable[[MemoryPlan], T], device: torch.device) -> T:
    """Builds the first plan that leaves room for calls to run in."""
    for attempt, plan in enumerate(plans):
        if attempt:
            logger.warning("The GPU ran out of memory while starting. Trying again with smaller pools. %s", plan)
        try:
            return _build_and_check(plan, build, device)
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
        gc.collect()  # only now, since the error's traceback held the pools; a stage and its graphs are a cycle
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()
    raise StartupError(
        "The GPU ran out of memory while starting, even with the smallest pools.",
        "Stop other programs that use it, raise any --gpu-memory, or pass a lower --max-calls.",
    )


def _build_and_check(plan: MemoryPlan, build: Callable[[MemoryPlan], T], device: torch.device) -> T:
    built = build(plan)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.empty(_serving_bytes(plan.calls), dtype=torch.uint8, device=device)  # this also meets --gpu-memory
        torch.cuda.empty_cache()  # or only this stream could use it
        logger.info("With the graphs captured, %.2f GiB of the GPU are free.", torch.cuda.mem_get_info(device)[0] / GIB)
    return built


def _serving_bytes(calls: int) -> int:
    """What calls allocate outside the graphs: copies of results, and pages on their way to the host."""
    return (96 + 2 * calls) << 20


def _is_out_of_memory(error: BaseException | None) -> bool:
    """Ending a capture that has failed can raise a second error, which hides the first."""
    while error and not (isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error))):
        error = error.__context__
    return error is not None
