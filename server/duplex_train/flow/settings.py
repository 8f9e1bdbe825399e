"""What one run of `duplex-train flow` is asked to do. Importing this module does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from duplex_model.minicpmo.options import ModelOptions


@dataclass(frozen=True)
class Settings:
    model: ModelOptions
    out: Path
    texts: Path | None
    audio: Sequence[Path]
    voices: Sequence[Path]
    takes: int
    evaluations: int
    width: int
    updates: int
    calls: int | None
