"""Opens and checks Token2Wav's files."""

from dataclasses import dataclass
from pathlib import Path

import torch

from duplex_model.minicpmo.files import FULL_SIZE, require
from duplex_model.minicpmo.loading.checkpoint import Tensors, TorchFile
from duplex_model.minicpmo.loading.random_weights import RandomTensors, random_frontend
from duplex_model.minicpmo.nn.token2wav.config import Token2WavConfig
from duplex_model.minicpmo.nn.token2wav.model import Token2Wav
from duplex_model.minicpmo.nn.weights import Manifest, Weights
from duplex_model.minicpmo.processing.voice_prompt import Frontend, VoiceFrontend

_META = torch.device("meta")


@dataclass(frozen=True)
class Token2WavFiles:
    config: Token2WavConfig
    flow: Tensors
    hift: Tensors
    frontend: Frontend

    @classmethod
    def open(cls, folder: Path, random: RandomTensors | None) -> "Token2WavFiles":
        if random:
            own = folder / "flow.yaml"
            config = Token2WavConfig.read(own if own.is_file() else FULL_SIZE / "flow.yaml")
            return cls(config, random, random, random_frontend(config.vocab_size, config.speaker_size))
        flow, hift = TorchFile(folder / "flow.pt"), TorchFile(folder / "hift.pt")
        config = Token2WavConfig.read(require(folder / "flow.yaml"), hift.shapes)
        return cls(config, flow, hift, VoiceFrontend(folder, config.speaker_size))

    def check(self) -> int:
        """Checks the tensors' names and shapes, and returns the number of parameters."""
        flow, hift = Manifest(), Manifest()
        Token2Wav(Weights(flow, _META, torch.float32), Weights(hift, _META, torch.float32), self.config, steps=1)
        self.flow.check(flow)
        self.hift.check(hift)
        return flow.parameters + hift.parameters
