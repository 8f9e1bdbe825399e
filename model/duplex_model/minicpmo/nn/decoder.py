"""The transformer decoder, and the two models built on it: the LLM (SPEC 2) and the speech decoder (SPEC 7.1)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from duplex_model.minicpmo.config import DecoderConfig, SpeechConfig
from duplex_model.minicpmo.kernels import kernels_for
from duplex_model.minicpmo.kernels.layout import Layout
from duplex_model.minicpmo.kernels.matrix import Matrix, stack
from duplex_model.minicpmo.nn.cache_scales import scale_keys, scale_values
from duplex_model.minicpmo.nn.weights import HostTable, Linear, Weights

LoadMatrix = Callable[[Weights, int, int], Matrix]
"""Takes a projection's weights, its outputs and its inputs."""


def load_plain(weights: Weights, outputs: int, inputs: int) -> Matrix:
    return weights.take("weight", outputs, inputs)


@dataclass(frozen=True)
class Rounding:
    """How the LLM's matrices are loaded, and whether its cache and the audio encoder's will have 8 bits."""

    projections: LoadMatrix = load_plain
    head: LoadMatrix = load_plain
    fp8_cache: bool = False


UNROUNDED = Rounding()


class _Layer:
    def __init__(self, weights: Weights, config: DecoderConfig, rounding: Rounding) -> None:
        width, size, load = config.width, config.head_size, rounding.projections
        attention, mlp = weights["self_attn"], weights["mlp"]
        heads = {"q_proj": config.heads, "k_proj": config.key_heads, "v_proj": config.key_heads}
        self.attention_norm = weights["input_layernorm"].take("weight", width)
        queries, keys, values = (load(attention[name], count * size, width) for name, count in heads.items())
        self.head_norms = None
        if config.norm_heads:
            self.head_norms = torch.stack([attention[name].take("weight", size) for name in ("q_norm", "k_norm")])
        self.out = load(attention["o_proj"], width, config.heads * size)
        if rounding.fp8_cache:
            assert self.head_norms is not None
            self.head_norms = scale_keys(self.head_norms)
            values, self.out = scale_values(self.attention_norm, values, self.out)
        self.qkv = stack([queries, keys, values])
        self.mlp_norm = weights["post_attention_layernorm"].take("weight", width)
        self.gate_up = stack([load(mlp[name], config.mlp_width, width) for name in ("gate_proj", "up_proj")])
        self.down = load(mlp["down_proj"], width, config.mlp_width)


class Decoder:
    """A `streamed` decoder serves one pass. It loads each layer when the pass reaches it, and does not keep it."""

    def __init__(
        self, weights: Weights, config: DecoderConfig, rounding: Rounding = UNROUNDED, *, streamed: bool = False
    ) -> None:
        self.config = config
        self._kernels = kernels_for(weights.device)
        layers = (_Layer(weights[f"layers.{i}"], config, rounding) for i in range(config.layers))
        self._layers: Iterable[_Layer] = layers if streamed else list(layers)
        self._norm = weights["norm"].take("weight", config.width)
        pairs = torch.arange(0, config.head_size, 2, dtype=torch.float64, device=weights.device)
        self._frequencies = config.rope_theta ** (-pairs / config.head_size)

    @property
    def projection_bytes(self) -> int:
        return sum(each.nbytes for layer in self._layers for each in (layer.qkv, layer.out, layer.gate_up, layer.down))

    def rope(self, positions: Tensor) -> Tensor:
        """RoPE's cosines and sines, [..., head size]. The angles are fp64, as a call's positions never stop growing."""
        angles = positions.unsqueeze(-1) * self._frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=-1).float()

    def __call__(self, x: Tensor, rope: Tensor, caches: Tensor, layout: Layout) -> Tensor:
        """The hidden states of the embeddings `x` [rows, width], which are overwritten."""
        kernels, eps = self._kernels, self.config.eps
        for layer, cache in zip(self._layers, caches, strict=True):
            qkv = kernels.normed_product(x, layer.attention_norm, eps, layer.qkv, gated=False)
            qkv = qkv.view(len(x), -1, self.config.head_size)
            attended = kernels.self_attend(qkv, layer.head_norms, eps, rope, cache, layout)
            kernels.add_product(x, attended.flatten(1), layer.out)
            kernels.add_product(
                x, kernels.normed_product(x, layer.mlp_norm, eps, layer.gate_up, gated=True), layer.down
            )
        return kernels.rms_norm(x, self._norm, eps)


class LanguageModel:
    def __init__(
        self,
        weights: Weights,
        config: DecoderConfig,
        vocab_size: int,
        rounding: Rounding = UNROUNDED,
        *,
        streamed: bool = False,
    ) -> None:
        self._kernels = kernels_for(weights.device)
        # These two need the most temporary memory. They come first, so that the layers fill the blocks that it leaves.
        self.embeddings = HostTable(weights["model.embed_tokens"], vocab_size, config.width)
        self._head = rounding.head(weights["lm_head"], vocab_size, config.width)
        self.decoder = Decoder(weights["model"], config, rounding, streamed=streamed)

    @property
    def matrix_bytes(self) -> int:
        return self.decoder.projection_bytes + self._head.nbytes

    def head(self, hidden: Tensor) -> Tensor:
        """The logits of `hidden` [rows, width]."""
        return self._kernels.product(hidden, self._head)


class SpeechModel:
    def __init__(self, weights: Weights, config: SpeechConfig, llm_width: int) -> None:
        width = config.decoder.width
        self.config = config
        self.text_embeddings = HostTable(weights["emb_text"], config.text_tokens, width)
        self.code_embeddings = weights["emb_code.0"].take("weight", config.audio_tokens, width)
        self._project_in = Linear.load(weights["projector_semantic.linear1"], llm_width, width)
        self._project_out = Linear.load(weights["projector_semantic.linear2"], width, width)
        self.decoder = Decoder(weights["model"], config.decoder)
        self.head = Linear(weights["head_code.0"].take_normed(config.audio_tokens, width))

    def project(self, hidden: Tensor) -> Tensor:
        """What the language model's hidden state adds to a text token's embedding."""
        projected = self._project_out(functional.relu(self._project_in(hidden)))
        return functional.normalize(projected.float(), dim=-1).to(hidden.dtype)
