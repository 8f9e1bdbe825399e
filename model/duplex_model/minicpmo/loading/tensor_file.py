"""Safetensors files with a typed, versioned header and a checksum, as `duplex-train` writes them."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, TypeVar

import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from duplex_model.errors import BadInputError


class Header(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    TYPE: ClassVar[str]
    FORMAT: ClassVar[int]


H = TypeVar("H", bound=Header)


def tensor_bytes(tensor: Tensor) -> memoryview:
    if not tensor.numel():
        return memoryview(b"")  # it may have a stride of zero, which cannot be viewed as bytes
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def write_tensor_file(path: Path, header: Header, tensors: Mapping[str, Tensor]) -> None:
    """The file appears whole or not at all."""
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    text = header.model_dump_json()
    metadata = {"type": header.TYPE, "format": str(header.FORMAT), "header": text, "crc32": _checksum(text, stored)}
    partial = path.with_suffix(".partial")
    try:
        partial.write_bytes(save(stored, metadata))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_tensor_file(path: Path, kind: type[H]) -> tuple[H, dict[str, Tensor]]:
    """The tensors map the file. Raises `BadInputError` with the cause."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("type") != kind.TYPE:
                raise BadInputError(f"{path} is not a {kind.TYPE} file.")
            if (version := metadata.get("format")) != str(kind.FORMAT):
                raise BadInputError(f"{path} has format {version}, and this release reads format {kind.FORMAT}.")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no mapping)
    except (SafetensorError, OSError) as error:
        raise BadInputError(f"{path} cannot be read as a safetensors file: {error}.") from None
    text = metadata.get("header", "")
    if metadata.get("crc32") != _checksum(text, tensors):
        raise BadInputError(f"{path} is damaged: its checksum is wrong.")
    try:
        return kind.model_validate_json(text), tensors
    except ValidationError as error:
        problem = error.errors()[0]
        raise BadInputError(f"{path} has a bad header: {json.dumps(problem['loc'])}: {problem['msg']}.") from None


def _checksum(header: str, tensors: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(header.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(tensor_bytes(tensors[name]), crc)
    return f"{crc:08x}"
