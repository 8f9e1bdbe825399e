"""Token2Wav at fixed shapes: pads calls into a batch, runs it as a graph, and returns each row's own part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplex_model.minicpmo.cache.host import SCRATCH_SLOT, Ids
from duplex_model.minicpmo.cache.pages import PagePool
from duplex_model.minicpmo.kernels.layout import TILE_ROWS, Layout
from duplex_model.minicpmo.nn.token2wav.config import (
    CODE_FRAMES,
    FRAME_SAMPLES,
    LOOKAHEAD_CODES,
    MAX_CACHED_FRAMES,
    MAX_CALL_CODES,
    OVERLAP_FRAMES,
)
from duplex_model.minicpmo.nn.token2wav.encoder import Context
from duplex_model.minicpmo.nn.token2wav.estimator import Step
from duplex_model.minicpmo.nn.token2wav.model import NOISE_STARTS, Chunk, Output, Token2Wav
from duplex_model.minicpmo.processing.voice_prompt import VoicePrompt
from duplex_model.minicpmo.runtime.graphs import Graphs, HostBuffer, StageThread, lay_out, padding_layout

Arrays = dict[str, NDArray[Any]]

_PROMPT_SIZES = (64, 160, 256)  # codes; attention kernels want the rows of a bias aligned to eight
_CALL_SAMPLES = (OVERLAP_FRAMES + MAX_CALL_CODES * CODE_FRAMES) * FRAME_SAMPLES
_STACKS = {"encoder": CODE_FRAMES, "up_encoder": 1}  # the encoder's two caches, and the frames in a page of each


@dataclass(frozen=True)
class Row:
    """One call, with its pages resolved to slots. In each cache the slots that it writes come last."""

    codes: Sequence[int]
    frames: int
    slots: Mapping[str, Ids]  # by pool
    continues: bool = False
    final: bool = False
    seed: int = 0


@dataclass(frozen=True)
class Trace:
    mu: NDArray[np.float32]  # [frames, mel bins]
    mel: NDArray[np.float32]  # [frames, mel bins]
    f0: NDArray[np.float32]  # of the overlap with the last call, if any, and then of the new frames
    steps: list[Step]  # of this row alone, without the batch axis
    slots: Ids  # of the keys that the estimator attended to, the new ones last. The next batch may reuse them


@dataclass(frozen=True)
class Speech:
    samples: NDArray[np.float32]  # 24 kHz; none for a voice prompt
    trace: Trace | None = None
    finite: bool = True  # if not, the samples are silence


@dataclass(frozen=True)
class _Shape:
    """What every row of a batch is padded to."""

    codes: int  # not counting the look-ahead
    cached_frames: int

    def padding(self, rows: int) -> Arrays:
        frames = self.codes * CODE_FRAMES
        keys = self.cached_frames + frames
        padding = padding_layout(rows * frames, rows * -(-frames // TILE_ROWS), rows * keys)
        for stack, page_frames in _STACKS.items():
            padding[f"{stack}_slots"] = np.full((rows, keys // page_frames), SCRATCH_SLOT, np.int64)
            padding[f"{stack}_mask"] = np.zeros((rows, keys // page_frames), np.float32)
            padding[f"{stack}_writes"] = np.full((rows, frames // page_frames), SCRATCH_SLOT, np.int64)
        return padding | {
            "codes": np.zeros((rows, self.codes + LOOKAHEAD_CODES), np.int64),
            "given": np.ones(rows, np.int64),
            "frames": np.full(rows, CODE_FRAMES, np.int64),
            "cached_frames": np.zeros(rows, np.int64),
            "carry_reads": np.full(rows, SCRATCH_SLOT, np.int64),
            "carry_writes": np.full(rows, SCRATCH_SLOT, np.int64),
            "continues": np.zeros(rows, np.bool_),
            "noise_starts": np.zeros(rows, np.int64),
        }

    def fill(self, rows: Sequence[Row]) -> Arrays:
        inputs, frames = self.padding(len(rows)), [row.frames for row in rows]
        sequences = [row.slots["estimator"] for row in rows]
        inputs["given"][:] = [len(row.codes) for row in rows]
        inputs["frames"][:] = frames
        inputs["cached_frames"][:] = [len(slots) - new for slots, new in zip(sequences, frames, strict=True)]
        inputs["carry_reads"][:] = [row.slots["carry"][0] for row in rows]
        inputs["carry_writes"][:] = [row.slots["carry"][-1] for row in rows]
        inputs["continues"][:] = [row.continues for row in rows]
        inputs["noise_starts"][:] = [_scatter(row.seed, NOISE_STARTS) for row in rows]
        for index, row in enumerate(rows):
            inputs["codes"][index, : len(row.codes)] = row.codes
        for stack, page_frames in _STACKS.items():
            table, mask, writes = (inputs[f"{stack}_{part}"] for part in ("slots", "mask", "writes"))
            # Not the scratch slot: a hidden value is multiplied by zero, which a NaN would survive.
            table[:], mask[:] = [[row.slots[stack][0]] for row in rows], -np.inf
            for index, row in enumerate(rows):
                slots, new = row.slots[stack], row.frames // page_frames
                stop = self.cached_frames // page_frames + new
                visible = index, slice(stop - len(slots), stop)
                table[visible], mask[visible], writes[index, :new] = slots, 0, slots[-new:]
        return inputs | lay_out(sequences, frames, TILE_ROWS, causal=False, stride=self.codes * CODE_FRAMES)


_CALL = _Shape(MAX_CALL_CODES, MAX_CACHED_FRAMES)


def _scatter(seed: int, limit: int) -> int:
    """Fibonacci hashing, which sends consecutive seeds far apart."""
    return (int(seed) * 0x9E3779B97F4A7C15 % 2**64) * limit >> 64


class Token2WavGraphs:
    """One model over the stage's pools. Its methods run on the stage's thread, and return results in host memory."""

    def __init__(
        self,
        thread: StageThread,
        model: Token2Wav,
        pools: Mapping[str, PagePool],
        sizes: Sequence[int],
        *,
        trace: bool,
        tf32: bool = False,
    ) -> None:
        self._model, self._trace = model, trace
        self._data = {name: pool.data for name, pool in pools.items()}
        self._samples = HostBuffer(thread, torch.float32, max(sizes), _CALL_SAMPLES)
        self._finite = HostBuffer(thread, torch.bool, max(sizes))
        self._calls = Graphs(thread, self._speak, _CALL.padding, sizes, tf32=tf32)
        self._prompts = Graphs(thread, self._prime, self._prompt_padding, _PROMPT_SIZES, tf32=tf32)

    def speak(self, rows: Sequence[Row]) -> list[Speech]:
        output = self._calls.run(len(rows), **_CALL.fill(rows))
        return self._collect(output, rows, self._samples.read(len(rows)))

    def prime(self, row: Row, prompt: VoicePrompt) -> Speech:
        codes = next(size for size in _PROMPT_SIZES if size >= len(prompt.codes))
        inputs = _Shape(codes, 0).fill([row])
        output = self._prompts.run(codes, **inputs, mel=prompt.mel, speaker=prompt.speaker)
        return self._collect(output, [row], np.empty((1, 0), np.float32))[0]

    def _prompt_padding(self, codes: int) -> Arrays:
        config = self._model.config
        return _Shape(codes, 0).padding(1) | {
            "mel": np.zeros((codes * CODE_FRAMES, config.mel_bins), np.float32),
            "speaker": np.zeros(config.speaker_size, np.float32),
        }

    def _speak(self, **inputs: Tensor) -> Output:
        carry = self._data["carry"][0]
        before = carry.index_select(0, inputs["carry_reads"])
        output = self._model.speak(self._chunk(inputs), before, inputs["continues"], inputs["noise_starts"])
        carry.index_copy_(0, inputs["carry_writes"], output.carry)
        self._samples.write(output.samples)
        self._finite.write(output.finite)
        return output

    def _prime(self, **inputs: Tensor) -> Output:
        output = self._model.prime(self._chunk(inputs), inputs["mel"][None], inputs["speaker"][None])
        self._data["carry"][0].index_copy_(0, inputs["carry_writes"], output.carry)
        self._finite.write(output.finite)
        return output

    def _chunk(self, inputs: Mapping[str, Tensor]) -> Chunk:
        lower, upper = (
            Context(self._data[stack], *(inputs[f"{stack}_{part}"] for part in ("slots", "mask", "writes")))
            for stack in _STACKS
        )
        splits = 4 if len(inputs["tiles"]) <= 2 else 1  # a tile alone keeps only 16 multiprocessors busy
        return Chunk(
            inputs["codes"],
            inputs["given"],
            inputs["frames"],
            inputs["cached_frames"],
            (lower, upper),
            self._data["estimator"],
            Layout(inputs["slots"], inputs["tiles"], inputs["writes"], splits=splits),
            self._trace,
        )

    def _collect(self, output: Output, rows: Sequence[Row], samples: NDArray[np.float32]) -> list[Speech]:
        finite, results = self._finite.read(len(rows)).tolist(), []
        for index, row in enumerate(rows):
            rendered = row.frames + OVERLAP_FRAMES * row.continues
            released = samples[index, : (rendered if row.final else rendered - OVERLAP_FRAMES) * FRAME_SAMPLES]
            trace = None
            if self._trace:
                parts = output.mu[index, : row.frames], output.mel[index, : row.frames], output.f0[index, :rendered]
                mu, mel, f0 = (part.float().cpu().numpy() for part in parts)
                steps = [Step(*(part[index, : row.frames].cpu() for part in vars(s).values())) for s in output.steps]
                trace = Trace(mu, mel, f0, steps, row.slots["estimator"])
            results.append(Speech(released.copy() if finite[index] else np.zeros_like(released), trace, finite[index]))
        return results
