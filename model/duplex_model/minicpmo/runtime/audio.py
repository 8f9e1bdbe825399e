"""The audio stage: blocks of mel frames, each of about a second, through the Whisper encoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from duplex_model.minicpmo.cache.host import SCRATCH_SLOT
from duplex_model.minicpmo.cache.pages import PagePool, Pages
from duplex_model.minicpmo.config import POSITIONS_PER_UNIT
from duplex_model.minicpmo.kernels.layout import Layout
from duplex_model.minicpmo.nn.audio import BLOCK_POSITIONS, AudioEncoder
from duplex_model.minicpmo.processing.mel import BLOCK_FRAMES
from duplex_model.minicpmo.runtime.graphs import Graphs, Padding, StageThread, padding_layout, sizes_up_to
from duplex_model.speech.mel import Spectrogram

_CLIP_BLOCKS = 32  # holds the longest clip


@dataclass(frozen=True)
class Block:
    mel: Spectrogram  # at most BLOCK_FRAMES
    overlaps: bool  # its first position is left out, since the block before had it
    positions: int = POSITIONS_PER_UNIT  # fewer at the end of a clip


@dataclass(frozen=True)
class AudioRequest:
    """Each block attends to `pages` and to all the blocks, and joins `pages`."""

    pages: Pages
    blocks: Sequence[Block]


@dataclass(frozen=True)
class EncodedAudio:
    embeddings: Tensor
    states: Tensor


class AudioStage:
    def __init__(self, encoder: AudioEncoder, pool: PagePool, max_calls: int) -> None:
        self.thread = StageThread("audio", pool.data.device, urgent=True)
        self.pool, self.pools = pool, {"audio": pool}
        self._encoder = encoder
        sizes = sizes_up_to(max_calls, (1, 2, 4, 8, 16, 32))
        self._graphs = Graphs(self.thread, self._encode, self._padding, [*sizes, _CLIP_BLOCKS])
        self.limits = _CLIP_BLOCKS, pool.capacity

    def cost(self, request: AudioRequest) -> tuple[int, int]:
        return len(request.blocks), len(request.pages) + sum(block.positions for block in request.blocks)

    def plan(self, batch: Sequence[AudioRequest]) -> Callable[[], list[list[EncodedAudio]]]:
        blocks = [block for request in batch for block in request.blocks]
        mel = np.zeros((len(blocks), BLOCK_FRAMES, self._encoder.config.mel_bins), np.float32)
        writes = np.full((len(blocks), BLOCK_POSITIONS), SCRATCH_SLOT, np.int64)
        starts = [len(request.pages) for request in batch]
        for request in batch:
            request.pages.grow(sum(block.positions for block in request.blocks))
        slots = self.pool.place([request.pages for request in batch])
        spans, tiles, first_key = list[tuple[int, int, bool]](), [], 0
        for request, cached, mine in zip(batch, starts, slots, strict=True):
            for block in request.blocks:
                row = len(spans)
                mel[row, : len(block.mel)] = block.mel
                writes[row, : block.positions] = mine[cached : cached + block.positions]
                spans.append((len(block.mel), cached, block.overlaps))
                tiles.append((row * BLOCK_POSITIONS, block.positions, first_key, len(mine)))
                cached += block.positions
            first_key += len(mine)
        layout = {"slots": np.concatenate(slots), "tiles": np.array(tiles), "writes": writes.ravel()}

        def work() -> list[list[EncodedAudio]]:
            states, embeddings = (x.clone() for x in self._graphs.run(len(blocks), mel=mel, blocks=spans, **layout))
            step = self._encoder.config.pool_step
            encoded = (
                EncodedAudio(embeddings[row, : block.positions // step], states[row, : block.positions])
                for row, block in enumerate(blocks)
            )
            return [[next(encoded) for _ in request.blocks] for request in batch]

        return work

    def _padding(self, rows: int) -> Padding:
        config = self._encoder.config
        return {
            "mel": np.zeros((rows, BLOCK_FRAMES, config.mel_bins), np.float32),
            "blocks": np.zeros((rows, 3), np.int64),
            **padding_layout(rows * BLOCK_POSITIONS, rows, rows * config.positions),
        }

    def _encode(
        self, mel: Tensor, blocks: Tensor, slots: Tensor, tiles: Tensor, writes: Tensor
    ) -> tuple[Tensor, Tensor]:
        frames, cached, overlap = blocks.unbind(1)
        layout = Layout(slots, tiles, writes, splits=4 if len(mel) <= 4 else 1)
        return self._encoder(mel, frames, cached, overlap, self.pool.data, layout)
