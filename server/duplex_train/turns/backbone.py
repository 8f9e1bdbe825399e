"""What a turn predictor is built on: frozen towers that encode a block, and a trunk that reads the blocks in order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from duplex_train.turns.calls import PHASES, Piece, Stream, digest

BATCH_BLOCKS = 32

Block = dict[int, Tensor]  # [tokens, width] by phase, from 0
WHOLE = PHASES - 1


class Backbone(nn.Module, ABC):
    kind: str
    sees_video: bool
    model: str  # its hub name or folder
    fingerprint: str  # of its weights
    device: torch.device
    dtype: torch.dtype
    width: int
    layers: range  # the numbers of those whose outputs `read` gives. The first is the trunk's input.
    trunk: nn.Module  # takes the adapters

    def begin(self) -> None:
        """Makes the towers forget the stream so far."""

    @abstractmethod
    def towers(self, pieces: Sequence[Piece]) -> list[Tensor]:
        """The tokens of pieces of one phase, in order. The whole block before each is among them, or came earlier."""

    def context(self, history: Sequence[Tensor]) -> list[Tensor]:
        """The trunk's input before the current block."""
        return list(history)

    @abstractmethod
    def read(self, x: Tensor, positions: Tensor, visible: Tensor) -> list[Tensor]:
        """Each layer's output for `x` [batch, tokens, width], without a KV cache. `visible` is [batch, query, key]."""

    @abstractmethod
    def replay(self, parts: Sequence[Tensor]) -> Tensor:
        """Feeds one part after another through a KV cache. Returns the last token's states, [layers, width]."""

    def encode(
        self, stream: Stream, wanted: Callable[[int], bool] = lambda step: True, batch: int = BATCH_BLOCKS
    ) -> Iterator[Block]:
        """Each block, whole and at its wanted steps. Equal phases share a batch, and a batch of one is streaming."""
        self.begin()
        for first in range(0, stream.blocks, batch):
            blocks: dict[int, Block] = {index: {} for index in range(first, min(first + batch, stream.blocks))}
            for phase in range(PHASES) if batch == 1 else reversed(range(PHASES)):
                steps = [index * PHASES + phase for index in blocks]
                if pieces := [stream.piece(step) for step in steps if phase == WHOLE or wanted(step)]:
                    with torch.no_grad():
                        for piece, tokens in zip(pieces, self.towers(pieces), strict=True):
                            blocks[piece.block][phase] = tokens
            yield from blocks.values()


def fingerprint(folder: Path, *configs: str) -> str:
    """Of the files that are read, so that a download and a full clone of one model agree."""
    return digest(
        sorted(file for pattern in ("config.json", "model*.safetensors*", *configs) for file in folder.glob(pattern))
    )
