"""Finds a checkpoint's folder, on disk or on the Hugging Face hub, and the files in it."""

import json
from pathlib import Path
from typing import Any

from duplex_model.errors import StartupError
from duplex_model.hub import download
from duplex_model.minicpmo.options import RELEASED_MODEL, RELEASED_REVISION

FULL_SIZE = Path(__file__).with_name("full_size")
"""The released model's configuration, without weights."""

TOKEN2WAV = "assets/token2wav"
OWN_VOICE = "assets/HT_ref_audio.wav"
RESTORE_FILES = "Download the checkpoint again, or point --model at a complete MiniCPM-o 4.5 folder."


def require(path: Path, fix: str = RESTORE_FILES) -> Path:
    if not path.is_file():
        raise StartupError(f"The checkpoint has no file {path}.", fix)
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(require(path).read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read as JSON: {error}.", RESTORE_FILES) from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object.", RESTORE_FILES)
    return content


def fetch(model: str, *, weights: bool, speech: bool) -> Path:
    patterns = ["config.json", "*processor_config.json", "tokenizer.json", "tokenizer_config.json"]
    patterns += [f"{TOKEN2WAV}/flow.yaml"] if speech else []
    if weights:
        patterns += ["model*.safetensors", "model.safetensors.index.json", OWN_VOICE]
        patterns += [f"{TOKEN2WAV}/*"] if speech else []
    return download(model, patterns, RELEASED_REVISION if model == RELEASED_MODEL else None)


def token2wav_folder(checkpoint: Path) -> Path:
    """The AWQ checkpoint has been published without one, and then takes the released model's."""
    if (checkpoint / TOKEN2WAV).is_dir() or not read_json(checkpoint / "config.json").get("quantization_config"):
        return checkpoint / TOKEN2WAV
    return download(RELEASED_MODEL, [f"{TOKEN2WAV}/*"], RELEASED_REVISION) / TOKEN2WAV
