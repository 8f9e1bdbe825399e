"""Mel filters and Whisper's log-mel (SPEC 3.1)."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from duplex_model.engine import INPUT_RATE, Samples

WINDOW_SAMPLES = 400
HOP_SAMPLES = 160

Spectrogram = NDArray[np.float32]


@cache
def mel_filters(rate: int, fft_size: int, bins: int, top_hz: float = 8000.0) -> NDArray[np.float64]:
    """Slaney's triangles with unit area, [bins, fft_size // 2 + 1]. The scale is linear up to 1 kHz (mel 15)."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(top_hz / 1000) / log_step, bins + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * log_step))[:, None]
    low, peak, high = corners[:-2], corners[1:-1], corners[2:]
    hz = np.fft.rfftfreq(fft_size, 1 / rate)
    triangles = np.maximum(0, np.minimum((hz - low) / (peak - low), (high - hz) / (high - peak)))
    filters: NDArray[np.float64] = triangles * 2 / (high - low)
    return filters


@cache
def hann(size: int) -> NDArray[np.float64]:
    """The periodic Hann window."""
    return np.hanning(size + 1)[:-1]


def log_energies(padded: Samples, bins: int) -> Spectrogram:
    """log10 of the mel energies of every whole window in `padded`, [frames, bins]."""
    windows = sliding_window_view(padded, WINDOW_SAMPLES)[::HOP_SAMPLES]
    spectrum = np.fft.rfft(windows * hann(WINDOW_SAMPLES))
    power = spectrum.real**2 + spectrum.imag**2
    energies = power @ mel_filters(INPUT_RATE, WINDOW_SAMPLES, bins).T
    logs: Spectrogram = np.log10(np.maximum(energies, 1e-10)).astype(np.float32)
    return logs


def normalise(logs: Spectrogram, peak: float) -> Spectrogram:
    """Floors the energies 80 dB under `peak` and scales them as Whisper expects."""
    scaled: Spectrogram = (np.maximum(logs, np.float32(peak - 8)) + 4) / 4
    return scaled


def log_mel(samples: Samples, bins: int) -> Spectrogram:
    """A whole clip with the dynamic floor, [len(samples) // HOP_SAMPLES, bins]."""
    logs = log_energies(np.pad(samples, WINDOW_SAMPLES // 2, mode="reflect"), bins)[:-1]
    return normalise(logs, logs.max())
