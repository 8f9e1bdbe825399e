"""Runs the converted chat model on ONNX Runtime. Everything here blocks, and belongs to one thread."""

import json
import math
import mmap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from duplex_model.cascade.llm.embedded.checkpoint import Architecture

GRAPH_FILE = "model.onnx"
EMBEDDINGS_FILE = "embeddings.f16"
SIZES_FILE = "sizes.json"
MAX_POSITIONS = 2560  # in the graph's table of rotations
SLICE_TOKENS = 24  # a run cannot be interrupted, and recognition and synthesis wait behind it


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


class Decoder:
    """The weights, which all chats share."""

    def __init__(self, folder: Path, window_tokens: int, threads: int) -> None:
        import onnxruntime

        self.sizes = sizes = Architecture(**json.loads((folder / SIZES_FILE).read_text()))
        self.window_tokens = min(window_tokens, MAX_POSITIONS, sizes.positions)
        self.embeddings = np.memmap(folder / EMBEDDINGS_FILE, "<f2", "r", shape=(sizes.vocabulary, sizes.width))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(str(folder / GRAPH_FILE), options, ["CPUExecutionProvider"])


class KVCache:
    """The keys and values of `tokens`. The graph writes them in place, so rolling back only shortens the list."""

    def __init__(self, decoder: Decoder) -> None:
        sizes = decoder.sizes
        shape = (1, sizes.kv_heads, decoder.window_tokens, sizes.head_size)
        self.tokens: list[int] = []
        self._decoder = decoder
        # Only the pages in use are resident, and all are returned with the call. From malloc, neither would hold.
        memory = mmap.mmap(-1, 2 * sizes.layers * math.prod(shape) * np.float32().nbytes, mmap.MAP_PRIVATE)
        self._buffers = np.frombuffer(memory, np.float32).reshape(-1, *shape)
        self._logits = np.zeros((1, 1, sizes.vocabulary), np.float32)
        self._binding = binding = decoder.session.io_binding()
        binding.bind_output("logits", "cpu", 0, np.float32, self._logits.shape, self._logits.ctypes.data)
        for index, buffer in enumerate(self._buffers):
            binding.bind_input(f"past{index}", "cpu", 0, np.float32, shape, buffer.ctypes.data)
            binding.bind_output(f"present{index}", "cpu", 0, np.float32, shape, buffer.ctypes.data)

    def save(self) -> NDArray[np.float32]:
        """[2 * layers, kv_heads, tokens, head_size]"""
        return np.stack([buffer[0, :, : len(self.tokens)] for buffer in self._buffers])

    def restore(self, tokens: Sequence[int], saved: NDArray[np.float32]) -> None:
        for buffer, keys in zip(self._buffers, saved, strict=True):
            buffer[0, :, : len(tokens)] = keys
        self.tokens = list(tokens)

    def holds(self, tokens: Sequence[int]) -> bool:
        return common_length(self.tokens, tokens) == len(tokens)

    def advance(self, target: Sequence[int]) -> NDArray[np.float32] | None:
        """Computes the next slice of `target` after the cached prefix. Returns the logits after the last slice."""
        start = min(common_length(self.tokens, target), len(target) - 1)
        end = min(start + SLICE_TOKENS, len(target))
        del self.tokens[start:]
        inputs = {
            "embeddings": np.asarray(self._decoder.embeddings[list(target[start:end])], np.float32)[None],
            "last_position": np.array([end - 1], np.int32),
            "length": np.array(end, np.int32),
        }
        for name, array in inputs.items():
            self._binding.bind_cpu_input(name, array)
        self._decoder.session.run_with_iobinding(self._binding)
        self.tokens += target[start:end]
        return self._logits.flatten() if end == len(target) else None
