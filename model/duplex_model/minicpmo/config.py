"""The sizes of a checkpoint, from `config.json` and `preprocessor_config.json`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from duplex_model.errors import StartupError
from duplex_model.minicpmo.files import RESTORE_FILES, read_json

POSITIONS_PER_UNIT = 50
"""The audio encoder's positions for one second."""

# Other values select computations that this implementation does not have. An absent key has the value given here.
_REQUIRED: dict[str, Any] = {
    "attention_bias": False,
    "audio_chunk_length": 1.0,
    "drop_vision_last_layer": False,
    "hidden_act": "silu",
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "audio_config.activation_function": "gelu",
    "vision_config.hidden_act": "gelu_pytorch_tanh",
    "tts_config.attention_type": "full_attention",
    "tts_config.condition_type": "hidden_text_merge",
    "tts_config.interleaved": False,
    "tts_config.normalize_projected_hidden": True,
    "tts_config.num_vq": 1,
}


@dataclass(frozen=True)
class DecoderConfig:
    layers: int
    width: int
    mlp_width: int
    heads: int
    key_heads: int
    head_size: int
    rope_theta: float
    eps: float
    norm_heads: bool

    @property
    def page_shape(self) -> tuple[int, int, int]:
        return 2, self.key_heads, self.head_size


@dataclass(frozen=True)
class AudioConfig:
    layers: int
    width: int
    mlp_width: int
    heads: int
    mel_bins: int
    positions: int
    pool_step: int

    @property
    def page_shape(self) -> tuple[int, int, int]:
        return 2, self.heads, self.width // self.heads


@dataclass(frozen=True)
class VisionConfig:
    layers: int
    width: int
    mlp_width: int
    heads: int
    eps: float
    patch_pixels: int
    table_side: int  # of the square table of position embeddings
    piece_pixels: int  # the side of a square piece
    queries: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


@dataclass(frozen=True)
class SpeechConfig:
    decoder: DecoderConfig
    text_tokens: int
    audio_tokens: int  # the last one is EOS
    audio_bos: int
    text_eos: int
    positions: int


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    llm: DecoderConfig
    audio: AudioConfig
    vision: VisionConfig
    tts: SpeechConfig
    random_weights: bool  # `write_random_checkpoint` made it

    @classmethod
    def read(cls, folder: Path) -> "ModelConfig":
        config = read_json(folder / "config.json")
        preprocessor = read_json(folder / "preprocessor_config.json")
        _check_supported(config)
        try:
            return cls(
                config["vocab_size"],
                _llm(config),
                _audio(config["audio_config"], config["audio_pool_step"]),
                _vision(config["vision_config"], config["query_num"], preprocessor),
                _tts(config["tts_config"]),
                config.get("random_weights") is True,
            )
        except KeyError as error:
            cause = f"The configuration in {folder} has no {error}, so it is not that of MiniCPM-o 4.5."
            raise StartupError(cause, RESTORE_FILES) from None


def _check_supported(config: dict[str, Any]) -> None:
    fix = "Use a MiniCPM-o 4.5 checkpoint."
    if "quantization_config" in config:
        raise StartupError("config.json describes a quantised checkpoint, which is not supported.", fix)
    for path, required in _REQUIRED.items():
        section, _, key = path.rpartition(".")
        found = (config.get(section, {}) if section else config).get(key, required)
        if found != required:
            raise StartupError(f"config.json sets {path} to {found!r}; only {required!r} is supported.", fix)
    if POSITIONS_PER_UNIT % config.get("audio_pool_step", 1):
        raise StartupError(f"audio_pool_step in config.json must divide {POSITIONS_PER_UNIT}.", fix)


def _decoder(config: dict[str, Any], rope_theta: float, eps: float, *, norm_heads: bool) -> DecoderConfig:
    return DecoderConfig(
        layers=config["num_hidden_layers"],
        width=config["hidden_size"],
        mlp_width=config["intermediate_size"],
        heads=config["num_attention_heads"],
        key_heads=config["num_key_value_heads"],
        head_size=config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        rope_theta=rope_theta,
        eps=eps,
        norm_heads=norm_heads,
    )


def _llm(config: dict[str, Any]) -> DecoderConfig:
    return _decoder(config, config["rope_theta"], config["rms_norm_eps"], norm_heads=True)


def _tts(config: dict[str, Any]) -> SpeechConfig:
    return SpeechConfig(
        decoder=_decoder(config, 10_000, 1e-6, norm_heads=False),  # neither constant has a key (SPEC 7.1)
        text_tokens=config["num_text_tokens"],
        audio_tokens=config["num_audio_tokens"],
        audio_bos=config["audio_bos_token_id"],
        text_eos=config["text_eos_token_id"],
        positions=config["max_position_embeddings"],
    )


def _audio(config: dict[str, Any], pool_step: int) -> AudioConfig:
    return AudioConfig(
        layers=config["encoder_layers"],
        width=config["d_model"],
        mlp_width=config["encoder_ffn_dim"],
        heads=config["encoder_attention_heads"],
        # A saved configuration may leave out what equals its class's default, here and in `_vision`.
        mel_bins=config.get("num_mel_bins", 80),
        positions=config.get("max_source_positions", 1500),
        pool_step=pool_step,
    )


def _vision(config: dict[str, Any], queries: int, preprocessor: dict[str, Any]) -> VisionConfig:
    return VisionConfig(
        layers=config["num_hidden_layers"],
        width=config["hidden_size"],
        mlp_width=config["intermediate_size"],
        heads=config["num_attention_heads"],
        eps=config.get("layer_norm_eps", 1e-6),
        patch_pixels=config["patch_size"],
        table_side=config["image_size"] // config["patch_size"],
        piece_pixels=preprocessor["scale_resolution"],
        queries=queries,
        mean=tuple(preprocessor["norm_mean"]),
        deviation=tuple(preprocessor["norm_std"]),
    )
