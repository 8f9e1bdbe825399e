"""Reads a Llama-style checkpoint in the Hugging Face layout, with numpy alone and a few rows at a time."""

import json
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from duplex_model.errors import StartupError

BLOCK = 32  # weights that share a scale
_CHUNK_VALUES = 1 << 20
_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def unsupported(what: str) -> StartupError:
    return StartupError(
        f"The embedded chat model cannot run this checkpoint: {what}.",
        "Choose an unquantised Llama, Mistral or Qwen2 chat model, or serve this one elsewhere and pass --llm-url.",
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise unsupported(f"it has no {path.name}") from None
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise unsupported(f"its {path.name} is damaged")
    return content


@dataclass(frozen=True)
class Architecture:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    positions: int  # the most tokens that attend to one another
    norm_epsilon: float
    tied: bool
    rope: dict[str, Any]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Architecture":
        if config.get("model_type") not in ("llama", "mistral", "qwen2"):
            raise unsupported(f"its model_type is {config.get('model_type')}")
        if config.get("hidden_act", "silu") != "silu":
            raise unsupported(f"its hidden_act is {config['hidden_act']}")
        if config.get("quantization_config"):
            raise unsupported("it is already quantised")
        # transformers 5 writes rope_parameters, and earlier versions rope_scaling beside rope_theta.
        rope = {"rope_theta": config.get("rope_theta", 10_000.0)}
        rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
        rope.setdefault("rope_type", rope.get("type", "default"))
        if rope["rope_type"] not in ("default", "linear", "llama3"):
            raise unsupported(f"its rope_type is {rope['rope_type']}")
        if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
            raise unsupported("it has a partial_rotary_factor")
        sliding = config.get("sliding_window") if config.get("use_sliding_window", True) else None
        try:
            width, heads = config["hidden_size"], config["num_attention_heads"]
            self = cls(
                layers=config["num_hidden_layers"],
                width=width,
                mlp_width=config["intermediate_size"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_size=config.get("head_dim") or width // heads,
                vocabulary=config["vocab_size"],
                positions=min(config["max_position_embeddings"], sliding or sys.maxsize),
                norm_epsilon=config.get("rms_norm_eps", 1e-6),
                tied=config.get("tie_word_embeddings", False),
                rope=rope,
            )
        except KeyError as error:
            raise unsupported(f"its config.json has no {error.args[0]}") from None
        if self.head_size % 16:
            raise unsupported(f"its head size, {self.head_size}, is no multiple of 16")
        if any(size % BLOCK for size in (self.width, self.mlp_width, self.heads * self.head_size)):
            raise unsupported(f"its layers' widths are no multiples of {BLOCK}")
        return self

    def rotary_angles(self, positions: int) -> NDArray[np.float64]:
        """[positions, head_size / 2]"""
        rope = self.rope
        frequencies = float(rope["rope_theta"]) ** (-np.arange(0, self.head_size, 2) / self.head_size)
        if rope["rope_type"] == "linear":
            frequencies /= rope["factor"]
        elif rope["rope_type"] == "llama3":  # low frequencies are scaled, high ones kept, and the rest blended
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
            frequencies *= kept + (1 - kept) / rope["factor"]
        return np.outer(np.arange(positions), frequencies)


class Weights:
    """The tensors of one or several safetensors files.

    The format's own numpy reader refuses bfloat16, and maps whole files, which would count towards the peak memory.
    """

    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        names = set(read_json(index).get("weight_map", {}).values()) if index.exists() else {"model.safetensors"}
        self._tensors: dict[str, tuple[Path, int, dict[str, Any]]] = {}
        for path in (folder / Path(name).name for name in names):
            if not path.exists():
                raise unsupported(f"it has no {path.name}")
            size = path.stat().st_size
            with path.open("rb") as file:
                header_bytes = int.from_bytes(file.read(8), "little")
                try:
                    header = json.loads(file.read(header_bytes if header_bytes < size else 0))
                except ValueError:
                    raise unsupported(f"its {path.name} is damaged") from None
            header.pop("__metadata__", None)
            for name, entry in header.items():
                start, end = (8 + header_bytes + offset for offset in entry["data_offsets"])
                if end > size:
                    raise unsupported(f"its {path.name} is cut short")
                self._tensors[name] = (path, start, entry)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def chunks(self, name: str, *shape: int) -> Iterator[NDArray[np.float32]]:
        """The tensor in runs of whole rows."""
        if name not in self._tensors:
            raise unsupported(f"it has no tensor {name}")
        path, start, entry = self._tensors[name]
        if entry["dtype"] not in _STORED_AS:
            raise unsupported(f"{name} is stored as {entry['dtype']}")
        if tuple(entry["shape"]) != shape:
            raise unsupported(f"{name} has the shape {entry['shape']}, and its config.json implies {list(shape)}")
        row_values = math.prod(shape[1:])
        step = max(1, _CHUNK_VALUES // row_values)
        with path.open("rb") as file:
            file.seek(start)
            for row in range(0, shape[0], step):
                values = np.fromfile(file, _STORED_AS[entry["dtype"]], min(step, shape[0] - row) * row_values)
                if entry["dtype"] == "BF16":  # the upper half of a float32
                    values = (values.astype(np.uint32) << 16).view(np.float32)
                yield values.astype(np.float32, copy=False).reshape(-1, *shape[1:])

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        return np.concatenate(list(self.chunks(name, size)))
