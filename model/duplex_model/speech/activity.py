"""Voice activity, by Silero's model.

Every call runs it 31 times a second, on so little audio that most of an ONNX run is overhead. So the package's weights
are applied with numpy.
"""

import math
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

from duplex_model.engine import Samples
from duplex_model.errors import StartupError

FRAME_SAMPLES = 512
_WEIGHTS = "silero_vad_16k.safetensors"
_CONTEXT_SAMPLES = 64  # the model sees the end of the frame before
_WINDOW_SAMPLES = _CONTEXT_SAMPLES + FRAME_SAMPLES
_FFT_SAMPLES, _HOP_SAMPLES, _WIDTH = 256, 128, 128
_FFT_INPUTS = sliding_window_view(np.pad(np.arange(_WINDOW_SAMPLES), (0, 64), "reflect"), _FFT_SAMPLES)[
    ::_HOP_SAMPLES
].copy()
_ZERO, _HALF = np.array(0, np.float32), np.array(0.5, np.float32)  # numpy would convert a Python number each time
# An orthonormal basis of the straight lines in a window. On a DC offset, steady or not, the model misses quiet speech.
_LINES = np.linalg.qr(np.vander(np.arange(_WINDOW_SAMPLES), 2))[0].T.astype(np.float32, order="C")


def whole_frames(unframed: Samples, samples: Samples) -> tuple[list[Samples], Samples]:
    """Joins the two, and returns the whole frames and the remainder."""
    audio = np.concatenate([unframed, samples])
    whole = len(audio) - len(audio) % FRAME_SAMPLES
    return list(audio[:whole].reshape(-1, FRAME_SAMPLES)), audio[whole:]


class VoiceActivity:
    """The weights, which all calls share. Each layer is one matrix, for the positions that a frame really has."""

    def __init__(self, weights: Mapping[str, Samples]) -> None:
        self.taper = weights["stft_conv.weight"][0, 0] * np.float32(_FFT_SAMPLES)  # undoes the FFT's norm
        # The convolutions have 4, 2, 1 and 1 outputs. The other taps of the last two would meet only padding.
        taps = slice(0, 3), slice(0, 3), slice(1, 3), slice(1, 2)
        self.convolutions = [
            (np.concatenate(weights[f"conv{n}.weight"].T[used]).T.copy(), weights[f"conv{n}.bias"])
            for n, used in enumerate(taps, 1)
        ]
        # sigmoid(x) is (1 + tanh(x / 2)) / 2, so one tanh serves the input, forget, cell and output gates.
        halves = np.array([0.5, 0.5, 1, 0.5], np.float32).repeat(_WIDTH)
        self.gates = np.hstack([weights["lstm_cell.weight_ih"], weights["lstm_cell.weight_hh"]]) * halves[:, None]
        self.gate_bias = (weights["lstm_cell.bias_ih"] + weights["lstm_cell.bias_hh"]) * halves
        self.output, self.output_bias = weights["final_conv.weight"].ravel(), weights["final_conv.bias"].item()

    @classmethod
    def load(cls) -> "VoiceActivity":
        # Importing the package would import torch, and limit it to one thread for the whole process.
        package = find_spec("silero_vad")
        path = Path(package.origin).parent / "data" / _WEIGHTS if package and package.origin else None
        if path is None or not path.is_file():
            raise StartupError("Silero's voice activity model is missing.", "Run: pip install --upgrade silero-vad")
        return cls(load_file(path))

    def stream(self) -> Callable[[Samples], float]:
        """Returns one call's detector, which maps each next frame to its speech probability."""
        return _Stream(self).speech_probability


class _Stream:
    def __init__(self, model: VoiceActivity) -> None:
        self._model, self._started = model, False
        self._window = np.zeros(_WINDOW_SAMPLES, np.float32)
        # The inputs of the first two convolutions with their padding, and what each output sees of them.
        spectra, features = np.zeros((6, _FFT_SAMPLES // 2 + 1), np.float32), np.zeros((5, _WIDTH), np.float32)
        self._spectra, self._seen_spectra = spectra[1:5], _in_threes(spectra)
        self._features, self._seen_features = features[1:], _in_threes(features)[::2]
        self._recurrent = np.zeros(2 * _WIDTH, np.float32)  # the LSTM's input and its hidden state
        self._cell = np.zeros(_WIDTH, np.float32)

    def speech_probability(self, frame: Samples) -> float:
        if frame.shape != (FRAME_SAMPLES,):
            raise ValueError(f"A frame has {FRAME_SAMPLES} samples, not the shape {frame.shape}.")
        model, window = self._model, self._window
        window[:_CONTEXT_SAMPLES] = window[-_CONTEXT_SAMPLES:] if self._started else frame[0]
        window[_CONTEXT_SAMPLES:], self._started = frame, True
        self._encode(window - _LINES.dot(window).dot(_LINES))
        gates = np.tanh(model.gates.dot(self._recurrent) + model.gate_bias).reshape(4, _WIDTH)
        opened = gates * _HALF + _HALF
        self._cell = opened[1] * self._cell + opened[0] * gates[2]
        hidden = np.multiply(opened[3], np.tanh(self._cell), out=self._recurrent[_WIDTH:])
        return (1 + math.tanh((float(np.maximum(hidden, _ZERO).dot(model.output)) + model.output_bias) / 2)) / 2

    def _encode(self, window: Samples) -> None:
        (first, first_bias), (second, second_bias), (third, third_bias), (last, last_bias) = self._model.convolutions
        np.abs(np.fft.rfft(window.take(_FFT_INPUTS) * self._model.taper, norm="forward"), out=self._spectra)
        np.maximum((first @ self._seen_spectra)[..., 0] + first_bias, _ZERO, out=self._features)
        features = np.maximum((second @ self._seen_features)[..., 0] + second_bias, _ZERO)
        features = np.maximum(third.dot(features.ravel()) + third_bias, _ZERO)
        np.maximum(last.dot(features) + last_bias, _ZERO, out=self._recurrent[:_WIDTH])


def _in_threes(rows: Samples) -> Samples:
    """A view of each three rows in a row, as a column. BLAS would copy the weights for a product of matrices."""
    width = rows.shape[1]
    return sliding_window_view(rows.ravel(), 3 * width)[::width, :, None]
