"""Captures the solver's trajectory through a turn, and the context keys that a predictor attends to."""

from dataclasses import dataclass
from itertools import accumulate, islice
from pathlib import Path

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor

from duplex_model.errors import BadInputError
from duplex_model.minicpmo.loading.tensor_file import Header, read_tensor_file, write_tensor_file
from duplex_model.minicpmo.nn.token2wav.config import CODE_FRAMES, LOOKAHEAD_CODES
from duplex_model.minicpmo.nn.token2wav.layers import BRANCHES
from duplex_model.minicpmo.processing.voice_prompt import VoicePrompt
from duplex_model.minicpmo.runtime.token2wav_graphs import Speech, Trace
from duplex_train.flow.synthesis import Checkpoint, Synthesiser, Turn


class CaptureHeader(Header):
    TYPE = "duplex_flow_capture"
    FORMAT = 1

    weights: str
    times: tuple[float, ...]  # of each step, and then the end
    key_step: int  # the keys are this step's
    layers: tuple[int, ...]  # in these blocks
    seed: int
    chunk_frames: tuple[PositiveInt, ...]
    chunk_keys: tuple[PositiveInt, ...]  # how many keys each chunk attended to, its own included


@dataclass(frozen=True)
class CapturedChunk:
    samples: Tensor  # [steps, frames, mel bins]: the input of each step
    hidden: Tensor  # [steps, frames, branch, width]
    velocities: Tensor  # [steps, frames, branch, mel bins]
    conditions: Tensor  # [frames, 3 * mel bins]
    mel: Tensor  # [frames, mel bins]
    keys: Tensor  # [layers, keys, 2 (key, value), branches * heads, head size]


@dataclass(frozen=True)
class Capture:
    """Each key is stored once: the voice's, and then each chunk's. `context` lists those that each chunk saw."""

    header: CaptureHeader
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, path: Path) -> "Capture":
        header, tensors = read_tensor_file(path, CaptureHeader)
        steps, frames = len(header.times) - 1, sum(header.chunk_frames)
        voice_frames = CODE_FRAMES * len(tensors.get("voice_codes", ()))
        starts = dict.fromkeys(("samples", "hidden", "velocities"), (steps, frames)) | {
            "conditions": (frames,),
            "mel": (frames,),
            "keys": (len(header.layers), voice_frames + frames),
            "context": (sum(header.chunk_keys),),
            "codes": (frames // CODE_FRAMES - LOOKAHEAD_CODES,),
            "voice_mel": (voice_frames,),
            "voice_speaker": (),
        }
        for name, start in starts.items():
            if name not in tensors or tensors[name].shape[: len(start)] != start:
                raise BadInputError(f"{path} is incomplete: its {name} do not cover every chunk and step.")
        return cls(header, tensors)

    def write(self, path: Path) -> None:
        write_tensor_file(path, self.header, self.tensors)

    @property
    def turn(self) -> Turn:
        voice = VoicePrompt(*(self.tensors[f"voice_{part}"].numpy() for part in ("codes", "mel", "speaker")))
        return Turn(voice, self.tensors["codes"].numpy(), self.header.seed)

    def chunk(self, index: int) -> CapturedChunk:
        tensors = self.tensors
        frames, keys = (
            slice(*islice(accumulate(sizes, initial=0), index, index + 2))
            for sizes in (self.header.chunk_frames, self.header.chunk_keys)
        )
        return CapturedChunk(
            tensors["samples"][:, frames],
            tensors["hidden"][:, frames],
            tensors["velocities"][:, frames],
            tensors["conditions"][frames],
            tensors["mel"][frames],
            tensors["keys"].index_select(1, tensors["context"][keys]),
        )


class Recorder:
    """It only reads what the stage computes. Each turn has its own noise, so that training cannot memorise it."""

    def __init__(self, checkpoint: Checkpoint, key_step: int, layers: tuple[int, ...]) -> None:
        self._checkpoint, self._key_step, self._layers = checkpoint, key_step, layers
        self.synthesiser = Synthesiser(checkpoint, None, speakers=2, trace=True)  # so that no page is parked

    def size_bytes(self, turn: Turn) -> int:
        config, itemsize = self._checkpoint.config, self._checkpoint.dtype.itemsize
        frames = CODE_FRAMES * (len(turn.codes) + LOOKAHEAD_CODES)
        key = len(self._layers) * 2 * BRANCHES * config.estimator_heads * config.estimator_head_size * itemsize
        step = BRANCHES * (config.estimator_width + config.mel_bins) * itemsize + config.mel_bins * 4
        frame = self._checkpoint.options.flow_steps * step + config.mel_bins * (3 * itemsize + 4)
        return frames * (frame + key) + len(turn.voice.mel) * (key + config.mel_bins * 4)

    def capture(self, turn: Turn) -> Capture:
        checkpoint, pool = self._checkpoint, self.synthesiser.stage.pools["estimator"]
        layers = [self._key_step * checkpoint.config.estimator_blocks + layer for layer in self._layers]
        traces, keys, contexts = [], list[Tensor](), []
        key_in_slot = np.empty(pool.capacity + 1, np.int32)
        self.synthesiser.draw_noise(turn.seed)
        for speech in self.synthesiser.speak(turn):
            traces.append(trace := self._complete(speech))
            written, known = trace.slots[-len(trace.mel) :], sum(part.shape[1] for part in keys)
            key_in_slot[written] = known + np.arange(len(written))
            keys.append(torch.stack([pool.data[layer][torch.tensor(written)] for layer in layers]).cpu())
            contexts.append(key_in_slot[trace.slots])
        chunks, contexts = traces[1:], contexts[1:]  # the voice prompt leaves only its keys

        def by_step(name: str) -> Tensor:
            return torch.cat([torch.stack([getattr(step, name) for step in chunk.steps]) for chunk in chunks], dim=1)

        header = CaptureHeader(
            weights=checkpoint.fingerprint,
            times=tuple(self.synthesiser.models[0].estimator.times),
            key_step=self._key_step,
            layers=self._layers,
            seed=turn.seed,
            chunk_frames=tuple(len(chunk.mel) for chunk in chunks),
            chunk_keys=tuple(map(len, contexts)),
        )
        arrays = {f"voice_{name}": array for name, array in vars(turn.voice).items()} | {
            "codes": turn.codes,
            "mel": np.concatenate([chunk.mel for chunk in chunks]),
            "context": np.concatenate(contexts),
        }
        tensors = {name: torch.tensor(array) for name, array in arrays.items()} | {
            "samples": by_step("sample"),
            "hidden": by_step("hidden"),
            "velocities": by_step("velocities"),
            "conditions": torch.cat([chunk.steps[0].conditions for chunk in chunks]),
            "keys": torch.cat(keys, dim=1),
        }
        return Capture(header, tensors)

    def replay_error(self, capture: Capture) -> float:
        """Runs the capture's own codes and voice again. The largest difference in a velocity, over the largest."""
        stored, again = (each.tensors["velocities"].float() for each in (capture, self.capture(capture.turn)))
        return float((again - stored).abs().max() / stored.abs().max())

    def _complete(self, speech: Speech) -> Trace:
        if not speech.finite:
            raise BadInputError("Token2Wav's output is not finite, even in fp32. Check the checkpoint and the voices.")
        assert speech.trace
        assert len(speech.trace.steps) == self._checkpoint.options.flow_steps
        return speech.trace
