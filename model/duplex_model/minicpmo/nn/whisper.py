"""Whisper for the server's recogniser, on ragged batches. It shares only kernels and the mel with MiniCPM-o."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from duplex_model.minicpmo.kernels import kernels_for
from duplex_model.minicpmo.kernels.layout import Layout
from duplex_model.minicpmo.nn.mel import LogEnergies
from duplex_model.speech.mel import HOP_SAMPLES, WINDOW_SAMPLES
from duplex_model.speech.whisper_files import Array

POSITION_SAMPLES = 2 * HOP_SAMPLES
_ALIGNMENT = 64  # a product with an odd number of outputs cannot use the fast kernels


def page_shape(variables: Mapping[str, Array]) -> tuple[int, int, int, int]:
    """What the decoder keeps of one position: [layers, 2 (key, value), heads, head size]."""
    heads = int(variables["decoder/num_heads"])
    return _layers(variables, "decoder"), 2, heads, variables["decoder/embeddings/weight"].shape[1] // heads


def _layers(variables: Mapping[str, Array], side: str) -> int:
    return sum(name.startswith(side) and name.endswith("ffn/linear_0/bias") for name in variables)


class WhisperNetwork:
    """`caches` are [layers, slots, 2, heads, head size], and hold both the audio's keys and the text's."""

    def __init__(self, variables: Mapping[str, Array], device: torch.device, dtype: torch.dtype) -> None:
        """`variables` are those of the CPU recogniser's file, so both have the same 8-bit weights."""
        self._kernels, self._heads = kernels_for(device), page_shape(variables)[2]
        self._encoder_layers, self._weights = _layers(variables, "encoder"), {}
        for name, value in variables.items():
            if value.ndim and not name.endswith("_scale"):
                weight = torch.tensor(value).float()  # on the host, or the GPU would keep fragments of these copies
                if (scales := variables.get(f"{name}_scale")) is not None:
                    weight = weight.flatten(1).div_(torch.tensor(scales)[:, None])
                if name in ("decoder/embeddings/weight", "decoder/projection/weight"):
                    weight = functional.pad(weight, (0, 0, 0, -len(weight) % _ALIGNMENT))
                self._weights[name] = weight.to(dtype).to(device)
        self._embeddings = self._weights["decoder/embeddings/weight"]
        self._projection = self._weights.get("decoder/projection/weight", self._embeddings)
        self.logits = len(self._projection)  # those beyond the vocabulary are padding

        self._log_energies = LogEnergies(variables["encoder/conv1/weight"].shape[1], device, torch.float32)

    def encode(self, samples: Tensor, clips: Tensor, positions: Tensor, caches: Tensor, layout: Layout) -> None:
        """Stores the keys and values that the decoder attends to.

        A row of `samples` is one position. `clips` numbers each row's clip from 1, and a row of 0 follows each clip.
        """
        clips = clips[:, None].expand(-1, 2).flatten()  # for each frame
        x, inside = self.log_mel(samples, clips).to(caches.dtype), (clips > 0)[:, None]
        for name, stride in (("encoder/conv1", 1), ("encoder/conv2", 2)):
            windows = functional.pad(x * inside, (0, 0, 1, 1)).unfold(0, 3, stride)
            x = functional.gelu(self._linear(name, windows.flatten(1)))
        x = x + self._weights["encoder/position_encodings/encodings"][positions]
        for index in range(self._encoder_layers):  # its keys borrow the slots that are filled below
            x = self._mlp(f"encoder/layer_{index}", self._attend_self(f"encoder/layer_{index}", x, caches[0], layout))
        x = self._norm("encoder", x)
        for index, cache in enumerate(caches):
            pages = self._linear(f"decoder/layer_{index}/attention/linear_1", x)
            cache[layout.writes] = pages.view(len(x), 2, self._heads, -1)

    def log_mel(self, samples: Tensor, clips: Tensor) -> Tensor:
        """[frames, bins] in fp32, each clip with its own floor. `clips` has a number for each frame."""
        logs = self._log_energies(functional.pad(samples.flatten(), (0, WINDOW_SAMPLES - HOP_SAMPLES)))
        peaks = logs.new_full((len(logs),), -10).scatter_reduce_(0, clips, logs.amax(1), "amax")
        return (torch.maximum(logs, peaks[clips, None] - 8) + 4) / 4

    def decode(self, tokens: Tensor, positions: Tensor, caches: Tensor, text: Layout, audio: Layout) -> Tensor:
        """The states [rows, width] after `tokens` [rows]."""
        x = self._embeddings[tokens] + self._weights["decoder/position_encodings/encodings"][positions]
        for index, cache in enumerate(caches):
            layer = f"decoder/layer_{index}"
            x = self._attend_self(layer, x, cache, text)
            queries = self._linear(f"{layer}/attention/linear_0", self._norm(f"{layer}/attention", x))
            mixed = self._kernels.attend(queries.view(len(x), self._heads, -1), cache, audio)
            x = self._mlp(layer, x + self._linear(f"{layer}/attention/linear_2", mixed.flatten(1)))
        return x

    def log_probs(self, states: Tensor, mask: Tensor) -> Tensor:
        """`mask` [logits] is fp32: 0 for a token that may come next, and otherwise minus infinity."""
        return (functional.linear(self._norm("decoder", states), self._projection) + mask).log_softmax(-1)

    def _attend_self(self, layer: str, x: Tensor, cache: Tensor, layout: Layout) -> Tensor:
        name = f"{layer}/self_attention"
        qkv = self._linear(f"{name}/linear_0", self._norm(name, x)).view(len(x), 3, self._heads, -1)
        cache[layout.writes] = qkv[:, 1:]
        return x + self._linear(f"{name}/linear_1", self._kernels.attend(qkv[:, 0], cache, layout).flatten(1))

    def _mlp(self, layer: str, x: Tensor) -> Tensor:
        hidden = functional.gelu(self._linear(f"{layer}/ffn/linear_0", self._norm(f"{layer}/ffn", x)))
        return x + self._linear(f"{layer}/ffn/linear_1", hidden)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self._weights[f"{name}/weight"], self._weights[f"{name}/bias"])

    def _norm(self, name: str, x: Tensor) -> Tensor:
        gain, bias = (self._weights[f"{name}/layer_norm/{part}"] for part in ("gamma", "beta"))
        return functional.layer_norm(x, gain.shape, gain, bias)
