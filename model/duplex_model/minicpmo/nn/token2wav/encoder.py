"""The flow model's encoder: speech codes to mu, the mel's first guess (SPEC 8.3)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from duplex_model.minicpmo.kernels.token2wav import token2wav_kernels_for
from duplex_model.minicpmo.kernels.token2wav.plain import History, causal_windows, saturate
from duplex_model.minicpmo.nn.token2wav.config import (
    CODE_FRAMES,
    LOOKAHEAD_CODES,
    MAX_CACHED_FRAMES,
    MAX_CALL_CODES,
    Token2WavConfig,
)
from duplex_model.minicpmo.nn.token2wav.layers import (
    Carry,
    finite_rows,
    load_norm,
    load_window_product,
    windows,
    zero_padding,
)
from duplex_model.minicpmo.nn.weights import LayerNorm, Linear, Weights

_ALIGNMENT = 8  # tensor cores want widths that are multiples of this
_REACH = MAX_CACHED_FRAMES + MAX_CALL_CODES * CODE_FRAMES
"""No key is further than this from its query."""


@dataclass(frozen=True)
class Context:
    """The keys that a stack of blocks sees, as a dense table.

    A row's cached keys end, and its new ones begin, at the same column as in every other row. The distance
    from a query to a column is then the same throughout the batch.
    """

    cache: Tensor  # [blocks, slots, 2 (key, value), heads, head size]
    slots: Tensor  # [batch, room for cached keys + time]; a hidden column names some slot with finite values
    mask: Tensor  # as `slots`: 0 for a key and minus infinity for a hidden column
    writes: Tensor  # [batch, time]: the slot that takes each new key and value


class _Block:
    def __init__(self, weights: Weights, config: Token2WavConfig, distances: Tensor) -> None:
        width, self._heads = config.encoder_width, config.encoder_heads
        size = width // self._heads
        attention = weights["self_attn"]
        exact = attention.to(torch.float32)
        query = Linear.load(attention["linear_q"], width, width)
        assert query.bias is not None
        for_keys, for_distances = (
            Linear(query.weight, query.bias + attention.take(name, self._heads, size).flatten())
            for name in ("pos_bias_u", "pos_bias_v")
        )
        self._project = Linear.stack(
            for_keys,
            for_distances,
            Linear.load(attention["linear_k"], width, width, bias=config.encoder_key_bias),
            Linear.load(attention["linear_v"], width, width),
        )
        relative = Linear.load(exact["linear_pos"], width, width, bias=False)(distances) / math.sqrt(size)
        self._relative = relative.view(-1, self._heads, size).transpose(0, 1).to(weights.dtype).contiguous()
        self._out = Linear.load(attention["linear_out"], width, width)
        self._up = Linear.load(weights["feed_forward.w_1"], width, config.encoder_mlp_width)
        self._down = Linear.load(weights["feed_forward.w_2"], config.encoder_mlp_width, width)
        self.attention_norm = load_norm(weights["norm_mha"], width, 1e-12)
        self.mlp_norm = load_norm(weights["norm_ff"], width, 1e-12)

    def attend(self, x: Tensor, cache: Tensor, context: Context, mask: Tensor) -> Tensor:
        batch, time, width = x.shape
        projected = self._project(x).view(batch, time, 4, self._heads, -1)
        cache[context.writes] = saturate(projected[:, :, 2:], cache.dtype)
        keys, values = cache[context.slots].to(x.dtype).permute(2, 0, 3, 1, 4)
        scores = self._score_distances(projected[:, :, 1], keys.shape[2])
        bias = torch.add(scores, mask, out=scores.new_empty(scores.shape))  # or it would have the scores' strides
        attended = functional.scaled_dot_product_attention(projected[:, :, 0].transpose(1, 2), keys, values, bias)
        return self._out(attended.transpose(1, 2).reshape(batch, time, width))

    def _score_distances(self, queries: Tensor, keys: int) -> Tensor:
        """[batch, time, heads, head size] -> [batch, heads, time, keys]."""
        batch, time, heads, _ = queries.shape
        span = -(-(keys + time - 1) // _ALIGNMENT) * _ALIGNMENT
        relative = self._relative[:, _REACH - (keys - 1) :][:, :span]  # distances from keys - 1 downwards
        scores = torch.bmm(queries.flatten(0, 1).transpose(0, 1), relative.transpose(1, 2))
        # Query i finds key j in column (time - 1 - i) + j, so each row starts one column before the last.
        strides = (time * span, batch * time * span, span - 1, 1)
        return scores.as_strided((batch, heads, time, keys), strides, time - 1)

    def mlp(self, x: Tensor) -> Tensor:
        return self._down(functional.silu(self._up(x)))


class _Embedding:
    def __init__(self, weights: Weights, width: int) -> None:
        self._linear = Linear.load(weights["out.0"], width, width)
        self._norm = LayerNorm(weights["out.1"], width)
        self._scale = math.sqrt(width)

    def __call__(self, x: Tensor) -> Tensor:
        return self._norm(self._linear(x)) * self._scale


def _encode_distances(width: int) -> Tensor:
    """[2 * _REACH, width], from the furthest past to the furthest future."""
    rates = torch.exp(torch.arange(0, width, 2) * (-math.log(10000) / width))
    angles = torch.arange(_REACH, -_REACH, -1)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


class Encoder:
    def __init__(self, flow: Weights, config: Token2WavConfig) -> None:
        width, weights = config.encoder_width, flow["encoder"]
        distances = _encode_distances(width).to(flow.device)
        self._kernels = token2wav_kernels_for(flow.device)
        self._codes = flow.take("input_embedding.weight", config.vocab_size, width)
        self._embed = _Embedding(weights["embed"], width)
        self._look_ahead = load_window_product(weights["pre_lookahead_layer.conv1"], width, LOOKAHEAD_CODES + 1)
        self._look_back = load_window_product(weights["pre_lookahead_layer.conv2"], width, 3)
        self._blocks = [
            _Block(weights[f"encoders.{index}"], config, distances) for index in range(config.encoder_blocks)
        ]
        self._upsample = load_window_product(weights["up_layer.conv"], width, 2 * CODE_FRAMES + 1)
        self._up_embed = _Embedding(weights["up_embed"], width)
        self._up_blocks = [
            _Block(weights[f"up_encoders.{index}"], config, distances) for index in range(config.up_encoder_blocks)
        ]
        self._norm = load_norm(weights["after_norm"], width)
        self._out = Linear.load(flow["encoder_proj"], width, config.mel_bins)

    def __call__(
        self,
        codes: Tensor,
        given: Tensor,
        frames: Tensor,
        contexts: tuple[Context, Context],
        old: Carry,
        new: Carry,
    ) -> tuple[Tensor, Tensor]:
        """Returns mu [batch, 2 * time, mel bins], and which rows stored only finite keys.

        Of `codes` [batch, time + 3] each row has `given`. Those that do not yield `frames` are look-ahead; a
        final call looks ahead into zeros.
        """
        spoken = frames // CODE_FRAMES
        x = zero_padding(self._embed(self._codes[codes]), given)
        ahead = functional.leaky_relu(self._look_ahead(windows(x, LOOKAHEAD_CODES + 1)))
        update = self._look_back(causal_windows(ahead, History(old.lookahead, new.lookahead, spoken)))
        stream = x[:, :-LOOKAHEAD_CODES].to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        update = self._run(self._blocks, stream, update, contexts[0])

        x = (stream + update).to(x.dtype)[:, :, None].expand(-1, -1, CODE_FRAMES, -1).flatten(1, 2)
        x = self._up_embed(self._upsample(causal_windows(x, History(old.upsampler, new.upsampler, frames))))
        stream = torch.zeros_like(x, dtype=torch.float32)
        update = self._run(self._up_blocks, stream, x, contexts[1])
        mu = self._out(self._kernels.add_norm(stream, update, None, self._norm))
        return mu, _stored_finite(contexts[0], spoken) & _stored_finite(contexts[1], frames)

    def _run(self, blocks: list[_Block], stream: Tensor, update: Tensor, context: Context) -> Tensor:
        """Adds to the fp32 `stream` in place. The next norm adds each update, so the last is returned."""
        mask = context.mask.to(update.dtype)[:, None, None]
        for block, cache in zip(blocks, context.cache, strict=True):
            x = self._kernels.add_norm(stream, update, None, block.attention_norm)
            update = block.attend(x, cache, context, mask)
            update = block.mlp(self._kernels.add_norm(stream, update, None, block.mlp_norm))
        return update


def _stored_finite(context: Context, lengths: Tensor) -> Tensor:
    """An infinite key can score minus infinity with all its own call's queries, and spoil a later call."""
    return finite_rows(context.cache[:, context.writes, 0].movedim(0, 2), lengths)
