"""Chooses how the LLM's matrices are loaded: as they are, quantised while loading, or from AWQ's packed tensors."""

import math
import re
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from duplex_model.errors import StartupError
from duplex_model.minicpmo.config import QUANTISED_FIX, ModelConfig
from duplex_model.minicpmo.kernels.matrix import LEAST_GROUP, Matrix, Quantised, quantise
from duplex_model.minicpmo.nn.decoder import Rounding, load_plain
from duplex_model.minicpmo.nn.weights import Shape, Weights

_MATRIX = re.compile(r"llm\.(model\.layers\.\d+\.\w+\.\w+_proj|lm_head)\.")
_FIRST = "llm.model.layers.0.self_attn.q_proj"
_AWQ_NIBBLES = 0, 4, 1, 5, 2, 6, 3, 7  # of the eight outputs in an int32


def smaller_forms(shapes: Mapping[str, Shape], model: ModelConfig) -> list[str]:
    """What `--quantize` can do with this checkpoint, from the least harmful to the most."""
    if _input_divisor(model) % LEAST_GROUP:
        return []
    return ["int4"] if model.awq or f"{_FIRST}.qweight" in shapes else ["fp8", "int4"]


def choose(asked: str, shapes: Mapping[str, Shape], model: ModelConfig, *, fp8_cache: bool) -> tuple[str, Rounding]:
    """The form's name, and its loaders. `shapes` are the checkpoint's, and empty for random weights.

    The head's errors reach the logits directly, so it gets 8 bits also beside 4-bit projections.
    """
    rounding = partial(
        Rounding, head=load_plain if asked == "none" else partial(_load_quantising, "fp8"), fp8_cache=fp8_cache
    )
    config, asked = model.llm, "int4" if model.awq and not shapes else asked
    inputs = _input_divisor(model)
    if f"{_FIRST}.g_idx" in shapes:
        raise StartupError("This is a GPTQ checkpoint, which is not supported.", QUANTISED_FIX)
    if f"{_FIRST}.qweight" in shapes:
        if asked == "fp8":
            raise StartupError("This checkpoint has 4-bit weights already.", "Leave out --quantize fp8.")
        group = config.width // max(1, shapes.get(f"{_FIRST}.scales", (1,))[0])
        if group < LEAST_GROUP or group & (group - 1) or inputs % group:
            raise StartupError(f"This checkpoint's weights are quantised in groups of {group}.", QUANTISED_FIX)
        return "awq", rounding(partial(_load_awq, group))
    if asked == "none":
        return asked, rounding(load_plain)
    if inputs % LEAST_GROUP:
        raise StartupError(f"This LLM's widths are not multiples of {LEAST_GROUP}.", "Leave out --quantize.")
    return asked, rounding(partial(_load_quantising, asked))


def matrix_values(shapes: Mapping[str, Shape]) -> int:
    return sum(math.prod(shape) for name, shape in shapes.items() if _MATRIX.match(name))


def _input_divisor(model: ModelConfig) -> int:
    return math.gcd(model.llm.width, model.llm.mlp_width, model.llm.heads * model.llm.head_size)


def _load_quantising(form: str, weights: Weights, outputs: int, inputs: int) -> Matrix:
    return quantise(weights.take("weight", outputs, inputs), form)


def _load_awq(group: int, weights: Weights, outputs: int, inputs: int) -> Matrix:
    def unpacked(name: str, rows: int) -> Tensor:
        packed = weights.to(torch.int32).take(name, rows, outputs // 8)
        shifts = 4 * packed.new_tensor(_AWQ_NIBBLES)
        return (packed[..., None] >> shifts & 15).flatten(1).T

    scales = weights.to(torch.float16).take("scales", inputs // group, outputs).T
    return Quantised.of_int4(unpacked("qweight", inputs), scales, unpacked("qzeros", inputs // group))
