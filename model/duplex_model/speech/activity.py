"""Voice activity, by Silero's model.

Every call runs it 31 times a second, on so little audio that most of an ONNX run is overhead. So the package's weights
are applied with numpy.
"""

import math
from collections.abc import Callable, Mapping, Sequence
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
_FIRST_TAPS = sliding_window_view(np.arange(6), 3).copy()  # the positions that each output of a convolution sees
_SECOND_TAPS = _FIRST_TAPS[::2].copy()
_ZERO, _HALF = np.array(0, np.float32), np.array(0.5, np.float32)  # numpy would convert a Python number each time
# An orthonormal basis of the straight lines in a window. On a DC offset, steady or not, the model misses quiet speech.
_LINES = np.linalg.qr(np.vander(np.arange(_WINDOW_SAMPLES), 2))[0].T.astype(np.float32, order="C")

Detector = Callable[[Samples], float]
"""Maps each next frame of one stream to its speech probability."""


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
            (np.concatenate(weights[f"conv{n}.weight"].T[used]).copy(), weights[f"conv{n}.bias"])
            for n, used in enumerate(taps, 1)
        ]
        # sigmoid(x) is (1 + tanh(x / 2)) / 2, so one tanh serves the input, forget, cell and output gates.
        halves = np.array([0.5, 0.5, 1, 0.5], np.float32).repeat(_WIDTH)
        self.input_gates = weights["lstm_cell.weight_ih"] * halves[:, None]
        self.hidden_gates = weights["lstm_cell.weight_hh"] * halves[:, None]
        self.gate_bias = (weights["lstm_cell.bias_ih"] + weights["lstm_cell.bias_hh"]) * halves
        self.output, self.output_bias = weights["final_conv.weight"].ravel(), weights["final_conv.bias"].item()
        self.encoded_silence = self.encode(np.zeros((1, _WINDOW_SAMPLES), np.float32))

    @classmethod
    def load(cls) -> "VoiceActivity":
        # Importing the package would import torch, and limit it to one thread for the whole process.
        package = find_spec("silero_vad")
        path = Path(package.origin).parent / "data" / _WEIGHTS if package and package.origin else None
        if path is None or not path.is_file():
            raise StartupError("Silero's voice activity model is missing.", "Run: pip install --upgrade silero-vad")
        return cls(load_file(path))

    def stream(self) -> Detector:
        """Returns one call's detector."""
        return _Stream(self)

    def encode(self, windows: Samples) -> Samples:
        """What each window adds to the LSTM's gates."""
        (first, first_bias), *others = self.convolutions
        count, level = len(windows), windows - windows.dot(_LINES.T).dot(_LINES)
        # The inputs of the first two convolutions, with their padding.
        spectra = np.zeros((count, 6, _FFT_SAMPLES // 2 + 1), np.float32)
        features = np.zeros((count, 5, _WIDTH), np.float32)
        np.abs(np.fft.rfft(level.take(_FFT_INPUTS, 1) * self.taper, norm="forward"), out=spectra[:, 1:5])
        outputs = spectra.take(_FIRST_TAPS, 1).reshape(-1, len(first)).dot(first) + first_bias
        np.maximum(outputs.reshape(count, -1, _WIDTH), _ZERO, out=features[:, 1:])
        encoded: Samples = features.take(_SECOND_TAPS, 1)
        for weight, bias in others:
            encoded = np.maximum(encoded.reshape(-1, len(weight)).dot(weight) + bias, _ZERO)
        gates: Samples = (self.input_gates @ encoded[..., None])[..., 0] + self.gate_bias
        return gates


def speech_probabilities(detector: Detector, frames: Sequence[Samples]) -> list[float]:
    """The same as a call for each frame. Silero's model then reads most of its weights once, which is far cheaper."""
    return detector.run(frames) if frames and isinstance(detector, _Stream) else list(map(detector, frames))


class _Stream:
    def __init__(self, model: VoiceActivity) -> None:
        self._model = model
        self._context: Samples | None = None
        self._hidden, self._cell = np.zeros((2, _WIDTH), np.float32)

    def __call__(self, frame: Samples) -> float:
        if frame.shape != (FRAME_SAMPLES,):
            raise ValueError(f"A frame has {FRAME_SAMPLES} samples, not the shape {frame.shape}.")
        return self.run([frame])[0]

    def run(self, frames: Sequence[Samples]) -> list[float]:
        model = self._model
        context = np.full(_CONTEXT_SAMPLES, frames[0][0]) if self._context is None else self._context
        audio = np.concatenate([context, *frames], dtype=np.float32)
        self._context, strides = audio[-_CONTEXT_SAMPLES:], (FRAME_SAMPLES * audio.itemsize, audio.itemsize)
        if audio.dot(audio):
            inputs = model.encode(np.ndarray((len(frames), _WINDOW_SAMPLES), audio.dtype, audio, 0, strides))
        else:  # as when an echo is muted
            inputs = model.encoded_silence.repeat(len(frames), 0)
        hidden = np.empty((len(frames), _WIDTH), np.float32)
        for index in range(len(frames)):
            gates = np.tanh(model.hidden_gates.dot(self._hidden) + inputs[index]).reshape(4, _WIDTH)
            opened = gates * _HALF + _HALF
            self._cell = opened[1] * self._cell + opened[0] * gates[2]
            self._hidden = np.multiply(opened[3], np.tanh(self._cell), out=hidden[index])
        logits = np.maximum(hidden, _ZERO).dot(model.output).tolist()
        return [(1 + math.tanh((logit + model.output_bias) / 2)) / 2 for logit in logits]
