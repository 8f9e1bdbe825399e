"""Converts a Llama-style checkpoint to an ONNX graph with 8-bit weights, for `decoder` to run.

onnxruntime-genai has a builder for such graphs, but it needs torch and transformers and loads the whole model.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from duplex_model.cascade.llm.embedded.checkpoint import BLOCK, Architecture, Weights, read_json
from duplex_model.cascade.llm.embedded.decoder import EMBEDDINGS_FILE, GRAPH_FILE, MAX_POSITIONS, SIZES_FILE

_WEIGHTS_FILE = "weights.bin"
_ALIGNMENT = 1 << 16  # lets the runtime map each matrix by itself, and unmap it once it is repacked
_EMBEDDINGS = "model.embed_tokens"


def convert_network(source: Path, target: Path) -> None:
    sizes = Architecture.from_config(read_json(source / "config.json"))
    weights = Weights(source)
    # Outside the graph, so that only the rows of the tokens that occur are ever in memory.
    with (target / EMBEDDINGS_FILE).open("wb") as file:
        for rows in weights.chunks(f"{_EMBEDDINGS}.weight", sizes.vocabulary, sizes.width):
            file.write(rows.astype("<f2").tobytes())
    with (target / _WEIGHTS_FILE).open("wb") as file:
        (target / GRAPH_FILE).write_bytes(_Builder(sizes, weights, file).build())
    (target / SIZES_FILE).write_text(json.dumps(asdict(sizes)))


class _Builder:
    """Methods take and return the names of the graph's values. Matrices go to `file` as they are quantised."""

    def __init__(self, sizes: Architecture, weights: Weights, file: BinaryIO) -> None:
        self._sizes = sizes
        self._weights = weights
        self._file = file
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []

    def build(self) -> bytes:
        sizes = self._sizes
        angles = sizes.rotary_angles(MAX_POSITIONS)
        rotary = [self._constant(wave(angles).astype(np.float32)) for wave in (np.cos, np.sin)]
        x = "embeddings"
        for layer in range(sizes.layers):
            x = self._op("Add", x, self._attention(x, layer, rotary))
            x = self._op("Add", x, self._mlp(x, layer))
        x = self._norm(self._op("Gather", x, self._constant(np.array([-1], np.int64)), axis=1), "model.norm")
        x = self._linear(x, sizes.width, {_EMBEDDINGS if sizes.tied else "lm_head": sizes.vocabulary})
        self._nodes.append(helper.make_node("Identity", [x], ["logits"]))

        value, floats, integers = helper.make_tensor_value_info, TensorProto.FLOAT, TensorProto.INT32
        inputs = [
            value("embeddings", floats, [1, "tokens", sizes.width]),
            value("last_position", integers, [1]),
            value("length", integers, []),
        ]
        outputs = [value("logits", floats, [1, 1, sizes.vocabulary])]
        for index in range(2 * sizes.layers):  # each layer's keys, then its values
            inputs.append(value(f"past{index}", floats, [1, sizes.kv_heads, "window", sizes.head_size]))
            outputs.append(value(f"present{index}", floats, [1, sizes.kv_heads, "window", sizes.head_size]))
        graph = helper.make_graph(self._nodes, "chat", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())

    def _attention(self, x: str, layer: int, rotary: list[str]) -> str:
        sizes, name = self._sizes, f"model.layers.{layer}.self_attn"
        queries, keys = sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size
        x = self._norm(x, f"model.layers.{layer}.input_layernorm")
        x = self._linear(x, sizes.width, {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys})
        self._nodes.append(
            helper.make_node(
                "GroupQueryAttention",
                [x, "", "", f"past{2 * layer}", f"past{2 * layer + 1}", "last_position", "length", *rotary],
                [name, f"present{2 * layer}", f"present{2 * layer + 1}"],
                domain="com.microsoft",
                num_heads=sizes.heads,
                kv_num_heads=sizes.kv_heads,
                do_rotary=1,
            )
        )
        return self._linear(name, queries, {f"{name}.o_proj": sizes.width})

    def _mlp(self, x: str, layer: int) -> str:
        sizes, name = self._sizes, f"model.layers.{layer}.mlp"
        x = self._norm(x, f"model.layers.{layer}.post_attention_layernorm")
        gate = self._linear(x, sizes.width, {f"{name}.gate_proj": sizes.mlp_width})
        up = self._linear(x, sizes.width, {f"{name}.up_proj": sizes.mlp_width})
        silu = self._op("QuickGelu", gate, domain="com.microsoft", alpha=1.0)
        return self._linear(self._op("Mul", silu, up), sizes.mlp_width, {f"{name}.down_proj": sizes.width})

    def _norm(self, x: str, name: str) -> str:
        gain = self._constant(self._weights.vector(f"{name}.weight", self._sizes.width))
        return self._op("SimplifiedLayerNormalization", x, gain, axis=-1, epsilon=float(self._sizes.norm_epsilon))

    def _linear(self, x: str, columns: int, parts: dict[str, int]) -> str:
        """One matmul with the stacked matrices of `parts`, which maps each name to its number of rows."""
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        offset, rows, scales = self._file.tell(), sum(parts.values()), []
        for name, part_rows in parts.items():
            for chunk in self._weights.chunks(f"{name}.weight", part_rows, columns):
                blocks = chunk.reshape(-1, BLOCK)
                scale = np.maximum(np.abs(blocks).max(axis=1), 1e-20) / 127
                self._file.write((np.rint(blocks / scale[:, None]) + 128).astype(np.uint8).tobytes())
                scales.append(scale)
        matrix = self._stored(offset, TensorProto.UINT8, [rows, columns // BLOCK, BLOCK])
        offset = self._file.tell()
        self._file.write(np.concatenate(scales).astype("<f4").tobytes())
        x = self._op(
            "MatMulNBits",
            x,
            matrix,
            self._stored(offset, TensorProto.FLOAT, [rows, columns // BLOCK]),
            domain="com.microsoft",
            K=columns,
            N=rows,
            bits=8,
            block_size=BLOCK,
            accuracy_level=4,  # quantises the activations too, which selects the integer kernels
        )
        if not any(f"{name}.bias" in self._weights for name in parts):
            return x
        biases = [self._weights.vector(f"{name}.bias", part_rows) for name, part_rows in parts.items()]
        return self._op("Add", x, self._constant(np.concatenate(biases)))

    def _op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"value{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def _constant(self, array: NDArray[Any]) -> str:
        self._constants.append(numpy_helper.from_array(array, f"constant{len(self._constants)}"))
        return str(self._constants[-1].name)

    def _stored(self, offset: int, data_type: int, shape: list[int]) -> str:
        """A constant whose bytes are those written to the file since `offset`."""
        name = f"constant{len(self._constants)}"
        tensor = TensorProto(name=name, data_type=data_type, dims=shape, data_location=TensorProto.EXTERNAL)
        for key, value in {"location": _WEIGHTS_FILE, "offset": offset, "length": self._file.tell() - offset}.items():
            tensor.external_data.add(key=key, value=str(value))
        self._constants.append(tensor)
        return name
