"""SigLIP and the resampler (SPEC 4.2 and 4.3)."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from duplex_model.minicpmo.config import VisionConfig
from duplex_model.minicpmo.nn.weights import EncoderLayer, LayerNorm, Linear, Weights, load_attention

_RESAMPLER_HEAD_SIZE = 128


def _attention(queries: Tensor, keys: Tensor, values: Tensor, heads: int, bias: Tensor) -> Tensor:
    queries, keys, values = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (queries, keys, values))
    return functional.scaled_dot_product_attention(queries, keys, values, bias).transpose(1, 2).flatten(2)


def _layer(weights: Weights, config: VisionConfig) -> EncoderLayer:
    return EncoderLayer(
        LayerNorm(weights["layer_norm1"], config.width, config.eps),
        *load_attention(weights["self_attn"], config.width, key_bias=True),
        LayerNorm(weights["layer_norm2"], config.width, config.eps),
        Linear.load(weights["mlp.fc1"], config.width, config.mlp_width),
        Linear.load(weights["mlp.fc2"], config.mlp_width, config.width),
        gelu="tanh",
    )


class _Resampler:
    def __init__(self, weights: Weights, config: VisionConfig, width: int) -> None:
        self._heads = width // _RESAMPLER_HEAD_SIZE
        self._project = Linear.load(weights["kv_proj"], config.width, width, bias=False)
        self._norm = LayerNorm(weights["ln_kv"], width, 1e-6)
        stacked = weights["attn"].take("in_proj_weight", 3 * width, width)
        to_query, self._to_key, self._to_value = map(
            Linear, stacked.chunk(3), weights["attn"].take("in_proj_bias", 3 * width).chunk(3)
        )
        self._queries = to_query(LayerNorm(weights["ln_q"], width, 1e-6)(weights.take("query", config.queries, width)))
        self._out = Linear.load(weights["attn.out_proj"], width, width)
        self._out_norm = LayerNorm(weights["ln_post"], width, 1e-6)
        self._final = weights.take("proj", width, width)
        self._frequencies = 10_000 ** (-torch.arange(width // 4, device=weights.device) / (width // 4))

    def __call__(self, patches: Tensor, places: Tensor, bias: Tensor) -> Tensor:
        y = self._norm(self._project(patches))
        angles = places[..., None] * self._frequencies
        code = torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(2).to(y.dtype)
        queries = self._queries.expand(len(y), -1, -1)
        attended = _attention(queries, self._to_key(y + code), self._to_value(y), self._heads, bias)
        return self._out_norm(self._out(attended)) @ self._final


class VisionEncoder:
    def __init__(self, weights: Weights, config: VisionConfig, llm_width: int) -> None:
        encoder, side = weights["vpm"], config.patch_pixels
        patch = encoder["embeddings.patch_embedding"]
        self.config = config
        self._patch = Linear(
            patch.take("weight", config.width, 3, side, side).permute(0, 2, 3, 1).flatten(1),
            patch.take("bias", config.width),
        )
        self._table = encoder["embeddings.position_embedding"].take("weight", config.table_side**2, config.width)
        self._layers = [_layer(encoder[f"encoder.layers.{i}"], config) for i in range(config.layers)]
        self._norm = LayerNorm(encoder["post_layernorm"], config.width, config.eps)
        self._resampler = _Resampler(weights["resampler"], config, llm_width)
        self._mean, self._deviation = torch.tensor([config.mean, config.deviation], device=weights.device)

    def normalise(self, pixels: Tensor) -> Tensor:
        """From bytes, with the colours on the last axis."""
        return pixels.div(255).sub(self._mean).div(self._deviation)

    def __call__(self, patches: Tensor, table_rows: Tensor, places: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the encoder's states [pieces, patches, width] and the embeddings [pieces, queries, LLM width].

        Of `patches` [pieces, patches, pixels, 3], a piece's first `counts` are real. `table_rows` gives each its
        position embedding, and `places` its (column, row).
        """
        x = self._patch(self.normalise(patches).flatten(2).to(self._table.dtype)) + self._table[table_rows]
        real = torch.arange(x.shape[1], device=x.device) < counts[:, None, None, None]
        bias = torch.where(real, 0, -torch.inf).to(x.dtype)
        for layer in self._layers:
            x = layer(x, partial(self._attend, bias))
        states = self._norm(x)
        return states, self._resampler(states, places, bias)

    def _attend(self, bias: Tensor, qkv: Tensor) -> Tensor:
        queries, keys, values = qkv.chunk(3, dim=-1)
        return _attention(queries, keys, values, self.config.heads, bias)
