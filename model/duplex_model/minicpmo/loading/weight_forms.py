"""Chooses the form of the LLM's weights: the one asked for, or the least rounded one with which a call fits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch

from duplex_model.errors import StartupError
from duplex_model.minicpmo.config import ModelConfig
from duplex_model.minicpmo.loading import quantisation
from duplex_model.minicpmo.loading.checkpoint import Tensors
from duplex_model.minicpmo.nn.networks import Networks
from duplex_model.minicpmo.nn.weights import Manifest, Shape, Weights
from duplex_model.minicpmo.options import ModelOptions

_META = torch.device("meta")


@dataclass(frozen=True)
class WeightForm:
    flag: str  # as --quantize has it
    name: str  # the same, or "awq" for a checkpoint's own
    networks: Callable[[Weights], Networks]
    parameters: int
    device_bytes: int  # of all the networks


@dataclass(frozen=True)
class WeightForms:
    options: ModelOptions
    config: ModelConfig
    tensors: Tensors
    shapes: Mapping[str, Shape]  # the checkpoint's, and empty for random weights
    device: torch.device
    dtype: torch.dtype

    def select(self, flag: str) -> WeightForm:
        """Also checks the tensors against it."""
        options, manifest = self.options, Manifest()
        name, rounding = quantisation.choose(flag, self.shapes, self.config, fp8_cache=options.kv_cache == "fp8")
        build = partial(Networks, config=self.config, speech=options.speech, rounding=rounding)
        networks = build(Weights(manifest, _META, self.dtype))
        self.tensors.check(manifest, networks.unused)
        other_bytes = (manifest.parameters - quantisation.matrix_values(manifest)) * self.dtype.itemsize
        host_bytes = networks.host_bytes if self.device.type == "cuda" else 0
        return WeightForm(flag, name, build, manifest.parameters, networks.llm.matrix_bytes + other_bytes - host_bytes)

    def round_until_it_fits(self, form: WeightForm, check: Callable[[WeightForm], None]) -> tuple[WeightForm, str]:
        """`check` raises `StartupError` for a form that does not fit. Also returns the reason for any rounding."""
        flags, reason = iter(quantisation.smaller_forms(self.shapes, self.config)), ""
        while True:
            try:
                check(form)
            except StartupError as error:
                reason = reason or f"Without it, {error.cause[0].lower()}{error.cause[1:]}"
                if (flag := next(flags, None)) is None:
                    raise StartupError(f"{error.cause} That is with --quantize {form.flag}.", error.fix) from None
                form = self.select(flag)
            else:
                return form, reason
