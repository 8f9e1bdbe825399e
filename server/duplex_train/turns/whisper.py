"""Whisper's encoder as a backbone. Its lower layers are the tower, and the top third is the trunk."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import WhisperConfig
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from duplex_model import hub
from duplex_model.errors import StartupError
from duplex_model.minicpmo.files import read_json
from duplex_model.minicpmo.loading.checkpoint import Shards
from duplex_model.speech.turn_predictor import BINS, block_features
from duplex_model.speech.whisper_files import PATTERNS
from duplex_train.turns.backbone import Backbone, fingerprint
from duplex_train.turns.calls import Piece

_POOLED = 5  # positions to a token, which leaves ten a second
_MOST_PARAMETERS = 500_000_000  # an ONNX file holds 2 GB
_FIX = "Give --model a Whisper in Hugging Face format, from tiny to medium."

KeysAndValues = list[Tensor]


class Whisper(Backbone):
    kind, sees_video = "whisper", False

    def __init__(self, model: str, device: torch.device) -> None:
        super().__init__()
        folder = hub.download(model, PATTERNS)
        try:
            encoder = _load(folder)
        except StartupError as error:
            raise StartupError(error.cause, _FIX + hub.if_damaged(model)) from None
        encoder.to(device, torch.float32).requires_grad_(False)
        config = encoder.config
        split = config.encoder_layers * 2 // 3
        self.model, self.fingerprint = model, fingerprint(folder)
        self.device, self.dtype, self.width = device, torch.float32, config.d_model
        self.layers = range(split, config.encoder_layers + 1)
        self.conv1, self.conv2, self.positions = encoder.conv1, encoder.conv2, encoder.embed_positions
        self.lower, self.norm = nn.ModuleList(encoder.layers[:split]), encoder.layer_norm
        self.trunk = nn.ModuleList(encoder.layers[split:])
        self._heads = config.encoder_attention_heads
        # Every block has the same positions, so the trunk tells time by ALiBi's penalty on distance.
        self._slopes = 2 ** torch.linspace(-1, -8, self._heads, device=device)[:, None, None]

    def towers(self, pieces: Sequence[Piece]) -> list[Tensor]:
        features = np.stack([block_features(piece.samples) for piece in pieces])
        return list(self.tower(torch.from_numpy(features).to(self.device)))

    def tower(self, features: Tensor) -> Tensor:
        """[blocks, bins, frames] to [blocks, tokens, width]. A block attends only to itself."""
        x = functional.gelu(self.conv2(functional.gelu(self.conv1(features)))).transpose(1, 2)
        x = x + self.positions.weight[: x.shape[1]]
        for layer in self.lower:
            x = self._layer(layer, x, None, [])
        return functional.avg_pool1d(x.transpose(1, 2), _POOLED).transpose(1, 2)

    def read(self, x: Tensor, positions: Tensor, visible: Tensor) -> list[Tensor]:
        return self._read(x, positions[:, :, None] - positions[:, None], visible, [[] for _ in self.layers[1:]])

    def replay(self, parts: Sequence[Tensor]) -> Tensor:
        caches: list[KeysAndValues] = [[] for _ in self.layers[1:]]
        length = 0
        for part in parts:
            keys = torch.arange(length := length + len(part), device=self.device)
            distances = (keys[-len(part) :, None] - keys)[None]
            states = self._read(part[None], distances, distances >= 0, caches)
        return torch.stack([state[0, -1] for state in states])

    def _read(self, x: Tensor, distances: Tensor, visible: Tensor, caches: list[KeysAndValues]) -> list[Tensor]:
        bias = (-self._slopes * distances[:, None]).masked_fill(~visible[:, None], -torch.inf)
        states = [x]
        for layer, cache in zip(self.trunk.children(), caches, strict=True):
            states.append(self._layer(layer, states[-1], bias, cache))
        return [*states[:-1], self.norm(states[-1])]

    def _layer(self, layer: Any, x: Tensor, bias: Tensor | None, cache: KeysAndValues) -> Tensor:
        """The library's own encoder layer takes no KV cache. This adds to `cache`."""
        attention, normed = layer.self_attn, layer.self_attn_layer_norm(x)
        queries, *own = (
            project(normed).view(x.shape[0], -1, self._heads, self.width // self._heads).transpose(1, 2)
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        cache[:] = [torch.cat(pair, dim=2) for pair in zip(cache, own, strict=True)] if cache else own
        attended = functional.scaled_dot_product_attention(queries, cache[0], cache[1], bias)
        x = x + attention.out_proj(attended.transpose(1, 2).reshape(x.shape[0], -1, self.width))
        output: Tensor = x + layer.fc2(functional.gelu(layer.fc1(layer.final_layer_norm(x))))
        return output


def _load(folder: Path) -> Any:
    saved = read_json(folder / "config.json")
    if saved.get("model_type") != "whisper":
        raise StartupError(f"{folder} is not a Whisper model.", _FIX)
    with torch.device("meta"):
        encoder = WhisperEncoder(WhisperConfig.from_dict(saved))
    if encoder.config.num_mel_bins != BINS or encoder.num_parameters() > _MOST_PARAMETERS:
        raise StartupError(f"{folder} is too large a Whisper to serve as a turn model.", _FIX)
    shards = Shards(folder)
    prefix = "model.encoder." if "model.encoder.conv1.weight" in shards.shapes else "encoder."
    shapes = {name: tuple(tensor.shape) for name, tensor in encoder.state_dict().items()}
    shards.check({prefix + name: shape for name, shape in shapes.items()}, unused=("",))
    encoder.load_state_dict({name: shards(prefix + name, shape) for name, shape in shapes.items()}, assign=True)
    return encoder
