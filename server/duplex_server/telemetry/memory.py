"""Keeps a process's resident memory close to what it uses."""

import ctypes

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it, or needs it


def release_free_memory() -> None:
    """glibc keeps what a burst of large buffers has freed, often for good."""
    if _TRIM:
        _TRIM(0)
