"""The audio stage: blocks of mel frames, each of about a second, through the Whisper encoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplex_model.minicpmo.cache.host import SCRATCH_SLOT
from duplex_model.minicpmo.cache.pages import PagePool, Pages
from duplex_model.minicpmo.config import POSITIONS_PER_UNIT
from duplex_model.minicpmo.kernels.layout import Layout
from duplex_model.minicpmo.nn.audio import BLOCK_POSITIONS, AudioEncoder, StreamMel
from duplex_model.minicpmo.processing.mel import BLOCK_FRAMES, SECOND_SAMPLES, Second
from duplex_model.minicpmo.runtime.graphs import Graphs, HostBuffer, Padding, StageThread, padding_layout, sizes_up_to
from duplex_model.speech.mel import Spectrogram

_CLIP_BLOCKS = 32  # holds the longest clip


@dataclass(frozen=True)
class Block:
    mel: Spectrogram | Second  # at most BLOCK_FRAMES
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
    peak: float  # of a `Second`
    states: Tensor | None = None  # only when tracing
    mel: Tensor | None = None


class AudioStage:
    def __init__(self, encoder: AudioEncoder, pool: PagePool, max_calls: int, *, trace: bool = False) -> None:
        self.thread = StageThread("audio", pool.data.device, urgent=True)
        self.pool, self.pools = pool, {"audio": pool}
        self._encoder, self._trace = encoder, trace
        self._stream_mel = StreamMel(encoder.config.mel_bins, pool.data.device)
        sizes = sizes_up_to(max_calls, (1, 2, 4, 8, 16, 32))
        self._peaks = HostBuffer(self.thread, torch.float64, _CLIP_BLOCKS)
        self._graphs = Graphs(self.thread, self._encode, self._padding, [*sizes, _CLIP_BLOCKS])
        self.limits = _CLIP_BLOCKS, pool.capacity

    def cost(self, request: AudioRequest) -> tuple[int, int]:
        return len(request.blocks), len(request.pages) + sum(block.positions for block in request.blocks)

    def plan(self, batch: Sequence[AudioRequest]) -> Callable[[], list[list[EncodedAudio]]]:
        blocks = [block for request in batch for block in request.blocks]
        writes = np.full((len(blocks), BLOCK_POSITIONS), SCRATCH_SLOT, np.int64)
        starts = [len(request.pages) for request in batch]
        for request in batch:
            request.pages.grow(sum(block.positions for block in request.blocks))
        slots = self.pool.place([request.pages for request in batch])
        spans, tiles, first_key = list[tuple[int, int, bool, bool]](), [], 0
        for request, cached, mine in zip(batch, starts, slots, strict=True):
            for block in request.blocks:
                row = len(spans)
                writes[row, : block.positions] = mine[cached : cached + block.positions]
                spans.append((len(block.mel), cached, block.overlaps, isinstance(block.mel, Second)))
                tiles.append((row * BLOCK_POSITIONS, block.positions, first_key, len(mine)))
                cached += block.positions
            first_key += len(mine)
        layout = {"slots": np.concatenate(slots), "tiles": np.array(tiles), "writes": writes.ravel()}

        def work() -> list[list[EncodedAudio]]:
            embeddings, *inner = self._graphs.run(len(blocks), blocks=spans, **self._pack(blocks), **layout)
            step, encoded = self._encoder.config.pool_step, []
            by_block = embeddings.clone().unbind()
            for row, peak in enumerate(self._peaks.read(len(blocks)).tolist()):
                block, rows = blocks[row], by_block[row]
                traced = zip(inner, (block.positions, len(block.mel)), strict=True) if self._trace else ()
                kept = rows[: block.positions // step] if block.positions < POSITIONS_PER_UNIT else rows
                encoded.append(EncodedAudio(kept, peak, *(tensor[row, :count].clone() for tensor, count in traced)))
            return [[encoded.pop(0) for _ in request.blocks] for request in batch]

        return work

    def _pack(self, blocks: Sequence[Block]) -> dict[str, NDArray[np.float32]]:
        inputs = self._sound(len(blocks))
        for row, block in enumerate(blocks):
            if isinstance(sound := block.mel, Second):
                samples = sound.padded[:SECOND_SAMPLES]
                inputs["samples"][row, : len(samples)] = samples
                inputs["earlier_peaks"][row] = np.nan if sound.earlier_peak is None else sound.earlier_peak
            else:
                inputs["mel"][row, : len(sound)] = sound
        if all(isinstance(block.mel, Second) for block in blocks):
            del inputs["mel"]  # no row reads it
        return inputs

    def _sound(self, rows: int) -> dict[str, NDArray[np.float32]]:
        return {
            "mel": np.zeros((rows, BLOCK_FRAMES, self._encoder.config.mel_bins), np.float32),
            "samples": np.zeros((rows, SECOND_SAMPLES), np.float32),
            "earlier_peaks": np.zeros(rows, np.float32),
        }

    def _padding(self, rows: int) -> Padding:
        layout = padding_layout(rows * BLOCK_POSITIONS, rows, rows * self._encoder.config.positions)
        return {**self._sound(rows), "blocks": np.zeros((rows, 4), np.int64), **layout}

    def _encode(
        self, mel: Tensor, samples: Tensor, earlier_peaks: Tensor, blocks: Tensor, **layout: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        frames, cached, overlap, is_second = blocks.unbind(1)
        streamed, peaks = self._stream_mel(samples, frames, earlier_peaks)
        mel = torch.where(is_second[:, None, None] > 0, streamed, mel)
        ragged = Layout(layout["slots"], layout["tiles"], layout["writes"], splits=4 if len(mel) <= 4 else 1)
        states, embeddings = self._encoder(mel, frames, cached, overlap, self.pool.data, ragged)
        self._peaks.write(peaks)
        return embeddings, states, mel
