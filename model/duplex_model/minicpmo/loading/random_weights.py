"""What `random_weights` loads in place of a checkpoint: tensors, a tokenizer and a voice front end."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.minicpmo.files import FULL_SIZE, read_json
from duplex_model.minicpmo.nn.weights import Shape
from duplex_model.minicpmo.processing.tokenizer import BYTE_OF
from duplex_model.minicpmo.processing.voice_prompt import CODES_PER_SECOND, Frontend, VoicePrompt, prompt_mel
from duplex_model.speech.mel import HOP_SAMPLES


@dataclass(frozen=True)
class RandomTensors:
    """Scaled so that activations stay near unit size, and the same for the same name."""

    device: torch.device

    def __call__(self, name: str, shape: Shape) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        normal = torch.randn(shape, generator=generator, device=self.device)
        if name.endswith("bias"):
            return normal.mul_(0.1)
        if name.endswith("original0"):
            return normal.mul_(0.05).add_(0.5)
        if len(shape) == 1:
            return normal.mul_(0.1).add_(1)
        return normal.div_(math.sqrt(math.prod(shape[1:])))

    def check(self, expected: Mapping[str, Shape], unused: tuple[str, ...] = ()) -> None:
        """Any shape can be made."""


def stand_in_files() -> dict[str, dict[str, Any]]:
    """The released control tokens, and one token for each byte of text: enough for random weights."""
    added = read_json(FULL_SIZE / "special_tokens.json")["added_tokens"]
    specials = [name for name, token in added.items() if token["special"]]
    return {
        "tokenizer.json": {
            "added_tokens": [{"content": name, **token} for name, token in added.items()],
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
            "model": {"type": "BPE", "vocab": BYTE_OF, "merges": []},
        },
        "tokenizer_config.json": {"bad_token_ids": [], "additional_special_tokens": specials},
    }


def random_frontend(vocab_size: int, speaker_size: int) -> Frontend:
    """For random weights: the real mel, with codes and a speaker vector drawn from a checksum of the clip."""

    def frontend(samples: Samples) -> VoicePrompt:
        rng = np.random.default_rng(zlib.crc32(samples.tobytes()))
        frames_per_code = INPUT_RATE // HOP_SAMPLES // CODES_PER_SECOND
        count = -(-(len(samples) // HOP_SAMPLES) // frames_per_code)  # the tokenizer's strides round up
        codes = rng.integers(vocab_size, size=count, dtype=np.int64)
        return VoicePrompt(codes, prompt_mel(samples, count), rng.standard_normal(speaker_size, dtype=np.float32))

    return frontend
