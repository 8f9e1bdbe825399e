"""How to load the model. Importing this module does not import torch."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

RELEASED_MODEL = "openbmb/MiniCPM-o-4_5"
MIN_WINDOW_TOKENS = 256
RELEASED_REVISION = "503e754207c94da6bb26850b4469f367c9ea3582"


@dataclass(frozen=True)
class ModelOptions:
    model: str = RELEASED_MODEL  # a folder, or a name on the Hugging Face hub
    device: str = "cuda"
    _: KW_ONLY
    speech: bool = True
    random_weights: bool = False  # sizes come from `model` if it is a folder, and are the released ones otherwise
    weights: str | None = None  # a file of fine-tuned tensors, which replace those of the same names
    max_calls: int | None = None  # None: as many as memory holds
    window_tokens: int = 4000  # the most context that a call keeps
    flow_steps: int = 5
    precision: Literal["auto", "fp32"] = "auto"  # auto: bf16 on a GPU, fp32 on a CPU
    token2wav_precision: Literal["auto", "fp32"] = "auto"  # auto: fp16 on a GPU, fp32 on a CPU
    kv_cache: Literal["auto", "fp8"] = "auto"  # of the language model; auto: as `precision`
    gpu_memory: float | None = None  # the most to take, in GiB; None: all that is free
    trace: bool = False  # keep every unit's intermediate tensors, for debugging

    def __post_init__(self) -> None:
        for name, least in {"max_calls": 1, "window_tokens": MIN_WINDOW_TOKENS, "flow_steps": 1}.items():
            if (value := getattr(self, name)) is not None and value < least:
                raise ValueError(f"{name} must be at least {least}, not {value}")
        if self.gpu_memory is not None and not 0 < self.gpu_memory < math.inf:
            raise ValueError(f"gpu_memory must be a positive number of GiB, not {self.gpu_memory}")
        for name, other in {"precision": "fp32", "token2wav_precision": "fp32", "kv_cache": "fp8"}.items():
            if (value := getattr(self, name)) not in ("auto", other):
                raise ValueError(f"{name} must be 'auto' or {other!r}, not {value!r}")
