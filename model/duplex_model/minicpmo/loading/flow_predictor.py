"""The file that `--flow-predictor` names: a way to end Token2Wav's solver early, made for one flow model."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import torch
from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from duplex_model.errors import BadInputError, StartupError
from duplex_model.minicpmo.loading.tensor_file import Header, read_tensor_file, tensor_bytes
from duplex_model.minicpmo.nn.token2wav.config import Token2WavConfig
from duplex_model.minicpmo.nn.token2wav.model import Token2Wav
from duplex_model.minicpmo.nn.token2wav.predictor import Predictor
from duplex_model.minicpmo.nn.weights import Manifest, Source, Weights

WINNER_FILE = "winner.safetensors"
Method = Literal["predictor", "jump", "fewer_steps"]

_META = torch.device("meta")
_FIX = "Run `duplex-train flow` on this checkpoint, or leave out --flow-predictor."


class PredictorHeader(Header):
    TYPE = "duplex_flow_predictor"
    FORMAT = 1

    weights: str  # the flow model's `fingerprint`
    flow_steps: PositiveInt  # of the solver that it imitates
    evaluations: PositiveInt  # of the estimator, in their place
    method: Method  # only "predictor" has tensors
    layers: tuple[NonNegativeInt, ...]
    width: PositiveInt

    @model_validator(mode="after")
    def _skips_a_step(self) -> Self:
        if self.evaluations >= self.flow_steps:
            raise ValueError("evaluations must be fewer than flow_steps")
        return self

    def network(self, weights: Weights, config: Token2WavConfig) -> Predictor:
        return Predictor(weights, config, self.evaluations, self.layers, self.width)

    def manifest(self, config: Token2WavConfig) -> Manifest:
        manifest = Manifest()
        if self.method == "predictor":
            self.network(Weights(manifest, _META, torch.float32), config)
        return manifest


def fingerprint(config: Token2WavConfig, flow: Source) -> str:
    """A hash of the flow model's values, whichever file holds them. The vocoder does not affect the mel."""
    manifest = Manifest()
    Token2Wav(Weights(manifest, _META, torch.float32), Weights(Manifest(), _META, torch.float32), config, steps=1)
    digest = hashlib.sha256(json.dumps([config.guidance, config.encoder_heads]).encode())
    for name in sorted(manifest):  # the shapes give every other size
        digest.update(f"{name}{list(manifest[name])}".encode())
        digest.update(tensor_bytes(flow(name, manifest[name]).float()))
    return digest.hexdigest()


@dataclass(frozen=True)
class FlowPredictor:
    path: Path
    header: PredictorHeader
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, path: Path, flow_steps: int) -> "FlowPredictor":
        """`path` is a file, or a folder that `duplex-train flow` wrote."""
        path = path / WINNER_FILE if path.is_dir() else path
        if not path.is_file():
            raise StartupError(f"There is no flow predictor at {path}.", _FIX)
        try:
            header, tensors = read_tensor_file(path, PredictorHeader)
        except BadInputError as error:
            raise StartupError(str(error), _FIX) from None
        if header.flow_steps != flow_steps:
            raise StartupError(
                f"{path} stands in for {header.flow_steps} flow steps, and --flow-steps is {flow_steps}.",
                f"Pass --flow-steps {header.flow_steps}, or leave out --flow-predictor.",
            )
        return cls(path, header, {name: tensor.clone() for name, tensor in tensors.items()})

    @property
    def parameters(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors.values())

    def check(self, config: Token2WavConfig, flow: Source) -> None:
        header = self.header
        if header.weights != fingerprint(config, flow):
            raise StartupError(f"{self.path} was made for other Token2Wav weights than this checkpoint's.", _FIX)
        shapes = {name: tuple(tensor.shape) for name, tensor in self.tensors.items()}
        if shapes != header.manifest(config) or max(header.layers, default=0) >= config.estimator_blocks:
            raise StartupError(f"The tensors or layers in {self.path} do not fit the flow model.", _FIX)

    def token2wav(self, flow: Weights, hift: Weights, config: Token2WavConfig) -> Token2Wav:
        header = self.header
        if header.method == "fewer_steps":
            return Token2Wav(flow, hift, config, header.evaluations)
        own = Weights(lambda name, _: self.tensors[name], flow.device, flow.dtype)
        predictor = header.network(own, config) if header.method == "predictor" else None
        return Token2Wav(flow, hift, config, header.flow_steps, evaluations=header.evaluations, predictor=predictor)
