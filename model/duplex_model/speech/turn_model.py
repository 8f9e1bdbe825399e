"""A model that hears whether a speaker has finished their turn: Smart Turn v3, or one from `duplex-train turns`."""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from duplex_model import hub
from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.errors import StartupError
from duplex_model.options import DEFAULT_TURN_MODEL, NO_TURN_MODEL
from duplex_model.speech import mel
from duplex_model.speech.offset import without_offset
from duplex_model.speech.turn_predictor import FORMAT_KEY, SERVED_FILE, WEIGHTS_FILE, TurnPredictor

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

HEARD_SAMPLES = 8 * INPUT_RATE

_DEFAULT_FILE = "smart-turn-v3.2-cpu.onnx"
_BINS = 80
_FIX = (
    "Give --turn-model a Smart Turn v3 model's hub name, folder or .onnx file, "
    f"the folder of a finished `duplex-train turns`, or {NO_TURN_MODEL}."
)


class TurnModel(Protocol):
    @property
    def name(self) -> str: ...

    def probability(self, samples: Samples) -> float:
        """That the turn is over. `samples` are its last 8 s at most, and end about 200 ms into a silence. Blocks."""


class SmartTurn:
    def __init__(self, name: str, session: "InferenceSession") -> None:
        self.name, self._session = name, session

    def probability(self, samples: Samples) -> float:
        (output,) = self._session.run(None, {"input_features": features(samples)})
        return float(output.item())


def features(samples: Samples) -> mel.Spectrogram:
    """Whisper's log-mel of the last 8 s, padded in front and scaled to unit variance, [1, bins, frames]."""
    samples = without_offset(samples[-HEARD_SAMPLES:])
    padded = np.pad(samples, (HEARD_SAMPLES - len(samples), 0))
    scaled = (padded - padded.mean()) / np.sqrt(padded.var() + 1e-7)
    # The frames that see only the padding are all the same, so one is computed.
    same = max(0, (HEARD_SAMPLES - len(samples) - mel.WINDOW_SAMPLES) // mel.HOP_SAMPLES)
    frames = mel.log_mel(scaled[same * mel.HOP_SAMPLES :], _BINS).T
    return np.ascontiguousarray(np.pad(frames, ((0, 0), (same, 0)), "edge")[None])


def load_turn_model(model: str) -> TurnModel:
    """`model` is a hub name, a folder or a file. Raises `StartupError`."""
    path = _locate(model)
    try:
        loaded = _open(path)
        probability = loaded.probability(np.zeros(INPUT_RATE, np.float32))
    except Exception as error:  # ONNX Runtime's errors have no common base
        reason = " ".join(str(error).split()).rstrip(".")
        raise StartupError(f"{path} does not work as a turn model: {reason}.", _FIX) from None
    if not 0 <= probability <= 1:
        raise StartupError(f"{path} gives {probability:g}, which is no probability.", _FIX)
    return loaded


def _open(path: Path) -> TurnModel:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    # On x86 without VNNI the default 8-bit products saturate, which changes Smart Turn's verdicts.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    kind = TurnPredictor if FORMAT_KEY in session.get_modelmeta().custom_metadata_map else SmartTurn
    return kind(path.stem, session)


def _locate(model: str) -> Path:
    if (path := Path(model).expanduser()).is_file():
        return path
    if path.suffix == ".onnx":
        raise StartupError(f"There is no file {model}.", _FIX)
    patterns = [_DEFAULT_FILE if model == DEFAULT_TURN_MODEL else "*.onnx"]
    return _file_in(hub.local_folder(model) or hub.converted(model, patterns, "turn1", _copy))


def _copy(source: Path, target: Path) -> None:
    shutil.copy(_file_in(source), target)


def _file_in(folder: Path) -> Path:
    if (folder / SERVED_FILE).is_file():
        return folder / SERVED_FILE
    if (folder / WEIGHTS_FILE).is_file():
        raise StartupError(f"{folder} has no {SERVED_FILE}. Only a predictor trained on Whisper can be served.", _FIX)
    files = sorted(folder.glob(_DEFAULT_FILE)) or sorted(folder.glob("*.onnx"))
    if len(files) != 1:
        raise StartupError(f"{folder} has {len(files)} .onnx files, where a turn model has one.", _FIX)
    return files[0]
