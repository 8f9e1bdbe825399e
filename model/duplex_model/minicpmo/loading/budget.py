"""Decides how much of a device's memory a plan may use, and whether that leaves room for Whisper."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import psutil
import torch

from duplex_model.errors import StartupError
from duplex_model.minicpmo.loading.whisper import WhisperFiles
from duplex_model.minicpmo.options import ModelOptions
from duplex_model.minicpmo.runtime.llm import MANY_CALLS
from duplex_model.minicpmo.runtime.memory import FEW_CALLS, GIB, MemoryPlan, Planner
from duplex_model.options import DEFAULT_RECOGNISER

_MOST_CALLS = {"cuda": 512, "cpu": 16}
_WHISPER_ABOVE_CALLS = {"cuda": 16, "cpu": math.inf}  # up to here one CPU recogniser is enough
_CONTEXT_BYTES = 600 << 20  # what CUDA has taken before anything is loaded
_SOME_CALLS = 16  # up to here, the largest batches of the LLM and of speech are not captured


def working_bytes(device: torch.device, calls: int) -> int:
    """The CUDA context, the graphs and their activations, at full size. More calls bring larger batches.

    These are an H100's figures with a margin. `allocate` deals with a GPU or a driver that needs more.
    """
    if device.type == "cpu":
        return GIB // 2
    return (
        2400 if calls <= FEW_CALLS else 3700 if calls <= _SOME_CALLS else 4200 if calls <= MANY_CALLS else 6200
    ) << 20


class MemoryBudget:
    def __init__(self, options: ModelOptions, device: torch.device) -> None:
        self._options, self._device = options, device

    def plan(self, planner: Planner) -> MemoryPlan:
        """Raises `StartupError`."""
        room, most = self._room_bytes, _MOST_CALLS[self._device.type]
        return planner.plan(room, self._options.max_calls, most, capped=room < self._free_bytes)

    def check_one_call(self, planner: Planner) -> None:
        """Raises `StartupError` if it does not fit."""
        planner.plan(self._room_bytes, 1, 1, capped=self._room_bytes < self._free_bytes)

    def with_whisper(self, planner: Planner, plan: MemoryPlan) -> tuple[Planner, MemoryPlan, WhisperFiles | None]:
        """Adds the server's recogniser, unless it would leave too little for --max-calls, or only a few calls."""
        options, few_calls = self._options, _WHISPER_ABOVE_CALLS[self._device.type]
        if options.recognises and plan.calls > few_calls:
            random = options.random_weights or planner.config.random_weights
            if files := WhisperFiles.open(options.recogniser or (None if random else DEFAULT_RECOGNISER), self._device):
                larger = replace(planner, whisper_bytes=files.size_bytes)
                with suppress(StartupError):
                    if (smaller_plan := self.plan(larger)).calls > few_calls:
                        return larger, smaller_plan, files
        return planner, plan, None

    @cached_property
    def _free_bytes(self) -> int:
        """Before anything is loaded."""
        if self._device.type == "cuda":
            return torch.cuda.mem_get_info(self._device)[0] + _CONTEXT_BYTES
        return int(psutil.virtual_memory().available)

    @property
    def _room_bytes(self) -> int:
        cap = self._options.gpu_memory
        return min(self._free_bytes, int(cap * GIB)) if cap else self._free_bytes
