"""A tiny checkpoint, made able to speak and to follow the script."""

import json
import shutil
from pathlib import Path

import torch
import yaml

from duplex_bench.errors import BenchError
from duplex_model.errors import StartupError
from duplex_model.minicpmo.config import ModelConfig
from duplex_model.minicpmo.files import TOKEN2WAV, read_json
from duplex_model.minicpmo.loading.random_weights import RandomTensors
from duplex_model.synthetic.checkpoint import write_random_token2wav

_MOST_BYTES = 256 * 2**20
_ENCODER = {"output_size": 16, "attention_heads": 1, "linear_units": 32, "num_blocks": 1, "num_up_blocks": 1}
_ESTIMATOR = {"hidden_size": 32, "num_heads": 1, "head_dim": 16, "depth": 1}
_HIFT_SHAPES = {"conv_pre.bias": (16,), "f0_predictor.condnet.0.bias": (16,)}


def write_checkpoint(folder: Path, source: Path, speech_positions: int) -> None:
    """Copies the files of `source`, and adds a small random Token2Wav."""
    try:
        codes = ModelConfig.read(source).tts.audio_tokens - 1
    except StartupError as error:
        raise BenchError(f"{error.cause} Run this in a checkout, or give --checkpoint.") from error
    files = [path for path in source.iterdir() if path.is_file()]
    if sum(path.stat().st_size for path in files) > _MOST_BYTES:
        raise BenchError(f"A soak needs a tiny checkpoint, and '{source}' has over {_MOST_BYTES >> 20} MiB.")
    for path in files:
        shutil.copyfile(path, folder / path.name)
    config = read_json(source / "config.json")
    config["random_weights"] = True  # or the server would not follow the script
    config["tts_config"]["max_position_embeddings"] = speech_positions
    (folder / "config.json").write_text(json.dumps(config))
    (speech := folder / TOKEN2WAV).mkdir(parents=True)
    flow = {"vocab_size": codes, "encoder": _ENCODER, "decoder": {"estimator": _ESTIMATOR}}
    (speech / "flow.yaml").write_text(yaml.safe_dump({"flow": flow}))
    write_random_token2wav(speech, RandomTensors(torch.device("cpu")), _HIFT_SHAPES, voice_layers=0)
