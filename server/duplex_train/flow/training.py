"""Trains the predictor on captured chunks.

The steps that still run never see a later step's result, in this chunk or an earlier one. So a served predictor gets
exactly the inputs that were captured, and its errors do not build up along a turn.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from duplex_model.errors import BadInputError
from duplex_model.minicpmo.loading.flow_predictor import PredictorHeader
from duplex_model.minicpmo.loading.tensor_file import Header, read_tensor_file, write_tensor_file
from duplex_model.minicpmo.nn.token2wav.config import Token2WavConfig
from duplex_model.minicpmo.nn.token2wav.layers import padding_of
from duplex_model.minicpmo.nn.token2wav.predictor import Predictor
from duplex_model.minicpmo.nn.weights import Shape, Weights
from duplex_train.console import say, with_progress
from duplex_train.flow.capture import Capture
from duplex_train.flow.workspace import earlier

BATCH_CHUNKS = 16
SAVE_EVERY = 200
_PEAK_RATE, _WARM_UP_SHARE, _WEIGHT_DECAY = 1e-3, 0.05, 0.01
_ADAM_STATE = "step", "exp_avg", "exp_avg_sq"


class TrainingHeader(Header):
    TYPE = "duplex_flow_training"
    FORMAT = 1

    errors: tuple[float, ...]  # the mel error of each update so far


@dataclass(frozen=True)
class Batch:
    """Chunks as the solver hands them to the predictor, padded, in fp32."""

    samples: Tensor  # [batch, frames, evaluations + 1, mel bins]; the last is the jump's result
    conditions: Tensor
    hidden: Tensor
    keys: Tensor  # [batch, keys, layers, 2, branches * heads, head size]
    mel: Tensor
    frames: Tensor
    key_counts: Tensor
    layers: Sequence[int]

    @classmethod
    def gather(cls, chunks: Sequence[tuple[Capture, int]], guidance: float, device: torch.device) -> "Batch":
        header, rows = chunks[0][0].header, []
        last = header.key_step
        for capture, index in chunks:
            chunk = capture.chunk(index)
            guided, free = chunk.velocities[last].float().unbind(1)
            velocity = (1 + guidance) * guided - guidance * free
            jumped = chunk.samples[last] + (header.times[-1] - header.times[last]) * velocity
            samples = torch.stack([*chunk.samples[: last + 1], jumped], dim=1)
            rows.append((samples, chunk.conditions, chunk.hidden[last], chunk.keys.transpose(0, 1), chunk.mel))
        samples, conditions, hidden, keys, mel = (
            pad_sequence([part.to(device).float() for part in parts], batch_first=True)
            for parts in zip(*rows, strict=True)
        )
        frames, key_counts = (torch.tensor([len(row[part]) for row in rows], device=device) for part in (0, 3))
        return cls(samples, conditions, hidden, keys, mel, frames, key_counts, header.layers)

    def predict(self, predictor: Predictor) -> Tensor:
        """The mel that a server would give."""
        visible = ~padding_of(self.keys.shape[1], self.key_counts)[:, None, None]

        def attend(layer: int, queries: Tensor) -> Tensor:
            keys, values = self.keys[:, :, self.layers.index(layer)].permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(queries.transpose(1, 2), keys, values, visible)
            return attended.transpose(1, 2)

        samples = self.samples.unbind(2)
        return samples[-1] + predictor(samples, self.conditions, self.hidden, self.frames, attend)

    def error(self, predictor: Predictor) -> Tensor:
        return (self.predict(predictor) - self.mel)[~padding_of(self.mel.shape[1], self.frames)].abs().mean()


def train(
    captures: Sequence[Capture],
    header: PredictorHeader,
    config: Token2WavConfig,
    device: torch.device,
    updates: int,
    state_path: Path,
) -> tuple[dict[str, Tensor], list[float]]:
    """The predictor's tensors, and the error of each update. It resumes from `state_path` as if never stopped."""
    random = torch.Generator().manual_seed(0)
    tensors = {name: _initial(name, shape, random).to(device) for name, shape in header.manifest(config).items()}
    optimiser = torch.optim.AdamW([each.requires_grad_() for each in tensors.values()], weight_decay=_WEIGHT_DECAY)
    errors: list[float] = []
    if saved := earlier(state_path, partial(read_tensor_file, kind=TrainingHeader)):
        errors = list(saved[0].errors)
        _restore(saved[1], tensors, optimiser)
        say(f"Resuming after update {len(errors)} of {updates}.")

    predictor = header.network(Weights(lambda name, _: tensors[name], device, torch.float32), config)
    chunks = [(capture, index) for capture in captures for index in range(len(capture.header.chunk_frames))]
    for update in with_progress(range(len(errors), updates), "Training"):
        picks = np.random.default_rng(update).choice(len(chunks), min(BATCH_CHUNKS, len(chunks)), replace=False)
        error = Batch.gather([chunks[pick] for pick in picks], config.guidance, device).error(predictor)
        errors.append(error.item())
        if not math.isfinite(errors[-1]):
            raise BadInputError(f"Training diverged at update {update + 1}. Try a smaller --width.")
        warmth = min(1, (update + 1) / (_WARM_UP_SHARE * updates))
        optimiser.param_groups[0]["lr"] = _PEAK_RATE * warmth * (1 + math.cos(math.pi * update / updates)) / 2
        optimiser.zero_grad()
        error.backward()
        torch.nn.utils.clip_grad_norm_(tensors.values(), 1.0)
        optimiser.step()
        if len(errors) % SAVE_EVERY == 0 or len(errors) == updates:
            adam = {f"{part}/{name}": optimiser.state[t][part] for name, t in tensors.items() for part in _ADAM_STATE}
            write_tensor_file(state_path, TrainingHeader(errors=tuple(errors)), tensors | adam)
            say(f"Update {len(errors)} of {updates}: mel error {np.mean(errors[-20:]):.4f}")
    return tensors, errors


def _initial(name: str, shape: Shape, random: torch.Generator) -> Tensor:
    """The last layer is zero, so an untrained predictor is the jump."""
    if name.endswith("bias") or name == "out.weight":
        return torch.zeros(shape)
    return torch.ones(shape) if len(shape) == 1 else torch.randn(shape, generator=random) / math.sqrt(2 * shape[1])


def _restore(saved: dict[str, Tensor], tensors: dict[str, Tensor], optimiser: torch.optim.Optimizer) -> None:
    for name, tensor in tensors.items():
        tensor.detach().copy_(saved[name])
    state = {i: {part: saved[f"{part}/{name}"].clone() for part in _ADAM_STATE} for i, name in enumerate(tensors)}
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
