"""Whisper's mel energies on a device. The FFT is a matrix product, which a graph can capture without cuFFT."""

import numpy as np
import torch
from torch import Tensor

from duplex_model.engine import INPUT_RATE
from duplex_model.speech.mel import HOP_SAMPLES, WINDOW_SAMPLES, hann, mel_filters


class LogEnergies:
    """`speech.mel.log_energies` for a batch, computed in `dtype`."""

    def __init__(self, bins: int, device: torch.device, dtype: torch.dtype) -> None:
        waves, filters = np.fft.rfft(np.diag(hann(WINDOW_SAMPLES))), mel_filters(INPUT_RATE, WINDOW_SAMPLES, bins).T
        self._waves = torch.tensor(np.hstack([waves.real, waves.imag]), dtype=dtype, device=device)
        self._filters = torch.tensor(np.vstack([filters, filters]), dtype=dtype, device=device)

    def __call__(self, padded: Tensor) -> Tensor:
        """[..., samples] to [..., whole windows, bins] in fp32."""
        windows = padded.to(self._waves.dtype).unfold(-1, WINDOW_SAMPLES, HOP_SAMPLES).contiguous()
        return ((windows @ self._waves).square() @ self._filters).clamp(min=1e-10).log10().float()
