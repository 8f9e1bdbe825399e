"""Compares our Token2Wav with the reference, `stepaudio2-minicpmo`, whose networks run here on the CPU.

The package's own streaming wrapper needs CUDA and torchaudio, so `ReferenceTurn` does its bookkeeping instead.
"""

import importlib
import importlib.metadata
import importlib.util
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import yaml
from torch import Tensor

from duplex_model.engine import Samples
from duplex_model.minicpmo.loading.checkpoint import TorchFile, read_tensors
from duplex_model.minicpmo.nn.token2wav.config import (
    CODE_FRAMES,
    LOOKAHEAD_CODES,
    MAX_CALL_CODES,
    OVERLAP_FRAMES,
    Token2WavConfig,
)
from duplex_model.minicpmo.nn.token2wav.model import Token2Wav
from duplex_model.minicpmo.nn.weights import Weights
from duplex_model.minicpmo.processing.voice_prompt import VoiceFrontend, VoicePrompt
from duplex_model.minicpmo.runtime.scheduler import Scheduler
from duplex_model.minicpmo.runtime.token2wav import Prime, Token2WavStage, Vocode

_VERSION = "0.1.1"
INSTALL = f"pip install --no-deps stepaudio2-minicpmo=={_VERSION} scipy einops"

# The reference's own figures. They are not imported from ours, so that a mistake in ours would show.
_OVERLAP_FRAMES, _OVERLAP_SAMPLES, _TAIL_FRAMES, _CACHED_FRAMES = 8, 3840, 100, 1000
_FLOW_CLASSES = (
    "cosyvoice2.flow.flow.CausalMaskedDiffWithXvec",
    "cosyvoice2.transformer.upsample_encoder_v2.UpsampleConformerEncoderV2",
    "cosyvoice2.flow.flow_matching.CausalConditionalCFM",
    "cosyvoice2.flow.decoder_dit.DiT",
)
_LIMITS = {"mel": 5e-3, "pitch": 1e-2, "waveform": 1e-2}


@dataclass(frozen=True)
class Difference:
    name: str
    error: float  # the largest difference, over the reference's largest magnitude
    limit: float

    @property
    def acceptable(self) -> bool:
        return self.error <= self.limit  # NaN is not


def is_installed() -> bool:
    try:
        version = importlib.metadata.version("stepaudio2-minicpmo")
    except importlib.metadata.PackageNotFoundError:
        return False
    return version == _VERSION and all(map(importlib.util.find_spec, ("scipy", "einops")))


async def compare(
    folder: Path, voice: Samples, speech: Samples, *, device: torch.device, dtype: torch.dtype, steps: int
) -> list[Difference]:
    """Synthesises the first two seconds of `speech` in `voice` with both, from a checkpoint's Token2Wav folder.

    The source integrates the pitch, so the least difference in it would shift the waveform's phase. Ours is therefore
    given the reference's pitch, and its own pitch is compared separately, on the reference's mel.
    """
    flow, hift = TorchFile(folder / "flow.pt"), TorchFile(folder / "hift.pt")
    config = Token2WavConfig.read(folder / "flow.yaml", hift.shapes)
    frontend = VoiceFrontend(folder, config.speaker_size)
    prompt, codes = frontend(voice), frontend(speech).codes.tolist()
    noise = torch.randn(config.mel_bins, _CACHED_FRAMES, generator=torch.Generator().manual_seed(0))
    reference = ReferenceTurn(Reference(folder, steps, noise), prompt)

    ours, *fallback = models = [
        Token2Wav(Weights(flow, device, each), Weights(hift, device, each), config, steps, noise, vocoder_noise=False)
        for each in dict.fromkeys([dtype, torch.float32])
    ]
    own_pitch = ours.vocoder.pitch
    pitch = torch.zeros(1, OVERLAP_FRAMES + MAX_CALL_CODES * CODE_FRAMES, device=device)
    for model in models:
        model.vocoder.pitch = lambda mel, frames: pitch[:, : mel.shape[1]]  # type: ignore[method-assign]
    stage = Token2WavStage(ours, next(iter(fallback), None), speakers=1, voices=1, max_batch=1, trace=True)
    scheduler, state = Scheduler(), stage.new_state()
    await scheduler.submit(stage, Prime(prompt, state), deadline=0)

    pairs: dict[str, list[tuple[Samples, Samples]]] = {name: [] for name in _LIMITS}
    for start, final in ((0, False), (MAX_CALL_CODES - LOOKAHEAD_CODES, True)):
        chunk = codes[start : start + MAX_CALL_CODES]
        expected = reference.speak(chunk, final)
        pitch.zero_()[0, : len(expected["f0"])] = torch.from_numpy(expected["f0"])
        vocoded = torch.from_numpy(expected["vocoded_mel"])[None].to(device)
        # Reading this back also waits for the copy into `pitch`, which the stage reads on another stream.
        f0 = own_pitch(vocoded, torch.tensor([vocoded.shape[1]], device=device))[0].cpu().numpy()
        result = await scheduler.submit(stage, Vocode(state, chunk, final, seed=0), deadline=0)
        assert result.trace is not None
        pairs["mel"].append((result.trace.mel, expected["mel"]))
        pairs["pitch"].append((f0, expected["f0"]))
        pairs["waveform"].append((result.samples, expected["samples"]))
    return [Difference(name, _error(pairs[name]), limit) for name, limit in _LIMITS.items()]


def _error(pairs: list[tuple[Samples, Samples]]) -> float:
    ours, expected = map(np.concatenate, zip(*pairs, strict=True))
    return float(np.abs(ours - expected).max() / np.abs(expected).max())


