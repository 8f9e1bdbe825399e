"""Reads a checkpoint's tensors. Their names and shapes are checked before the first is loaded."""

import pickle
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from duplex_model.errors import StartupError
from duplex_model.minicpmo.files import RESTORE_FILES, read_json, require
from duplex_model.minicpmo.nn.token2wav.config import RESTORE_TOKEN2WAV
from duplex_model.minicpmo.nn.weights import Shape

_NAMED_PROBLEMS = 8
_OVERLAY_FIX = (
    "Give --weights a safetensors or .pt file with the checkpoint's own names and shapes. Merge a LoRA first."
)
_OLD_WEIGHT_NORM = {
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}


class Tensors(Protocol):
    def __call__(self, name: str, shape: Shape) -> Tensor: ...

    def check(self, expected: Mapping[str, Shape], unused: tuple[str, ...] = ()) -> None:
        """Refuses any difference from `expected`, except for further tensors whose names start with `unused`."""


class _Stored:
    origin: Path
    shapes: dict[str, Shape]

    def check(self, expected: Mapping[str, Shape], unused: tuple[str, ...] = ()) -> None:
        problems = [f"{name} is missing" for name in expected if name not in self.shapes]
        for name, shape in self.shapes.items():
            if name in expected and shape != expected[name]:
                problems.append(f"{name} has the shape {list(shape)} instead of {list(expected[name])}")
            elif name not in expected and not name.startswith(unused):
                problems.append(f"{name} is unexpected")
        if problems:
            more = f"; and {len(problems) - _NAMED_PROBLEMS} more" if len(problems) > _NAMED_PROBLEMS else ""
            named = "; ".join(problems[:_NAMED_PROBLEMS])
            raise StartupError(f"The tensors in {self.origin} do not fit the model: {named}{more}.", RESTORE_FILES)


class Shards(_Stored):
    """The safetensors files of a folder."""

    def __init__(self, folder: Path) -> None:
        self.origin = folder
        self.shapes = {}
        self._files: dict[str, Any] = {}
        names = ["model.safetensors"]
        if not (folder / names[0]).is_file():
            names = sorted(set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values()))
        self._open(require(folder / name) for name in names)

    def _open(self, paths: Iterable[Path]) -> None:
        for path in paths:
            try:
                shard = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"{path} is damaged: {error}.", RESTORE_FILES) from None
            for name in shard.keys():  # noqa: SIM118 (it is no mapping)
                self.shapes[name] = tuple(shard.get_slice(name).get_shape())
                self._files[name] = shard

    def __call__(self, name: str, shape: Shape) -> Tensor:
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor


class _SafetensorsFile(Shards):
    def __init__(self, path: Path) -> None:
        self.origin, self.shapes, self._files = path, {}, {}
        self._open([path])


class TorchFile(_Stored):
    """`flow.pt` or `hift.pt`."""

    def __init__(self, path: Path) -> None:
        self.origin = require(path, f"Pass --no-speech to answer in text alone. Otherwise: {RESTORE_FILES}")
        self._tensors = read_tensors(path)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}

    def __call__(self, name: str, shape: Shape) -> Tensor:
        return self._tensors[name]


class Overlay:
    """A file's tensors in place of those with the same names."""

    def __init__(self, base: Tensors, path: Path) -> None:
        if not path.is_file():
            raise StartupError(f"There is no file {path}.", _OVERLAY_FIX)
        self._base = base
        try:
            self._top = TorchFile(path) if zipfile.is_zipfile(path) else _SafetensorsFile(path)
        except StartupError as error:
            raise StartupError(error.cause, _OVERLAY_FIX) from None

    def __call__(self, name: str, shape: Shape) -> Tensor:
        return (self._top if name in self._top.shapes else self._base)(name, shape)

    def check(self, expected: Mapping[str, Shape], unused: tuple[str, ...] = ()) -> None:
        self._base.check(expected, unused)
        try:
            self._top.check({name: shape for name, shape in expected.items() if name in self._top.shapes}, unused)
        except StartupError as error:
            raise StartupError(error.cause, _OVERLAY_FIX) from None
        if not self._top.shapes:
            raise StartupError(f"{self._top.origin} holds no tensors.", _OVERLAY_FIX)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """The file's tensors under the names that the networks ask for. No code in the file is run."""
    try:
        # torch's format from before 1.6 is not a zip file, and cannot be mapped.
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.", RESTORE_TOKEN2WAV) from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise StartupError(f"{path} is damaged, or holds more than tensors.", RESTORE_TOKEN2WAV) from error
    if not isinstance(stored, dict) or not all(isinstance(tensor, Tensor) for tensor in stored.values()):
        raise StartupError(f"{path} is not a table of named tensors.", RESTORE_TOKEN2WAV)
    return {_usual_name(name): tensor for name, tensor in stored.items()}


def _usual_name(name: str) -> str:
    module, dot, leaf = name.removeprefix("generator.").rpartition(".")
    return module + dot + _OLD_WEIGHT_NORM.get(leaf, leaf)
