"""How a process is doing: above all, how long ready work waits for its event loop."""

import asyncio
import sys
import time

import psutil

_TICK_S = 0.02
_TICKS = 50


async def worst_lag_ms() -> float:
    """Watches for about a second, and returns how late the latest of its timers was."""
    worst_s = 0.0
    for _ in range(_TICKS):
        due_s = time.perf_counter() + _TICK_S
        await asyncio.sleep(_TICK_S)
        worst_s = max(worst_s, time.perf_counter() - due_s)
    return round(1000 * worst_s, 2)


async def process_vitals(name: str) -> dict[str, float]:
    """Takes about a second."""
    return {
        f"{name}_loop_lag_ms": await worst_lag_ms(),
        f"{name}_tasks": len(asyncio.all_tasks()),
        f"{name}_blocks": sys.getallocatedblocks(),
        f"{name}_used_bytes": psutil.Process().memory_info().rss,
    }