def _reference_class(path: str) -> Any:
    """A class by its dotted path. The package's `__init__` is skipped, since it imports torchaudio."""
    if "stepaudio2" not in sys.modules:
        spec = importlib.util.find_spec("stepaudio2")
        if spec is None or not is_installed():
            raise ModuleNotFoundError(f"The reference Token2Wav is missing: {INSTALL}")
        package = types.ModuleType("stepaudio2")
        package.__path__ = list(spec.submodule_search_locations or ())
        sys.modules["stepaudio2"] = package
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"stepaudio2.{module}"), name)


class _Builder(yaml.SafeLoader):
    """Knows the tags of `_FLOW_CLASSES` alone, since the file comes with a checkpoint."""

    def construct_network(self, node: yaml.MappingNode) -> Any:
        arguments = {str(name): value for name, value in self.construct_mapping(node, deep=True).items()}
        return _reference_class(node.tag.removeprefix("!new:"))(**arguments)


for _path in _FLOW_CLASSES:
    _Builder.add_constructor(f"!new:{_path}", _Builder.construct_network)


class Reference:
    """Loads a folder strictly. `noise` [mel bins, frames] replaces the solver's table."""

    def __init__(self, folder: Path, steps: int, noise: Tensor) -> None:
        self.steps = steps
        zeros = torch.zeros

        def zeros_unless_huge(*size: Any, **options: Any) -> Tensor:
            dimensions = size[0] if isinstance(size[0], tuple) else size
            return zeros(0) if np.prod(dimensions) > 10**7 else zeros(*size, **options)

        # The constructors reserve 2 GB of caches at the released sizes, which are replaced below.
        with mock.patch("torch.zeros", zeros_unless_huge):
            self.flow = yaml.load((folder / "flow.yaml").read_text(), _Builder)["flow"].eval()
        self.flow.load_state_dict(read_tensors(folder / "flow.pt"))
        solver, estimator = self.flow.decoder, self.flow.decoder.estimator
        depth, attention = len(estimator.blocks), estimator.blocks[0].attn
        estimator.att_cache_buffer = zeros(depth, 2, attention.num_heads, _CACHED_FRAMES, 2 * attention.head_dim)
        estimator.cnn_cache_buffer = zeros(depth, 2, 2 * estimator.in_proj.out_features, 2)
        solver.att_cache_buffer = zeros(steps, *estimator.att_cache_buffer.shape)
        solver.cnn_cache_buffer = zeros(steps, *estimator.cnn_cache_buffer.shape)
        solver.rand_noise = noise[None]

        tensors = read_tensors(folder / "hift.pt")
        pitch = _reference_class("flashcosyvoice.modules.hifigan.ConvRNNF0Predictor")(
            cond_channels=len(tensors["f0_predictor.condnet.0.bias"])
        )
        self.hift = _reference_class("flashcosyvoice.modules.hifigan.HiFTGenerator")(
            base_channels=len(tensors["conv_pre.bias"]), f0_predictor=pitch
        ).eval()
        self.hift.load_state_dict(tensors)


class ReferenceTurn:
    """One streamed turn, with the vocoder's noise at zero."""

    def __init__(self, reference: Reference, prompt: VoicePrompt) -> None:
        self._reference, self._prompt_frames = reference, len(prompt.mel)
        self._speaker = torch.from_numpy(prompt.speaker)[None]
        codes = torch.tensor([[*prompt.codes, 4218, 4218, 4218]])
        self._keep(
            reference.flow.setup_cache(codes, torch.from_numpy(prompt.mel)[None], self._speaker, reference.steps)
        )
        self._mel, self._source = torch.zeros(1, prompt.mel.shape[1], 0), torch.zeros(1, 1, 0)
        self._withheld: Samples | None = None

    def _keep(self, caches: dict[str, Tensor]) -> None:
        self._caches = {name: cache.clone() for name, cache in caches.items()}  # they alias shared buffers
        for name in ("estimator_att_cache", "conformer_att_cache"):
            cache = self._caches[name]
            if cache.shape[-2] > self._prompt_frames + _TAIL_FRAMES:
                ends = cache[..., : self._prompt_frames, :], cache[..., -_TAIL_FRAMES:, :]
                self._caches[name] = torch.cat(ends, dim=-2)

    @torch.inference_mode()
    def speak(self, codes: list[int], final: bool) -> dict[str, Samples]:
        """The call's `mel` [frames, mel bins], the `vocoded_mel` with its overlap, their `f0`, and `samples`."""
        flow, hift = self._reference.flow, self._reference.hift
        mel, caches = flow.inference_chunk(
            torch.tensor([codes]), self._speaker, self._caches, final, self._reference.steps
        )
        self._keep(caches)
        joined = torch.cat([self._mel, mel], dim=2)
        with mock.patch("torch.randn_like", torch.zeros_like):
            waveform, source = hift(joined, self._source)
        samples = waveform[0].numpy().copy()
        if self._withheld is not None:
            rising, falling = np.hamming(2 * _OVERLAP_SAMPLES).reshape(2, -1)
            samples[:_OVERLAP_SAMPLES] = samples[:_OVERLAP_SAMPLES] * rising + self._withheld * falling
        self._mel, self._source = joined[..., -_OVERLAP_FRAMES:], source[..., -_OVERLAP_SAMPLES:]
        self._withheld = samples[-_OVERLAP_SAMPLES:]
        return {
            "mel": mel[0].T.numpy(),
            "vocoded_mel": joined[0].T.numpy(),
            "f0": hift.f0_predictor(joined)[0].numpy(),
            "samples": samples if final else samples[:-_OVERLAP_SAMPLES],
        }
