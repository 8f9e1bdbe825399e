"""Compares Token2Wav in fp16 with fp32 on a second of real speech, from the same noise."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from duplex_model.engine import INPUT_RATE
from duplex_model.minicpmo.nn.token2wav.config import CODE_FRAMES, FRAME_SAMPLES, MAX_CALL_CODES, SAMPLE_RATE
from duplex_model.minicpmo.nn.token2wav.model import Token2Wav
from duplex_model.minicpmo.processing.voice_prompt import Frontend, VoicePrompt
from duplex_model.minicpmo.runtime.token2wav import Prime, Token2WavStage, Vocode
from duplex_model.resources import ASSETS
from duplex_model.speech.media import read_audio
from duplex_model.speech.mel import mel_filters

_CLIP_SAMPLES = int(3.6 * INPUT_RATE)  # one chunk, after a prompt of the smallest padded size
_MEL_LIMIT = 1e-2  # about 1 dB at a real mel's peak. Another engine reports up to 4.2e-3 on the released weights
_LEVEL_LIMIT_DB = 1.0  # about the least change of level that can be heard
_RANGE_DB = 60  # below the loudest band. Anything quieter counts as silence
_BANDS, _WINDOW_SAMPLES = 80, 4 * FRAME_SAMPLES


@dataclass(frozen=True)
class Agreement:
    """A figure is infinite or NaN if fp16 overflowed."""

    mel_error: float  # the flow model's largest difference, over its largest magnitude
    level_error_db: float  # the vocoder's mean difference over the mel bands, in its worst frame

    @property
    def acceptable(self) -> bool:
        return self.mel_error <= _MEL_LIMIT and self.level_error_db <= _LEVEL_LIMIT_DB

    def __str__(self) -> str:
        return (
            f"the mel differs by {self.mel_error:.1e} (limit {_MEL_LIMIT:.0e}), "
            f"and the sound's spectrum by {self.level_error_db:.2f} dB (limit {_LEVEL_LIMIT_DB:g})"
        )


def compare(narrow: Token2Wav, wide: Token2Wav, frontend: Frontend) -> Agreement:
    """The vocoder integrates the pitch, so the least change in a mel shifts the phase, which nobody hears.

    So the flow models are compared by their mels, and both vocoders are given the same mel and the same source.
    """
    clip = frontend(read_audio(ASSETS / "default_voice.wav")[:_CLIP_SAMPLES])
    cut = len(clip.codes) - MAX_CALL_CODES
    prompt = VoicePrompt(clip.codes[:cut], clip.mel[: cut * CODE_FRAMES], clip.speaker)
    flow = partial(_mel, prompt=prompt, codes=clip.codes[cut:].tolist())
    with torch.no_grad(), _without_tf32():
        ours, expected = flow(narrow), flow(wide)
        mel = torch.from_numpy(expected)[None].to(wide.device)
        frames = torch.tensor([len(expected)], device=wide.device)
        noise = torch.randn(1, len(expected) * FRAME_SAMPLES, generator=torch.Generator().manual_seed(0))
        source = wide.vocoder.excite(wide.vocoder.pitch(mel, frames), noise.to(wide.device))
        (samples, finite), (wide_samples, _) = (each.vocoder.render(mel, source, frames) for each in (narrow, wide))
    level_error_db = level_difference_db(samples[0].cpu(), wide_samples[0].cpu()) if finite.item() else np.inf
    return Agreement(float(np.abs(ours - expected).max() / np.abs(expected).max()), level_error_db)


def level_difference_db(ours: Tensor, expected: Tensor) -> float:
    """Between two waveforms' mel spectra: the mean over the bands, in the frame where that is largest."""
    window = torch.hann_window(_WINDOW_SAMPLES)
    spectra = torch.stft(torch.stack([ours, expected]), len(window), FRAME_SAMPLES, window=window, return_complex=True)
    filters = torch.tensor(mel_filters(SAMPLE_RATE, len(window), _BANDS, SAMPLE_RATE / 2), dtype=torch.float32)
    levels = 10 * (filters @ spectra.abs().square() + torch.finfo(torch.float32).tiny).log10()
    levels = levels.clamp(min=levels[1].max() - _RANGE_DB)
    return float((levels[0] - levels[1]).abs().mean(0).max())


@contextmanager
def _without_tf32() -> Iterator[None]:
    """By default cuDNN would give the wide model no more digits than fp16 has."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def _mel(model: Token2Wav, prompt: VoicePrompt, codes: list[int]) -> NDArray[np.float32]:
    stage = Token2WavStage(model, None, speakers=1, voices=0, max_batch=1, trace=True, eager=True)
    state = stage.new_state()
    stage.plan([Prime(prompt, state)])()
    [speech] = stage.plan([Vocode(state, codes, final=False, seed=0)])()
    assert speech.trace
    return speech.trace.mel
