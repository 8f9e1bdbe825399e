"""The vision stage: pieces of frames through SigLIP and the resampler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplex_model.minicpmo.cache.pages import PagePool
from duplex_model.minicpmo.nn.vision import VisionEncoder
from duplex_model.minicpmo.processing.images import most_patches
from duplex_model.minicpmo.runtime.graphs import Graphs, Padding, StageThread, sizes_up_to

Piece = NDArray[np.uint8]

_CALLS_PER_PIECE = 4  # each piece of a batch takes 90 MB, which a small server cannot spare


@dataclass(frozen=True)
class EncodedImage:
    embeddings: Tensor
    states: Tensor


@cache
def position_buckets(patches: int, buckets: int) -> NDArray[np.intp]:
    """`buckets * i // patches`, with the float32 rounding that the model was trained with.

    The reference's `arange` fills 16 values at a time as two runs of 8, each counted from a rounded start.
    """
    index = np.arange(patches)
    step = float(np.float32(1) / np.float32(patches))
    start = np.where(index < patches // 16 * 16, index // 8 * 8, 0)
    fractions = (start * step).astype(np.float32) + (index - start) * step
    edges = np.arange(1, buckets) / buckets
    return np.searchsorted(edges.astype(np.float32), fractions.astype(np.float32), side="right")


class VisionStage:
    def __init__(self, encoder: VisionEncoder, device: torch.device, max_calls: int) -> None:
        self.thread = StageThread("vision", device)
        self.pools: dict[str, PagePool] = {}
        self.encoder, self._config = encoder, encoder.config
        sizes = sizes_up_to(max_calls // _CALLS_PER_PIECE, (1, 2, 3, 4))
        self._graphs = Graphs(self.thread, encoder, self._padding, sizes)
        self.limits = (self._graphs.sizes[-1],)  # four pieces keep the GPU busy, so more would only delay the first

    def cost(self, request: Piece) -> tuple[int]:
        return (1,)

    def plan(self, batch: Sequence[Piece]) -> Callable[[], list[EncodedImage]]:
        def work() -> list[EncodedImage]:
            inputs = self._pack(batch)
            states, embeddings = (x.clone() for x in self._graphs.run(len(batch), **inputs))
            return [EncodedImage(embeddings[i], states[i, :count]) for i, count in enumerate(inputs["counts"])]

        return work

    def _pack(self, batch: Sequence[Piece]) -> dict[str, NDArray[np.generic]]:
        side, table = self._config.patch_pixels, self._config.table_side
        inputs = {name: np.asarray(pad) for name, pad in self._padding(len(batch)).items()}
        for i, piece in enumerate(batch):
            rows, columns = piece.shape[0] // side, piece.shape[1] // side
            count = inputs["counts"][i] = rows * columns
            row, column = np.divmod(np.arange(count), columns)
            patches = piece.reshape(rows, side, columns, side * 3).swapaxes(1, 2)
            inputs["patches"][i, :count] = patches.reshape(count, side * side, 3)
            inputs["places"][i, :count] = np.stack([column, row], axis=1)
            inputs["table_rows"][i, :count] = (
                table * position_buckets(rows, table)[row] + position_buckets(columns, table)[column]
            )
        return inputs

    def _padding(self, pieces: int) -> Padding:
        patches = most_patches(self._config)
        return {
            "patches": np.zeros((pieces, patches, self._config.patch_pixels**2, 3), np.uint8),
            "table_rows": np.zeros((pieces, patches), np.int64),
            "places": np.zeros((pieces, patches, 2), np.float32),
            "counts": np.ones(pieces, np.int64),
        }
