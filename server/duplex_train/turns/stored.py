"""A predictor on a named backbone, and the file with its trained tensors."""

from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from duplex_model import hub
from duplex_model.errors import StartupError
from duplex_model.minicpmo.loading.devices import open_device
from duplex_model.speech.turn_predictor import FORMAT, FORMAT_KEY, WEIGHTS_FILE
from duplex_train.turns.backbone import Backbone
from duplex_train.turns.minicpmo import MiniCPMO
from duplex_train.turns.predictor import Predictor
from duplex_train.turns.whisper import Whisper

_BACKBONES: dict[str, Callable[[str, torch.device], Backbone]] = {"whisper": Whisper, "minicpmo": MiniCPMO}


def device_named(name: str) -> torch.device:
    return open_device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)


def untrained(backbone: str, model: str, device: str) -> Predictor:
    folder = hub.local_folder(model)
    return Predictor(_BACKBONES[backbone](str(folder.resolve()) if folder else model, device_named(device)))


def save(predictor: Predictor, folder: Path) -> None:
    backbone = predictor.backbone
    about = {"backbone": backbone.kind, "model": as_text(backbone.model), "fingerprint": backbone.fingerprint}
    (folder / WEIGHTS_FILE).write_bytes(safetensors.torch.save(predictor.trained(), {FORMAT_KEY: str(FORMAT), **about}))


def load(folder: Path, model: str | None, device: str) -> Predictor:
    path, fix = folder / WEIGHTS_FILE, "Give the --out of a finished `duplex-train turns`."
    try:
        with safe_open(path, "pt") as file:
            about = file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{path} cannot be read: {error}.", fix) from None
    if about.get(FORMAT_KEY) != str(FORMAT):
        raise StartupError(f"{path} has format {about.get(FORMAT_KEY)}, and this version reads format {FORMAT}.", fix)
    predictor = untrained(about["backbone"], model or about["model"], device)
    if predictor.backbone.fingerprint != about["fingerprint"]:
        cause = f"{path} was trained on other weights than those of {predictor.backbone.model}."
        raise StartupError(cause, "Give --model the ones that it was trained on.")
    predictor.restore(safetensors.torch.load_file(path))
    return predictor


def as_text(name: object) -> str:
    """A file's name need not be UTF-8."""
    return str(name).encode(errors="replace").decode()
