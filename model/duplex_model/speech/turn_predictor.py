"""Serves a turn predictor that `duplex-train turns` has trained on Whisper. Training takes its features from here."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.speech import mel
from duplex_model.speech.offset import without_offset

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

FORMAT = 1
FORMAT_KEY = "duplex_turn_predictor"  # in the metadata of both files
SERVED_FILE, WEIGHTS_FILE = "turn-predictor.onnx", "turn-predictor.safetensors"
BINS = 80
BLOCK_SAMPLES = INPUT_RATE
WINDOW_BLOCKS = 8

_PEAK = 1.0  # of ordinary speech. Whisper takes it from the whole clip, which would tell a block of the future.


def whole_blocks(samples: Samples) -> Samples:
    """The last 8 s at most, padded in front so that the last block ends with the last sample."""
    samples = samples[-WINDOW_BLOCKS * BLOCK_SAMPLES :]
    return np.pad(samples, (-len(samples) % BLOCK_SAMPLES if len(samples) else BLOCK_SAMPLES, 0))


def block_features(samples: Samples) -> mel.Spectrogram:
    """The log-mel of one block or of its beginning, [bins, frames]."""
    padded = np.pad(without_offset(samples), mel.WINDOW_SAMPLES // 2, mode="reflect")
    windows = sliding_window_view(padded, mel.WINDOW_SAMPLES)[:: mel.HOP_SAMPLES][:-1]
    power = np.abs(np.fft.rfft(windows * mel.hann(mel.WINDOW_SAMPLES))) ** 2
    # `mel.log_energies` would wake the threads of NumPy's BLAS, which then spin on the cores that training needs.
    energies = np.einsum("bf,tf->bt", mel.mel_filters(INPUT_RATE, mel.WINDOW_SAMPLES, BINS), power)
    return mel.normalise(np.log10(np.maximum(energies, 1e-10)).astype(np.float32), _PEAK)


class TurnPredictor:
    def __init__(self, name: str, session: "InferenceSession") -> None:
        """Raises `ValueError` for another format."""
        if (found := session.get_modelmeta().custom_metadata_map[FORMAT_KEY]) != str(FORMAT):
            raise ValueError(f"it has format {found}, and this version reads format {FORMAT}")
        self.name, self._session = name, session

    def probability(self, samples: Samples) -> float:
        blocks = np.stack([block_features(block) for block in whole_blocks(samples).reshape(-1, BLOCK_SAMPLES)])
        (output,) = self._session.run(None, {"blocks": blocks})
        return float(output.item())
