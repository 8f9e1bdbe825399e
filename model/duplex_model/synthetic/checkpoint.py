"""Writes a checkpoint of random weights in the released layout, so that a benchmark can load it from a disk."""

import json
import shutil
import sys
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from safetensors.torch import save_file

from duplex_model.minicpmo.config import ModelConfig
from duplex_model.minicpmo.files import FULL_SIZE, TOKEN2WAV, read_json
from duplex_model.minicpmo.loading.random_weights import RandomTensors, stand_in_files
from duplex_model.minicpmo.nn.networks import Networks
from duplex_model.minicpmo.nn.token2wav.config import Token2WavConfig
from duplex_model.minicpmo.nn.token2wav.model import Token2Wav
from duplex_model.minicpmo.nn.weights import Manifest, Shape, Weights
from duplex_model.minicpmo.processing.voice_prompt import SPEAKER_BINS, SPEAKER_FILE, TOKENIZER_BINS, TOKENIZER_FILE

_META = torch.device("meta")
_SHARD_TENSORS = 128
_TOKENIZER_WIDTHS = (1280,) * 77  # 124 million weights, as the S3 tokenizer has
_SPEAKER_WIDTHS = (512,) * 28  # 7 million, as CAM++ has


def write_random_checkpoint(folder: Path, sizes: Path = FULL_SIZE) -> None:
    """Takes the configuration, and the tokenizer and `flow.yaml` if it has them, from the folder `sizes`."""
    speech = folder / TOKEN2WAV
    speech.mkdir(parents=True)
    files = stand_in_files()
    files |= {name: read_json(sizes / name) for name in files if (sizes / name).is_file()}
    files |= {name: read_json(sizes / name) for name in ("config.json", "preprocessor_config.json")}
    files["config.json"]["random_weights"] = True
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    own = sizes / TOKEN2WAV / "flow.yaml"
    shutil.copyfile(own if own.is_file() else FULL_SIZE / "flow.yaml", speech / "flow.yaml")

    random = RandomTensors(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    _write_shards(folder, random)
    write_random_token2wav(speech, random)


def write_random_token2wav(
    speech: Path, random: RandomTensors, hift_shapes: Mapping[str, Shape] | None = None, voice_layers: int | None = None
) -> None:
    """Adds weights to the `flow.yaml` in `speech`. By default the vocoder and the voice models are of full size."""
    config, flow, hift = Token2WavConfig.read(speech / "flow.yaml", hift_shapes), Manifest(), Manifest()
    Token2Wav(Weights(flow, _META, torch.float32), Weights(hift, _META, torch.float32), config, steps=1)
    for file, manifest in {"flow.pt": flow, "hift.pt": hift}.items():
        torch.save({name: random(name, shape).cpu() for name, shape in manifest.items()}, speech / file)
    onnx.save(_speech_tokenizer(_TOKENIZER_WIDTHS[:voice_layers], config.vocab_size), speech / TOKENIZER_FILE)
    onnx.save(_speaker_encoder(_SPEAKER_WIDTHS[:voice_layers], config.speaker_size), speech / SPEAKER_FILE)


def _write_shards(folder: Path, random: RandomTensors) -> None:
    manifest = Manifest()
    Networks(Weights(manifest, _META, torch.bfloat16), ModelConfig.read(folder), speech=True)
    shards = {name: f"model-{index // _SHARD_TENSORS:05}.safetensors" for index, name in enumerate(manifest)}
    for shard in set(shards.values()):
        names = [name for name in manifest if shards[name] == shard]
        save_file({name: random(name, manifest[name]).bfloat16().cpu() for name in names}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def _speech_tokenizer(hidden: tuple[int, ...], vocab_size: int) -> onnx.ModelProto:
    before = [
        helper.make_node("AveragePool", ["feats"], ["pooled"], kernel_shape=[3], strides=[4], pads=[1, 1]),
        helper.make_node("Transpose", ["pooled"], ["x0"], perm=[0, 2, 1]),
    ]
    after = [helper.make_node("ArgMax", ["y"], ["output"], axis=2, keepdims=0)]
    inputs = [("feats", TensorProto.FLOAT, [1, TOKENIZER_BINS, "T"]), ("feats_length", TensorProto.INT32, [1])]
    widths = TOKENIZER_BINS, *hidden, vocab_size
    return _dense_model(before, widths, after, inputs, ("output", TensorProto.INT64, [1, "codes"]))


def _speaker_encoder(hidden: tuple[int, ...], speaker_size: int) -> onnx.ModelProto:
    after = [helper.make_node("ReduceMean", ["y"], ["output"], axes=[1], keepdims=0)]
    inputs = [("x0", TensorProto.FLOAT, [1, "T", SPEAKER_BINS])]
    widths = SPEAKER_BINS, *hidden, speaker_size
    return _dense_model([], widths, after, inputs, ("output", TensorProto.FLOAT, [1, speaker_size]))


def _dense_model(
    before: list[onnx.NodeProto],
    widths: tuple[int, ...],
    after: list[onnx.NodeProto],
    inputs: list[Any],
    output: Any,
) -> onnx.ModelProto:
    """Takes every frame from `x0` to `y` through all its weights, and so costs what a real model of that size does."""
    rng, nodes, weights = np.random.default_rng(0), [*before], []
    for i, shape in enumerate(pairwise(widths)):
        weights.append(numpy_helper.from_array(rng.standard_normal(shape, np.float32) / shape[0] ** 0.5, f"w{i}"))
        nodes.append(helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"product{i}"]))
        nodes.append(helper.make_node("Tanh", [f"product{i}"], ["y" if i == len(widths) - 2 else f"x{i + 1}"]))
    described = [helper.make_tensor_value_info(*spec) for spec in (*inputs, output)]
    graph = helper.make_graph(nodes + after, "random", described[:-1], described[-1:], weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


if __name__ == "__main__":
    write_random_checkpoint(*map(Path, sys.argv[1:]))
