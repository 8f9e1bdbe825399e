"""Voice activity, by Silero's ONNX model."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.errors import StartupError

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

FRAME_SAMPLES = 512
_CONTEXT_SAMPLES = 64  # the model sees the end of the frame before
# An orthonormal basis of the straight lines in a window. On a DC offset, steady or not, the model misses quiet speech.
_LINES = np.linalg.qr(np.vander(np.arange(_CONTEXT_SAMPLES + FRAME_SAMPLES), 2))[0].T.astype(np.float32, order="C")


def whole_frames(unframed: Samples, samples: Samples) -> tuple[list[Samples], Samples]:
    """Joins the two, and returns the whole frames and the remainder."""
    audio = np.concatenate([unframed, samples])
    whole = len(audio) - len(audio) % FRAME_SAMPLES
    return list(audio[:whole].reshape(-1, FRAME_SAMPLES)), audio[whole:]


class VoiceActivity:
    """The weights, which all calls share."""

    def __init__(self, session: "InferenceSession") -> None:
        self._session = session

    @classmethod
    def load(cls) -> "VoiceActivity":
        import onnxruntime

        # Importing the package would import torch, and limit it to one thread for the whole process.
        package = find_spec("silero_vad")
        path = Path(package.origin).parent / "data" / "silero_vad.onnx" if package and package.origin else None
        if path is None or not path.is_file():
            raise StartupError("Silero's voice activity model is missing.", "Run: pip install --upgrade silero-vad")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        return cls(onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]))

    def stream(self) -> Callable[[Samples], float]:
        """Returns one call's detector, which maps each next frame to its speech probability."""
        window = np.zeros(_CONTEXT_SAMPLES + FRAME_SAMPLES, np.float32)
        inputs = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(INPUT_RATE, np.int64)}

        def speech_probability(frame: Samples) -> float:
            if frame.shape != (FRAME_SAMPLES,):
                raise ValueError(f"A frame has {FRAME_SAMPLES} samples, not the shape {frame.shape}.")
            window[:_CONTEXT_SAMPLES] = window[-_CONTEXT_SAMPLES:] if "input" in inputs else frame[0]
            window[_CONTEXT_SAMPLES:] = frame
            inputs["input"] = (window - _LINES.dot(window).dot(_LINES))[None]
            probability, inputs["state"] = self._session.run(None, inputs)
            return float(probability.item())

        return speech_probability
