"""How a process is doing: above all, how long ready work waits for its event loop."""

import asyncio
import gc
import sys
import time

import psutil

_TICK_S = 0.02
_TICKS = 50
_COLLECT_BEATS = 10


async def _worst_lag_ms() -> float:
    """Watches for about a second, and returns how late the latest of its timers was."""
    worst_s = 0.0
    for _ in range(_TICKS):
        due_s = time.perf_counter() + _TICK_S
        await asyncio.sleep(_TICK_S)
        worst_s = max(worst_s, time.perf_counter() - due_s)
    return round(1000 * worst_s, 2)


class LoopMonitor:
    """Also frees ended calls. Each is a cycle that holds up to a megabyte, and Python would let hundreds pile up."""

    def __init__(self, process: str) -> None:
        self._process = process
        self._beats = 0
        self.has_garbage = False

    async def beat(self) -> dict[str, float]:
        """Takes about a second, and returns the process's vitals."""
        self._beats += 1
        if self._beats % _COLLECT_BEATS == 0 and self.has_garbage:
            self.has_garbage = False
            gc.collect()
        vitals = {
            "loop_lag_ms": await _worst_lag_ms(),
            "tasks": len(asyncio.all_tasks()),
            "blocks": sys.getallocatedblocks(),
            "used_bytes": psutil.Process().memory_info().rss,
        }
        return {f"{self._process}_{name}": value for name, value in vitals.items()}
