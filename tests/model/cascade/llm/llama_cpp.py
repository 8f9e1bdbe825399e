"""Runs llama.cpp's server on loopback, with SmolLM2-135M-Instruct converted to its file format."""

import json
import re
import struct
import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from tests.deploy.image import tool

download = partial(
    hf_hub_download, "HuggingFaceTB/SmolLM2-135M-Instruct", revision="12fd25f77366fa6b3b4b768ec3050bf629380bac"
)
TEMPLATES = Path(__file__).with_name("templates")
_ALIGNMENT = 32
_TENSOR_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
}


def write_gguf(path):
    config, tokenizer = (json.loads(Path(download(name)).read_bytes()) for name in ("config.json", "tokenizer.json"))
    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": config["num_hidden_layers"],
        "llama.context_length": config["max_position_embeddings"],
        "llama.embedding_length": config["hidden_size"],
        "llama.feed_forward_length": config["intermediate_size"],
        "llama.attention.head_count": config["num_attention_heads"],
        "llama.attention.head_count_kv": config["num_key_value_heads"],
        "llama.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "llama.rope.freq_base": float(config["rope_theta"]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in special else 1 for token in tokens],
        "tokenizer.ggml.merges": tokenizer["model"]["merges"],
        "tokenizer.ggml.bos_token_id": config["bos_token_id"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
    }
    tensors = load_file(download("model.safetensors"))
    head = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    for key, value in metadata.items():
        head += _packed(key) + struct.pack("<I", _type(value)) + _packed(value)
    data, head_size = bytearray(), config["hidden_size"] // config["num_attention_heads"]
    for name, tensor in tensors.items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and the checkpoint a head's halves
            tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        for theirs, ours in _TENSOR_NAMES.items():
            name = name.replace(theirs, ours)
        half = tensor.ndim > 1
        head += _packed(name) + struct.pack(f"<I{tensor.ndim}QIQ", tensor.ndim, *tensor.shape[::-1], half, len(data))
        data += (tensor.half() if half else tensor.float()).numpy().tobytes()
        data += bytes(-len(data) % _ALIGNMENT)
    with path.open("wb") as file:
        file.writelines([head, bytes(-len(head) % _ALIGNMENT), data])
    return path


def _type(value):
    return {int: 4, float: 6, str: 8, list: 9}[type(value)]


def _packed(value):
    if isinstance(value, list):
        kind = 5 if isinstance(value[0], int) else _type(value[0])  # token types are signed
        return struct.pack("<IQ", kind, len(value)) + b"".join(map(_packed, value))
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    return struct.pack("<I" if isinstance(value, int) else "<f", value)


@contextmanager
def llama_server(gguf, template, *flags):
    """Yields the address of the API once the model has loaded."""
    command = [tool("llama-server"), "--model", gguf, "--chat-template-file", template, "--offline", "--no-warmup"]
    command += ["--host", "127.0.0.1", "--port", "0", "--threads", "1", "--parallel", "1", "--ctx-size", "2048", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as process:
        try:
            log = ""
            for line in process.stdout:
                log += line
                if address := re.search(r"listening on (http://\S+)", line):
                    threading.Thread(target=process.stdout.read, daemon=True).start()
                    yield f"{address[1]}/v1"
                    return
            raise RuntimeError(f"llama-server exited with {process.wait()}:\n{log}")
        finally:
            process.kill()
