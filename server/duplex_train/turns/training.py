"""The training loop, its checkpoint, and the calibration of the result."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from duplex_model.errors import BadInputError, StartupError
from duplex_model.minicpmo.loading.tensor_file import Header, read_tensor_file, write_tensor_file
from duplex_train.turns.cache import Example
from duplex_train.turns.predictor import Predictor, passes, turn_over

BATCH = 16
_SAVE_EVERY_S = 20
_RATE, _MIX_RATE = 1e-3, 1e-2
_STANDARDISED = 128  # examples


class CheckpointHeader(Header):
    TYPE = "duplex_turn_training"
    FORMAT = 2

    run: str


@torch.no_grad()
def logits_of(predictor: Predictor, examples: Sequence[Example]) -> Tensor:
    return torch.cat([predictor(batch).cpu() for batch in passes(each.window() for each in examples)])


def _loss(logits: Tensor, examples: Sequence[Example]) -> Tensor:
    """Summed over examples. A decision counts as much as a block's five steps, since it is what a server asks."""
    targets = torch.cat([each.targets for each in examples]).to(logits.device)
    shares = torch.cat([torch.full_like(each.targets, 1 / each.targets.numel()) for each in examples])
    weights = shares.to(logits.device) * ~targets.isnan()
    return functional.binary_cross_entropy_with_logits(logits, targets.nan_to_num(), weights, reduction="sum")


class Trainer:
    """Keeps the epoch with the lowest loss on `validation`, or without any the last."""

    def __init__(
        self, predictor: Predictor, examples: Sequence[Example], validation: Sequence[Example], epochs: int
    ) -> None:
        self._predictor, self._examples, self._validation = predictor, examples, validation
        self._parameters = predictor.trainable()
        self._rates = [_MIX_RATE if name in ("fusion", "scale") else _RATE for name in self._parameters]
        self._optimiser = torch.optim.AdamW([{"params": [each]} for each in self._parameters.values()])
        self._epoch_steps = math.ceil(len(examples) / BATCH)
        self._best: dict[str, Tensor] = {}
        self.done, self.steps = 0, epochs * self._epoch_steps
        self.losses: list[float] = []  # on `validation`, by epoch

    def fit(self, progress: Callable[[float], None], checkpoint: Callable[[], None] = lambda: None) -> None:
        predictor, saved_at = self._predictor, time.monotonic()
        if not self.done:
            predictor.standardise(self._examples[index].window() for index in self._order(0)[:_STANDARDISED])
        while self.done < self.steps:
            epoch, place = divmod(self.done, self._epoch_steps)
            self.step([self._examples[index] for index in self._order(epoch)[place * BATCH :][:BATCH]])
            if ends_epoch := place + 1 == self._epoch_steps:
                self._validate()
            if ends_epoch or time.monotonic() - saved_at > _SAVE_EVERY_S:
                checkpoint()
                saved_at = time.monotonic()
            progress(self.done / self.steps)
        predictor.restore(self._best)

    def step(self, batch: Sequence[Example]) -> None:
        batch = sorted(batch, key=lambda each: (len(each.targets), each.block - each.first))  # for less padding
        start = 0
        for windows in passes(each.window() for each in batch):
            (_loss(self._predictor(windows), batch[start : start + len(windows)]) / BATCH).backward()
            start += len(windows)
        if not torch.nn.utils.clip_grad_norm_(self._parameters.values(), 1.0).isfinite():
            raise StartupError("Training has diverged.", "Check the model's weights and the device.")
        for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
            group["lr"] = rate * (1 - self.done / self.steps)
        self._optimiser.step()
        self._optimiser.zero_grad()
        self.done += 1

    def save(self, path: Path, run: str) -> None:
        groups = {"now": self._predictor.trained(), "best": self._best}
        groups |= {str(index): state for index, state in self._optimiser.state_dict()["state"].items()}
        tensors = {f"{group}/{name}": x for group, each in groups.items() for name, x in each.items()}
        tensors |= {"done": torch.tensor(self.done), "losses": torch.tensor(self.losses, dtype=torch.float64)}
        write_tensor_file(path, CheckpointHeader(run=run), tensors)

    def resume(self, path: Path, run: str) -> bool:
        """False unless `path` is a checkpoint of this `run`."""
        try:
            header, tensors = read_tensor_file(path, CheckpointHeader)
        except BadInputError:
            return False
        if header.run != run:
            return False
        self._predictor.restore(_group(tensors, "now"))
        self._best, self.done, self.losses = _group(tensors, "best"), int(tensors["done"]), tensors["losses"].tolist()
        state = {index: _group(tensors, str(index)) for index in range(len(self._parameters))}
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": state})
        return True

    def _order(self, epoch: int) -> Sequence[int]:
        return list(np.random.default_rng(epoch).permutation(len(self._examples)))

    def _validate(self) -> None:
        if examples := self._validation:
            self.losses.append(float(_loss(logits_of(self._predictor, examples), examples)) / len(examples))
        if not self.losses or self.losses[-1] == min(self.losses):
            self._best = self._predictor.trained()


def _group(tensors: Mapping[str, Tensor], group: str) -> dict[str, Tensor]:
    return {name.removeprefix(f"{group}/"): x.clone() for name, x in tensors.items() if name.startswith(f"{group}/")}


def calibration(logits: Tensor, is_end: Sequence[bool]) -> Tensor:
    """Platt's slope and intercept. A prior keeps them near 1 and 0 on few decisions, and the slope stays positive."""
    x, y = turn_over(logits).double(), torch.tensor(is_end).double()
    fitted = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.LBFGS([fitted], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = functional.binary_cross_entropy_with_logits(fitted[0].exp() * x + fitted[1], y, reduction="sum")
        (value := value + fitted.square().sum()).backward()
        return value

    optimiser.step(loss)
    return torch.stack([fitted[0].exp(), fitted[1]]).detach().float()
