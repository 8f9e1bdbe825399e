"""Measures a process: how long ready work waits for its event loop, and its CPU time, tasks and memory."""

import asyncio
import math
import sys
import threading
import time
from collections.abc import Callable

import psutil

from duplex_server.telemetry.memory import release_free_memory

_TICK_S, _IDLE_TICK_S = 0.02, 0.25
_BUSY_CORES = 0.3
_RELEASE_EVERY_S = 5.0
_RELEASE_ABOVE_BYTES = 16 * 2**20  # over the least that the process has had


class LoopMonitor:
    def __init__(self, process: str) -> None:
        self._process, self._cores = process, 0.0
        self._clock = asyncio.get_running_loop().time
        self._due_s = math.inf
        self._late_s = 0.0  # the latest tick
        self._least_bytes, self._released_s = math.inf, self._clock()

    @property
    def stall_s(self) -> float:
        """For how long the event loop has just been unable to read, or 0 if it is not being measured."""
        return self._late_s + max(0, self._clock() - self._due_s)

    def is_busy(self) -> bool:
        """Whether the latest second took so much CPU time that work is better done in larger batches."""
        return self._cores > _BUSY_CORES

    async def measure(self, is_idle: Callable[[], bool] = lambda: False) -> dict[str, float]:
        """Takes about a second, and returns the process's vitals. It wakes the process less often while `is_idle`."""
        began_s, cpu_s, worst_s = time.perf_counter(), time.process_time(), 0.0
        until_s = self._clock() + 1  # by the clock, or a busy process would report so rarely as to seem hung
        while self._clock() < until_s:
            tick_s = _IDLE_TICK_S if is_idle() else _TICK_S
            self._due_s, exactly_due_s = self._clock() + tick_s, time.perf_counter() + tick_s
            await asyncio.sleep(tick_s)
            self._late_s = max(0, time.perf_counter() - exactly_due_s)
            worst_s = max(worst_s, self._late_s)
        self._cores = (time.process_time() - cpu_s) / (time.perf_counter() - began_s)
        vitals = {
            "loop_lag_ms": round(1000 * worst_s, 2),
            "cpu_cores": round(self._cores, 3),
            "tasks": len(asyncio.all_tasks()),
            "blocks": sys.getallocatedblocks(),
            "used_bytes": (used_bytes := psutil.Process().memory_info().rss),
        }
        self._least_bytes = min(self._least_bytes, used_bytes)
        if (
            used_bytes > self._least_bytes + _RELEASE_ABOVE_BYTES
            and self._clock() > self._released_s + _RELEASE_EVERY_S
        ):
            self._released_s = self._clock()
            threading.Thread(target=release_free_memory, daemon=True).start()
        return {f"{self._process}_{name}": value for name, value in vitals.items()}
