"""The sizes of Token2Wav: those that its files give, and those that the streaming scheme fixes (SPEC 8)."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from duplex_model.errors import StartupError

SAMPLE_RATE = 24000
FRAME_SAMPLES = 480
CODE_FRAMES = 2
SILENCE_CODE = 4218
LOOKAHEAD_CODES = 3
OVERLAP_FRAMES = 8  # the vocoder renders these twice, and blends the two
OVERLAP_SAMPLES = OVERLAP_FRAMES * FRAME_SAMPLES
TAIL_FRAMES = 100  # a cache is cut to the length of the voice prompt plus this

MAX_CALL_CODES = 28
MAX_PROMPT_CODES = 250
MAX_CACHED_FRAMES = MAX_PROMPT_CODES * CODE_FRAMES + TAIL_FRAMES

_RELEASED_VOCODER_WIDTH = 512
RESTORE_TOKEN2WAV = "Download the checkpoint's assets/token2wav folder again."
_FIXED_ENCODER_SETTINGS = {
    "pre_lookahead_len": LOOKAHEAD_CODES,
    "up_stride": CODE_FRAMES,
    "up_scale_factor": CODE_FRAMES,
    "input_layer": "linear",
    "pos_enc_layer_type": "rel_pos_espnet",
    "selfattention_layer_type": "rel_selfattn",
    "activation_type": "swish",
    "normalize_before": True,
}


class _DataLoader(yaml.SafeLoader):
    """Reads a tagged node as the plain data under it, so that a file can name no code to run."""

    def construct_untagged(self, tag: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return node.value


_DataLoader.add_multi_constructor("", _DataLoader.construct_untagged)


def _follow(value: Any, document: Mapping[str, Any]) -> Any:
    """Resolves `!ref <key>`, which stands for a top-level value."""
    if isinstance(value, str) and value.startswith("<") and value.endswith(">"):
        return document.get(value[1:-1], value)
    return value


def _section(parent: Mapping[str, Any], name: str, document: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _follow(value, document) for key, value in _follow(parent[name], document).items()}


@dataclass(frozen=True)
class Token2WavConfig:
    vocab_size: int
    speaker_size: int
    mel_bins: int
    encoder_width: int
    encoder_heads: int
    encoder_mlp_width: int
    encoder_blocks: int
    up_encoder_blocks: int
    encoder_key_bias: bool
    estimator_width: int
    estimator_heads: int
    estimator_head_size: int
    estimator_mlp_width: int
    estimator_blocks: int
    guidance: float
    vocoder_width: int
    pitch_width: int

    @classmethod
    def read(cls, flow_yaml: Path, hift_shapes: Mapping[str, tuple[int, ...]] | None = None) -> "Token2WavConfig":
        """The vocoder has no configuration file, so its widths come from the shapes in `hift.pt`."""
        try:
            return cls._parse(yaml.load(flow_yaml.read_bytes(), _DataLoader), hift_shapes or {})
        except KeyError as error:
            raise StartupError(f"{flow_yaml} lacks the key {error}.", RESTORE_TOKEN2WAV) from error
        except (OSError, yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
            raise StartupError(f"{flow_yaml} is unusable: {error}.", RESTORE_TOKEN2WAV) from error

    @classmethod
    def _parse(cls, document: Any, hift_shapes: Mapping[str, tuple[int, ...]]) -> "Token2WavConfig":
        flow = _section(document, "flow", document)
        encoder, decoder = _section(flow, "encoder", document), _section(flow, "decoder", document)
        estimator = _section(decoder, "estimator", document)
        for key, supported in _FIXED_ENCODER_SETTINGS.items():
            if encoder.get(key, supported) != supported:
                raise ValueError(f"the encoder's {key} is {encoder[key]!r}, and only {supported!r} is supported")

        def vocoder_width(bias: str) -> int:
            # A missing tensor is reported by name when the weights are checked.
            return (hift_shapes.get(bias) or (_RELEASED_VOCODER_WIDTH,))[0]

        # A key that may be left out has the default of the class that the file names.
        estimator_width = int(estimator["hidden_size"])
        return cls(
            vocab_size=int(flow["vocab_size"]),
            speaker_size=int(flow.get("spk_embed_dim", 192)),
            mel_bins=int(flow.get("output_size", 80)),
            encoder_width=int(encoder["output_size"]),
            encoder_heads=int(encoder.get("attention_heads", 4)),
            encoder_mlp_width=int(encoder.get("linear_units", 2048)),
            encoder_blocks=int(encoder.get("num_blocks", 6)),
            up_encoder_blocks=int(encoder.get("num_up_blocks", 4)),
            encoder_key_bias=bool(encoder.get("key_bias", True)),
            estimator_width=estimator_width,
            estimator_heads=int(estimator.get("num_heads", 8)),
            estimator_head_size=int(estimator.get("head_dim", 64)),
            estimator_mlp_width=int(estimator_width * float(estimator.get("mlp_ratio", 4))),
            estimator_blocks=int(estimator["depth"]),
            guidance=float(decoder.get("inference_cfg_rate", 0.7)),
            vocoder_width=vocoder_width("conv_pre.bias"),
            pitch_width=vocoder_width("f0_predictor.condnet.0.bias"),
        )
