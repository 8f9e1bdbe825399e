"""The Whisper encoder and its projection, one block of at most a second at a time (SPEC 3.2)."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from duplex_model.minicpmo.config import POSITIONS_PER_UNIT, AudioConfig
from duplex_model.minicpmo.kernels import kernels_for
from duplex_model.minicpmo.kernels.layout import Layout
from duplex_model.minicpmo.nn.cache_scales import scale_encoder_layer
from duplex_model.minicpmo.nn.mel import LogEnergies
from duplex_model.minicpmo.nn.weights import EncoderLayer, LayerNorm, Linear, Weights, load_attention
from duplex_model.minicpmo.processing.mel import UNIT_FRAMES

BLOCK_POSITIONS = POSITIONS_PER_UNIT + 2
"""With both overlaps, which only streamed half-duplex keeps."""


class StreamMel:
    """`MelStream.advance` for a batch. On the host it would be a quarter of a unit's Python."""

    def __init__(self, bins: int, device: torch.device) -> None:
        self._log_energies = LogEnergies(bins, device, torch.float64)

    def __call__(self, samples: Tensor, frames: Tensor, earlier_peaks: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the blocks, zero past their `frames`, and their peaks. An earlier peak of NaN fixes the floor."""
        logs = self._log_energies(samples)[:, :-1]
        to_end = frames[:, None] - torch.arange(logs.shape[1], device=logs.device)
        loudest = logs.amax(2).masked_fill((to_end < 0) | (to_end > UNIT_FRAMES), -torch.inf)
        floors = torch.where(earlier_peaks.isnan(), -torch.inf, torch.maximum(earlier_peaks, loudest.amax(1)) - 8)
        mel = ((torch.maximum(logs, floors[:, None, None]) + 4) / 4).masked_fill(to_end[..., None] <= 0, 0)
        return mel[:, :-1], loudest.masked_fill(to_end == 0, -torch.inf).amax(1)


class _Convolution:
    """Kernel 3 with zero padding, as a product on [batch, frames, channels], then GELU."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, stride: int) -> None:
        self._product = Linear(weights.take("weight", outputs, inputs, 3).flatten(1), weights.take("bias", outputs))
        self._stride = stride

    def __call__(self, x: Tensor) -> Tensor:
        return functional.gelu(self._product(functional.pad(x, (0, 0, 1, 1)).unfold(1, 3, self._stride).flatten(2)))


def _layer(weights: Weights, config: AudioConfig) -> EncoderLayer:
    return EncoderLayer(
        LayerNorm(weights["self_attn_layer_norm"], config.width),
        *load_attention(weights["self_attn"], config.width, key_bias=False),
        LayerNorm(weights["final_layer_norm"], config.width),
        Linear.load(weights["fc1"], config.width, config.mlp_width),
        Linear.load(weights["fc2"], config.mlp_width, config.width),
        gelu="none",
    )


class AudioEncoder:
    def __init__(self, weights: Weights, config: AudioConfig, llm_width: int, *, fp8_cache: bool = False) -> None:
        encoder, projection = weights["apm"], weights["audio_projection_layer"]
        self.config = config
        self._kernels = kernels_for(weights.device)
        self._conv1 = _Convolution(encoder["conv1"], config.mel_bins, config.width, stride=1)
        self._conv2 = _Convolution(encoder["conv2"], config.width, config.width, stride=2)
        self._positions = encoder["embed_positions"].take("weight", config.positions, config.width)
        layers = (_layer(encoder[f"layers.{i}"], config) for i in range(config.layers))
        self._layers = [scale_encoder_layer(layer) if fp8_cache else layer for layer in layers]
        self._norm = LayerNorm(encoder["layer_norm"], config.width)
        self._project_in = Linear.load(projection["linear1"], config.width, llm_width)
        self._project_out = Linear.load(projection["linear2"], llm_width, llm_width)

    def __call__(
        self, mel: Tensor, frames: Tensor, cached: Tensor, overlap: Tensor, caches: Tensor, layout: Layout
    ) -> tuple[Tensor, Tensor]:
        """Returns the encoder's states [batch, 52, width] and the embeddings [batch, 50 / pool step, LLM width].

        Of `mel` [batch, 104, bins], a row's first `frames` are real and the rest zero. Its first `overlap` positions
        (0 or 1) are left out, and `cached` positions come before the others.
        """
        device = mel.device
        real = torch.arange(mel.shape[1], device=device) < frames[:, None]
        x = self._conv2(self._conv1(mel.to(self._positions.dtype)) * real[..., None])
        x = torch.where(overlap[:, None, None] > 0, x.roll(-1, 1), x)
        positions = cached[:, None] + torch.arange(BLOCK_POSITIONS, device=device)
        x = (x + self._positions[positions.clamp(max=self.config.positions - 1)]).flatten(0, 1)
        for layer, cache in zip(self._layers, caches, strict=True):
            x = layer(x, partial(self._attend, cache, layout))
        states = self._norm(x).view(len(mel), BLOCK_POSITIONS, -1)
        # The last projection is linear, so pooling before it gives the same for a fifth of the work.
        projected = functional.relu(self._project_in(states))[:, :POSITIONS_PER_UNIT]
        pooled = projected.unflatten(1, (-1, self.config.pool_step)).mean(2)
        return states, self._project_out(pooled)

    def _attend(self, cache: Tensor, layout: Layout, qkv: Tensor) -> Tensor:
        qkv = qkv.view(len(qkv), 3, self.config.heads, -1)
        cache[layout.writes] = qkv[:, 1:].to(cache.dtype)
        return self._kernels.attend(qkv[:, 0], cache, layout).flatten(1)
