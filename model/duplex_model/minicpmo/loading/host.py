"""Measures what the machine has for parking contexts: host memory, and the GPU's link to it."""

from contextlib import suppress
from pathlib import Path

import psutil
import pynvml
import torch

from duplex_model.minicpmo.runtime.memory import GIB, Host

_PROBE_BYTES = 32 << 20
_CGROUP_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SERVER_BYTES = 8 * GIB  # its processes and the embedding tables


def measure_host(device: torch.device, allowed_gib: float | None) -> Host:
    if allowed_gib == 0:
        return Host()
    free_bytes = _free_bytes()
    if allowed_gib is None:  # each of the machine's GPUs may have a server, and they may start together
        return Host(free_bytes // (2 * _gpus()), _link_bytes_per_s(device))
    return Host(min(free_bytes, int(allowed_gib * GIB)), _link_bytes_per_s(device))


def _free_bytes() -> int:
    """Within a container's limit, and after what the server needs for itself."""
    limits = [path.read_text().strip() for path in _CGROUP_LIMITS if path.is_file()]
    free: int = min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit != "max")])
    return max(0, free - _SERVER_BYTES)


def _gpus() -> int:
    """Also those that CUDA_VISIBLE_DEVICES hides."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return max(1, int(pynvml.nvmlDeviceGetCount()))
    return 1


def _link_bytes_per_s(device: torch.device) -> float:
    source = torch.zeros(_PROBE_BYTES, dtype=torch.uint8, pin_memory=True)
    target, times_ms = torch.empty_like(source, device=device), []
    for _ in range(16):  # an idle link takes a moment to reach its speed
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        target.copy_(source, non_blocking=True)
        end.record()
        end.synchronize()
        times_ms.append(start.elapsed_time(end))
    return float(1000 * _PROBE_BYTES / min(times_ms))
