"""The voice's ONNX session, which gives back the memory of a long sentence."""

from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime

# A run takes about 1 MB a phoneme. The arena keeps its first region, so a reply's short first clause finds its pages
# ready. Later regions are freed after each run, and are large enough for malloc to return them to the system.
_REGION_BYTES = 64 << 20


class VoiceSession:
    """Has what Piper uses of an `InferenceSession`, to which it passes no options for a run."""

    def __init__(self, path: Path, threads: int) -> None:
        _register_arena()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.enable_mem_pattern = False  # no two clauses have the same shapes
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")  # not in the arena
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self._shrinking = onnxruntime.RunOptions()
        self._shrinking.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")

    def run(self, outputs: list[str] | None, inputs: dict[str, Any]) -> list[Any]:
        # The results are copied, since each would keep its region alive.
        return [result.copy() for result in self._session.run(outputs, inputs, self._shrinking)]


@cache
def _register_arena() -> None:
    """Only an arena that belongs to the process can be configured. Other sessions do not ask for it."""
    kind = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    sizes = {"initial_chunk_size_bytes": _REGION_BYTES, "initial_growth_chunk_size_bytes": _REGION_BYTES}
    onnxruntime.create_and_register_allocator(
        onnxruntime.OrtMemoryInfo("Cpu", kind, 0, onnxruntime.OrtMemType.DEFAULT),
        onnxruntime.OrtArenaCfg({"arena_extend_strategy": 0, **sizes}),
    )
