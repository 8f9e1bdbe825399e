"""Measures what each narrower setting changes on a checkpoint, for `duplex-server check`.

The LLM's layers are loaded one at a time, so the unrounded model serves as the reference on a GPU that cannot hold it.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from duplex_model.engine import Samples
from duplex_model.minicpmo.config import POSITIONS_PER_UNIT, ModelConfig
from duplex_model.minicpmo.files import fetch, token2wav_folder
from duplex_model.minicpmo.kernels.layout import TILE_ROWS, Layout
from duplex_model.minicpmo.loading import quantisation, token2wav_check
from duplex_model.minicpmo.loading.checkpoint import Overlay, Shards, Tensors
from duplex_model.minicpmo.loading.devices import cache_dtype, model_dtype, open_device
from duplex_model.minicpmo.loading.token2wav_files import Token2WavFiles
from duplex_model.minicpmo.nn.audio import BLOCK_POSITIONS, AudioEncoder
from duplex_model.minicpmo.nn.decoder import LanguageModel
from duplex_model.minicpmo.nn.token2wav.model import Token2Wav
from duplex_model.minicpmo.nn.weights import Weights
from duplex_model.minicpmo.options import ModelOptions
from duplex_model.minicpmo.processing.mel import BLOCK_FRAMES, UNIT_SAMPLES, MelStream
from duplex_model.minicpmo.processing.tokenizer import AUDIO, Vocabulary
from duplex_model.minicpmo.runtime.graphs import lay_out

_PROMPT = "system\nYou are a helpful assistant.\n"
_ANSWER = (
    "The capital of France is Paris. It lies on the river Seine, in the north of the country, and about two million "
    "people live there. Many visitors come to see the Eiffel Tower and the paintings in the Louvre, or just to walk "
    "along the old streets. If you want to go, spring and autumn are good times, because the weather is mild and the "
    "queues are shorter. Would you like to know anything else about it?"
)
_UNIT_TOKENS = 4


@dataclass(frozen=True)
class LogitDifference:
    error: float  # the norm of the difference, over the norm of the reference
    same_top: int
    positions: int

    @classmethod
    def of(cls, ours: Tensor, expected: Tensor) -> "LogitDifference":
        same_top = int((ours.argmax(1) == expected.argmax(1)).sum())
        return cls(float((ours - expected).norm() / expected.norm()), same_top, len(expected))

    def __str__(self) -> str:
        return f"logit error {self.error:.1%}, same top token at {self.same_top} of {self.positions} steps"


class RoundingCosts:
    """Raises `StartupError` for a setting that the device or the checkpoint does not allow."""

    def __init__(self, options: ModelOptions, question: Samples) -> None:
        self._options, self._question = options, question
        self._folder = fetch(options.model, weights=True, speech=options.speech)

    def of_logits(self, options: ModelOptions) -> LogitDifference:
        """Of the `quantize` and `kv_cache` in `options`, against neither."""
        return LogitDifference.of(_scripted_logits(options, self._folder, self._question), self._unrounded_logits)

    def of_token2wav(self) -> token2wav_check.Agreement:
        files, device = Token2WavFiles.open(token2wav_folder(self._folder), None), open_device(self._options.device)
        narrow, wide = (
            Token2Wav(
                Weights(files.flow, device, dtype),
                Weights(files.hift, device, dtype),
                files.config,
                self._options.flow_steps,
            )
            for dtype in (torch.float16, torch.float32)
        )
        return token2wav_check.compare(narrow, wide, files.frontend)

    @cached_property
    def _unrounded_logits(self) -> Tensor:
        return _scripted_logits(replace(self._options, quantize="none", kv_cache="auto"), self._folder, self._question)


@torch.no_grad()
def _scripted_logits(options: ModelOptions, folder: Path, question: Samples) -> Tensor:
    """The logits at each decision of a call that listens to `question` and then speaks a fixed answer."""
    device, config = open_device(options.device), ModelConfig.read(folder, speech=False)
    stored, shards = cache_dtype(options, device), Shards(folder)
    tensors: Tensors = Overlay(shards, Path(options.weights).expanduser()) if options.weights else shards
    weights = Weights(tensors, device, model_dtype(options, device))
    form = "none" if options.quantize == "auto" else options.quantize
    _, rounding = quantisation.choose(form, shards.shapes, config, fp8_cache=options.kv_cache == "fp8")

    units = config.audio.positions // POSITIONS_PER_UNIT - 1  # until the encoder's cache would be emptied
    tokens, decisions = _script(Vocabulary.read(folder), config, -(-len(question) // UNIT_SAMPLES), units)
    seconds = np.pad(question, (0, units * UNIT_SAMPLES))[: units * UNIT_SAMPLES].reshape(units, -1)
    heard = _encode(
        AudioEncoder(weights, config.audio, config.llm.width, fp8_cache=rounding.fp8_cache),
        seconds,
        weights.device,
        stored,
    )

    sizes, ids = config.llm, np.array(tokens)
    llm = LanguageModel(weights["llm"], sizes, config.vocab_size, rounding, streamed=True)
    x = torch.from_numpy(llm.embeddings.rows(ids.clip(min=0))).view(weights.dtype).to(device)
    x[torch.from_numpy(ids == AUDIO).to(device)] = heard[: tokens.count(AUDIO)]
    caches = torch.empty(sizes.layers, len(x) + 1, *sizes.page_shape, dtype=stored, device=device)
    layout = _layout(len(x), len(x), TILE_ROWS * sizes.key_heads // sizes.heads, device, causal=True)
    hidden = llm.decoder(x, llm.decoder.rope(torch.arange(len(x), device=device)), caches, layout)
    return llm.head(hidden[decisions]).float().cpu()


def _script(vocabulary: Vocabulary, config: ModelConfig, listening: int, units: int) -> tuple[list[int], list[int]]:
    """A call's tokens (SPEC 5), and the positions after which the model would choose the next."""
    tokens = [
        vocabulary.im_start,
        *vocabulary.encode(_PROMPT),
        vocabulary.audio_start,
        vocabulary.audio_end,
        vocabulary.im_end,
    ]
    answer, decisions = vocabulary.encode(_ANSWER), list[int]()
    outputs = [[vocabulary.listen]] * listening + [
        [vocabulary.speak, *answer[start : start + _UNIT_TOKENS], vocabulary.chunk_eos]
        for start in range(0, len(answer), _UNIT_TOKENS)
    ]
    for output in outputs[:units]:
        tokens += [vocabulary.unit_start, *[AUDIO] * (POSITIONS_PER_UNIT // config.audio.pool_step)]
        decisions += range(len(tokens) - 1, len(tokens) - 1 + len(output))
        tokens += [*output, vocabulary.unit_end]
    return tokens, decisions


def _encode(encoder: AudioEncoder, seconds: Samples, device: torch.device, stored: torch.dtype) -> Tensor:
    config, stream, embeddings = encoder.config, MelStream(encoder.config.mel_bins), []
    caches = torch.empty(config.layers, config.positions + 1, *config.page_shape, dtype=stored, device=device)
    for unit, second in enumerate(seconds):
        stream, mel = stream.advance(second)
        padded = torch.from_numpy(np.pad(mel, ((0, BLOCK_FRAMES - len(mel)), (0, 0)))[None]).to(device)
        cached = unit * POSITIONS_PER_UNIT
        block = torch.tensor([[len(mel)], [cached], [int(unit > 0)]], device=device)
        layout = _layout(
            cached + POSITIONS_PER_UNIT, POSITIONS_PER_UNIT, TILE_ROWS, device, causal=False, stride=BLOCK_POSITIONS
        )
        embeddings.append(encoder(padded, block[0], block[1], block[2], caches, layout)[1][0])
    return torch.cat(embeddings)


def _layout(
    keys: int, rows: int, tile_rows: int, device: torch.device, *, causal: bool, stride: int | None = None
) -> Layout:
    arrays = lay_out([np.arange(1, keys + 1, dtype=np.int32)], [rows], tile_rows, causal=causal, stride=stride)
    slots, tiles, writes = (torch.from_numpy(arrays[name]).to(device) for name in ("slots", "tiles", "writes"))
    return Layout(slots, tiles, writes, causal)
