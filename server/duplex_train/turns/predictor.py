"""The trained part: adapters in the backbone's trunk, a readout query, layer fusion and a head."""

import io
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from duplex_model.speech.turn_predictor import BINS, FORMAT, FORMAT_KEY
from duplex_train.turns.backbone import Backbone
from duplex_train.turns.labels import HORIZONS, TARGETS
from duplex_train.turns.whisper import Whisper

_RANK = 8
_ADAPTED = r".*\.(q|k|v|o|out)_proj"
_RECENT_TOKENS = 10
_PASS_TOKENS = 2048  # bounds the activations that a backward pass keeps


class Window(NamedTuple):
    """Steps of one block, which share their history."""

    history: Sequence[Tensor]  # whole blocks
    phases: Sequence[Tensor]


class Predictor(nn.Module):
    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        shape = len(backbone.layers), backbone.width
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            adapters = LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules=_ADAPTED)
            inject_adapter_in_model(adapters, backbone.trunk)
            self.head = nn.Linear(backbone.width, len(TARGETS) * HORIZONS)
        nn.init.zeros_(self.head.weight)
        self.query = nn.Parameter(torch.zeros(backbone.width))
        self.recency = nn.Parameter((torch.arange(_RECENT_TOKENS) / 4).softmax(0))
        self.fusion, self.scale = nn.Parameter(torch.zeros(shape[0])), nn.Parameter(torch.ones(()))
        self.mean, self.deviation = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))
        self.calibration = nn.Buffer(torch.tensor([1.0, 0.0]))  # slope and intercept
        self.to(backbone.device)
        self.backbone = backbone
        for parameter in self.trainable().values():
            parameter.data = parameter.data.float()

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}

    def trained(self) -> dict[str, Tensor]:
        """A copy of all that is not the backbone's own."""
        tensors: dict[str, Tensor] = {**self.trainable(), **dict(self.named_buffers(recurse=False))}
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}

    def restore(self, trained: Mapping[str, Tensor]) -> None:
        self.load_state_dict({name: trained[name] for name in self.trained()}, strict=False)

    def forward(self, windows: Sequence[Window]) -> Tensor:
        """Logits, [steps, targets, horizons]."""
        return self._logits(self.states(windows))

    def states(self, windows: Sequence[Window]) -> Tensor:
        """Each layer's output at each step's query, [steps, layers, width].

        A window is one row. Each of its phases follows on from the history, and sees no other phase.
        """
        rows, positions, groups, queries = [], [], [], list[tuple[int, int]]()
        for row, window in enumerate(windows):
            parts = self.backbone.context(window.history)
            shared = sum(map(len, parts))
            position, group = list(range(shared)), [0] * shared
            for number, phase in enumerate(window.phases, 1):
                parts += [phase, self._query(window.history, phase)]
                position += range(shared, shared + len(phase) + 1)
                group += [number] * (len(phase) + 1)
                queries.append((row, len(group) - 1))
            rows.append(torch.cat(parts))
            positions.append(torch.tensor(position, device=self.query.device))
            groups.append(torch.tensor(group, device=self.query.device))
        keys = pad_sequence(groups, batch_first=True, padding_value=-1)[:, None]
        visible = ((keys == 0) | (keys == keys.mT)).tril()
        x, places = (pad_sequence(each, batch_first=True) for each in (rows, positions))
        layers = self.backbone.read(x, places, visible)
        at = tuple(torch.tensor(queries).T)
        return torch.stack([layer[at] for layer in layers], dim=1)

    def replayed(self, history: Sequence[Tensor], phase: Tensor) -> Tensor:
        """`states` of one step as a live call would compute them, through a KV cache."""
        context = self.backbone.context(history)
        return self.backbone.replay([*([torch.cat(context)] if context else []), phase, self._query(history, phase)])

    def score(self, logits: Tensor) -> Tensor:
        """The probability for the end-of-turn policy."""
        return torch.sigmoid(self.calibration[0] * turn_over(logits) + self.calibration[1])

    @torch.no_grad()
    def standardise(self, windows: Iterable[Window]) -> None:
        """A few channels hold most of a layer's norm, and would drown the others."""
        normed = torch.cat([_normed(self.states(batch)) for batch in passes(windows)])
        variance = normed.var(0, correction=0)
        self.mean.copy_(normed.mean(0))
        self.deviation.copy_((variance + 0.1 * variance.mean(1, keepdim=True) + 1e-6).sqrt())

    def _query(self, history: Sequence[Tensor], phase: Tensor) -> Tensor:
        """A learned vector plus a learned mix of the latest tokens, so the head has a signal from the first step."""
        recent = torch.cat([phase.new_zeros(_RECENT_TOKENS, phase.shape[1]), *history[-1:], phase])[-_RECENT_TOKENS:]
        return (self.query + self.recency[None] @ recent.float()).to(phase.dtype)

    def _logits(self, states: Tensor) -> Tensor:
        layers = (_normed(states) - self.mean) / self.deviation
        fused = self.scale * (self.fusion.softmax(0)[:, None] * layers).sum(1)
        logits: Tensor = self.head(fused).view(-1, len(TARGETS), HORIZONS)
        return logits


def turn_over(logits: Tensor) -> Tensor:
    """At the first horizon."""
    return logits[:, TARGETS.index("turn_over"), 0]


def passes(windows: Iterable[Window]) -> Iterator[list[Window]]:
    """Divides windows, in order, into batches of bounded size."""
    batch: list[Window] = []
    longest = 0
    for window in windows:
        tokens = sum(map(len, (*window.history, *window.phases)))
        if batch and (len(batch) + 1) * max(longest, tokens) > _PASS_TOKENS:
            yield batch
            batch, longest = [], 0
        batch.append(window)
        longest = max(longest, tokens)
    if batch:
        yield batch


def _normed(states: Tensor) -> Tensor:
    return functional.layer_norm(states.float(), [int(states.shape[-1])])


class _Served(nn.Module):
    def __init__(self, predictor: Predictor, whisper: Whisper) -> None:
        super().__init__()
        self.predictor, self._tower = predictor, whisper.tower

    def forward(self, blocks: Tensor) -> Tensor:
        predictor = self.predictor
        tokens = self._tower(blocks).reshape(-1, predictor.backbone.width)
        x = torch.cat([tokens, predictor._query([], tokens)])[None]
        positions = torch.arange(x.shape[1], device=x.device)[None]
        layers = predictor.backbone.read(x, positions, positions[:, :, None] >= positions[:, None])
        return predictor.score(predictor._logits(torch.stack([layer[:, -1] for layer in layers], dim=1)))


def export(predictor: Predictor, whisper: Whisper, path: Path) -> None:
    """Writes what `duplex_model.speech.turn_predictor` runs."""
    import onnx

    graph, example = io.BytesIO(), torch.zeros(2, BINS, 100, device=whisper.device)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            _Served(predictor, whisper),
            (example,),
            graph,  # type: ignore[arg-type]
            input_names=["blocks"],
            dynamic_axes={"blocks": [0]},
            dynamo=False,  # the newer exporter needs another package
        )
    model = onnx.load_from_string(graph.getvalue())
    onnx.helper.set_model_props(model, {FORMAT_KEY: str(FORMAT)})
    path.write_bytes(model.SerializeToString())
