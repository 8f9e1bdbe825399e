"""Converts a Whisper in Hugging Face format to CTranslate2's, with 8-bit weights.

CTranslate2's converter and its model specifications import torch, so its file is written here. The library reads
every earlier version of that file. The GPU's Whisper reads the same folder.
"""

import json
import math
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from duplex_model import hub
from duplex_model.errors import StartupError

PATTERNS = ("*.json", "model.safetensors", "model-*.safetensors")
RECIPE = "ct2-int8-1"

_FILE_VERSION = 6
_SPEC_REVISION = 3
_TYPES = ("float32", "int8", "int16")  # in the order of their codes
_GELU = 3
_MULTILINGUAL_TOKENS = 51_865  # the models for English alone have one fewer

Array = NDArray[Any]
Variables = Iterator[tuple[str, Array]]
Reader = Callable[[str], Array]


class WhisperVocabulary:
    """The tokens of a converted folder."""

    def __init__(self, folder: Path) -> None:
        self.tokens: list[str] = json.loads((folder / "vocabulary.json").read_bytes())
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        self.end, self.no_speech = self.ids["<|endoftext|>"], self.ids["<|notimestamps|>"] - 1  # which has two names
        settings = json.loads((folder / "config.json").read_bytes())
        self.suppressed: list[int] = settings["suppress_ids"]
        self.suppressed_first: list[int] = settings["suppress_ids_begin"]
        self.language_ids: list[int] = settings["lang_ids"]
        self.multilingual = len(self.tokens) >= _MULTILINGUAL_TOKENS and "" in self.ids  # as CTranslate2 has it
        codes = sorted(self.tokens[i][2:-2] for i in self.language_ids)
        self.languages = tuple(codes) if self.multilingual else ("en",)

    def prompt(self, language: str) -> list[str]:
        task = [f"<|{language}|>", "<|transcribe|>"] if self.multilingual else []
        return ["<|startoftranscript|>", *task, "<|notimestamps|>"]


def converted(model: str) -> Path:
    """The converted folder of a hub name or a folder. Raises `StartupError`."""
    try:
        return hub.converted(model, PATTERNS, RECIPE, convert)
    except ValueError as error:
        raise StartupError(
            f"{model} cannot be used to recognise speech: {error}.",
            "Choose a Whisper in Hugging Face format with safetensors weights, such as openai/whisper-base."
            + hub.if_damaged(model),
        ) from None


def convert(source: Path, target: Path) -> None:
    """Raises `ValueError`, with a reason that completes "cannot be used: ...", if `source` is no whole Whisper."""
    import ml_dtypes  # noqa: F401 - gives numpy the bfloat16 that some checkpoints are stored in
    from safetensors import SafetensorError, safe_open

    config = _json(source / "config.json")
    if config.get("model_type") != "whisper":
        raise ValueError(f"it is not a Whisper model (its config.json has model_type {config.get('model_type')!r})")
    shards = sorted(set(_json(source / "model.safetensors.index.json").get("weight_map", {}).values()))
    if (source / "model.safetensors").is_file() or not shards:
        shards = ["model.safetensors"]
    if missing := [shard for shard in shards if not (source / shard).is_file()]:
        raise ValueError(f"it has no {missing[0]}")
    try:
        _write_text_files(source, target, config)
        with ExitStack() as stack:
            files = [stack.enter_context(safe_open(source / shard, "numpy")) for shard in shards]
            places = {key.removeprefix("model."): (file, key) for file in files for key in file.keys()}  # noqa: SIM118

            def read(name: str) -> Array:
                file, key = places[name]
                return np.asarray(file.get_tensor(key), np.float32)

            tied = "proj_out.weight" not in places or config.get("tie_word_embeddings", True)
            write_model(target, config, read, tied=tied)
    except KeyError as error:
        raise ValueError(f"its files lack {error}") from None
    except SafetensorError as error:
        raise ValueError(f"its weights are damaged ({error})") from None


def _json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _write_text_files(source: Path, target: Path, config: dict[str, Any]) -> None:
    if tokenizer := _json(source / "tokenizer.json"):
        ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    else:
        ids = _json(source / "vocab.json") | _json(source / "added_tokens.json")
    if "<|notimestamps|>" not in ids:
        raise ValueError("it has no Whisper tokenizer")
    tokens = {index: token for token, index in ids.items()}
    first_time = ids["<|notimestamps|>"] + 1  # older tokenizers leave the timestamps out
    vocabulary = [tokens.get(i, f"<|{(i - first_time) * 0.02:.2f}|>") for i in range(config["vocab_size"])]
    generation = config | _json(source / "generation_config.json")
    settings = {
        "suppress_ids": generation.get("suppress_tokens") or [],
        "suppress_ids_begin": generation.get("begin_suppress_tokens") or [],
        "lang_ids": list(range(ids["<|startoftranscript|>"] + 1, ids["<|translate|>"])),
    }
    (target / "vocabulary.json").write_text(json.dumps(vocabulary))
    (target / "config.json").write_text(json.dumps(settings))


def _quantised(name: str, weight: Array) -> Variables:
    rows = weight.reshape(len(weight), -1)
    peaks = np.abs(rows).max(axis=1)
    scales = 127 / np.where(peaks > 1e-30, peaks, 127)
    yield f"{name}/weight", np.rint(rows * scales[:, None]).astype(np.int8).reshape(weight.shape)
    yield f"{name}/weight_scale", scales


def _variables(config: dict[str, Any], read: Reader, tied: bool) -> Variables:
    def linear(name: str, *parts: str) -> Variables:
        weights = [read(f"{part}.weight") for part in parts]
        yield from _quantised(name, np.concatenate(weights))
        biases = [
            np.zeros(len(weight), np.float32) if part.endswith("k_proj") else read(f"{part}.bias")
            for part, weight in zip(parts, weights, strict=True)
        ]
        yield f"{name}/bias", np.concatenate(biases)

    def norm(name: str, part: str) -> Variables:
        yield f"{name}/layer_norm/gamma", read(f"{part}.weight")
        yield f"{name}/layer_norm/beta", read(f"{part}.bias")

    def attention(name: str, part: str, *fused: tuple[str, ...]) -> Variables:
        yield from norm(name, f"{part}_layer_norm")
        for index, group in enumerate(fused):
            yield from linear(f"{name}/linear_{index}", *(f"{part}.{role}_proj" for role in group))

    for side in ("encoder", "decoder"):
        yield f"{side}/num_heads", np.array(config[f"{side}_attention_heads"], np.int16)
        yield f"{side}/position_encodings/encodings", read(f"{side}.embed_positions.weight")
        yield from norm(side, f"{side}.layer_norm")
        for index in range(config[f"{side}_layers"]):
            name, part = f"{side}/layer_{index}", f"{side}.layers.{index}"
            yield from attention(f"{name}/self_attention", f"{part}.self_attn", ("q", "k", "v"), ("out",))
            if side == "decoder":
                yield from attention(f"{name}/attention", f"{part}.encoder_attn", ("q",), ("k", "v"), ("out",))
            yield from norm(f"{name}/ffn", f"{part}.final_layer_norm")
            yield from linear(f"{name}/ffn/linear_0", f"{part}.fc1")
            yield from linear(f"{name}/ffn/linear_1", f"{part}.fc2")
    yield from linear("encoder/conv1", "encoder.conv1")
    yield from linear("encoder/conv2", "encoder.conv2")
    yield from _quantised("decoder/embeddings", read("decoder.embed_tokens.weight"))
    if not tied:
        yield from _quantised("decoder/projection", read("proj_out.weight"))
    for name, value in {"activation": _GELU, "pre_norm": 1, "scale_embeddings": 0}.items():
        yield f"decoder/{name}", np.array(value, np.int8)


def _write_string(file: BinaryIO, text: str) -> None:
    file.write(struct.pack("H", len(text) + 1) + text.encode() + b"\0")


def write_model(folder: Path, config: dict[str, Any], read: Reader, *, tied: bool) -> None:
    """Writes one variable at a time, so that a large model is never whole in memory."""
    with (folder / "model.bin").open("wb") as file:
        file.write(struct.pack("I", _FILE_VERSION))
        _write_string(file, "WhisperSpec")
        file.write(struct.pack("II", _SPEC_REVISION, 0))
        count_offset, count = file.tell() - 4, 0
        for name, value in _variables(config, read, tied):
            _write_string(file, name)
            code = _TYPES.index(value.dtype.name)
            file.write(struct.pack(f"=B{value.ndim}IBI", value.ndim, *value.shape, code, value.nbytes))
            file.write(value.tobytes())
            count += 1
        aliases = ["weight", "weight_scale"] if tied else []
        file.write(struct.pack("I", len(aliases)))
        for alias in aliases:
            _write_string(file, f"decoder/projection/{alias}")
            _write_string(file, f"decoder/embeddings/{alias}")
        file.seek(count_offset)
        file.write(struct.pack("I", count))


def read_model(folder: Path) -> dict[str, Array]:
    """What `write_model` wrote, without the aliases. Raises `ValueError` or `IndexError` if the file is damaged."""
    with (folder / "model.bin").open("rb") as file:

        def read(dtype: str, *shape: int) -> Array:
            return np.frombuffer(file.read(math.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)

        def read_string() -> str:
            return file.read(int(read("H")))[:-1].decode()

        read("I"), read_string(), read("I")  # the versions
        variables = {}
        for _ in range(read("I")):
            name, shape, code = read_string(), read("I", int(read("B"))).tolist(), int(read("B"))
            if read("I") != math.prod(shape) * np.dtype(_TYPES[code]).itemsize:
                raise ValueError(f"{file.name} is damaged.")
            variables[name] = read(_TYPES[code], *shape)
        return variables
