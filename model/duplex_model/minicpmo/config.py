"""The sizes of a checkpoint, from `config.json` and the image processor's configuration."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, cast

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, ValidationError

from duplex_model.errors import StartupError
from duplex_model.minicpmo.files import read_json

POSITIONS_PER_UNIT = 50
"""The audio encoder's positions for one second."""

QUANTISED_FIX = "Use the ordinary checkpoint with --quantize int4, or one in AWQ's GEMM layout with 4 bits."
_AWQ = 4, "gemm"
_FIX = "Correct it, or use a MiniCPM-o 4.5 checkpoint."
_SPEECH_FIX = "Correct it, or pass --no-speech to answer in text alone."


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
    layers: int  # that are run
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
    drops_last_layer: bool  # a checkpoint may hold one more than is run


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
    awq: bool = False  # its LLM has 4-bit weights

    @classmethod
    def read(cls, folder: Path, *, speech: bool = True) -> "ModelConfig":
        """Without `speech`, the speech decoder may be of a kind that we cannot run."""
        path = folder / "config.json"
        saved = read_json(path)
        awq = _is_awq(saved.get("quantization_config"), path)
        model = _Model.read(saved, path)
        if POSITIONS_PER_UNIT % model.audio_pool_step:
            raise StartupError(f"audio_pool_step in {path} must divide {POSITIONS_PER_UNIT}.", _FIX)
        tts = _Speech.read(model.tts_config or {}, path, "tts_config")
        if speech:
            _SpeechKind.read(model.tts_config or {}, path, "tts_config", _SPEECH_FIX)
            for key in ("audio_bos_token_id", "text_eos_token_id"):
                if not 0 <= (token := getattr(tts, key)) < (rows := tts.num_text_tokens):
                    cause = f"tts_config.{key} in {path} is {token}, but num_text_tokens is {rows}."
                    raise StartupError(cause, _SPEECH_FIX)
        parts = _llm(model, path), _audio(model), _vision(model, folder), _tts(tts)
        return cls(model.vocab_size, *parts, model.random_weights, awq)


def _is_awq(quantisation: object, path: Path) -> bool:
    match quantisation:
        case _ if not quantisation:
            return False
        case {"quant_method": "awq", **rest} if (rest.get("bits", 4), str(rest.get("version", "gemm")).lower()) == _AWQ:
            return True
    raise StartupError(f"{path} describes a quantised checkpoint of a kind that is not supported.", QUANTISED_FIX)


class _Section(BaseModel):
    """Every default is that of the official class, since that is what an omitted key means to the reference.

    A `Literal` marks a key whose other values select computations that this implementation does not have.
    """

    model_config = ConfigDict(validate_default=True)

    @classmethod
    def read(cls, saved: object, path: Path, section: str = "", fix: str = _FIX) -> Self:
        try:
            return cls.model_validate(saved)
        except ValidationError as error:
            problems = []
            for problem in error.errors():
                key, value = ".".join(map(str, [section, *problem["loc"]])).strip("."), json.dumps(problem["input"])
                omitted = isinstance(saved, dict) and problem["loc"][0] not in saved
                found = f"omits {key}, whose official default is" if omitted else f"sets {key} to"
                problems.append(f"{found} {value[:80]} ({problem['msg'].replace('Input should', 'it must')})")
            raise StartupError(f"{path} {'; and '.join(problems)}.", fix) from None


class _Whisper(_Section):
    activation_function: Literal["gelu"] = "gelu"
    d_model: PositiveInt = 384
    encoder_attention_heads: PositiveInt = 6
    encoder_ffn_dim: PositiveInt = 1536
    encoder_layers: PositiveInt = 4
    max_source_positions: PositiveInt = 1500
    num_mel_bins: PositiveInt = 80


class _Siglip(_Section):
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    hidden_size: PositiveInt = 768
    image_size: PositiveInt = 224
    intermediate_size: PositiveInt = 3072
    layer_norm_eps: PositiveFloat = 1e-6
    num_attention_heads: PositiveInt = 12
    num_hidden_layers: PositiveInt = 12
    patch_size: PositiveInt = 16


_WITHOUT_VISION_CONFIG = _Siglip(
    hidden_size=1152,
    image_size=980,
    intermediate_size=4304,
    num_attention_heads=16,
    num_hidden_layers=27,
    patch_size=14,
)


class _ImageProcessor(_Section):
    norm_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    norm_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    scale_resolution: PositiveInt = 448


class _Speech(_Section):
    audio_bos_token_id: int = 21_132
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    max_position_embeddings: PositiveInt = 4096
    num_attention_heads: PositiveInt = 12
    num_audio_tokens: PositiveInt = 4097
    num_hidden_layers: PositiveInt = 20
    num_key_value_heads: PositiveInt | None = 12
    num_text_tokens: PositiveInt = 21_178
    text_eos_token_id: int = 21_133


class _SpeechKind(_Section):
    """The official defaults of the first three are not the released model's, so a checkpoint must state them."""

    attention_type: Literal["full_attention"] = cast(Any, "sliding_recompute")
    condition_type: Literal["hidden_text_merge"] = cast(Any, "llm_hidden")
    normalize_projected_hidden: Literal[True] = cast(Any, False)
    backbone_model: Literal["llama"] = "llama"
    interleaved: Literal[False] = False
    num_vq: Literal[1] = 1
    projector_type: Literal["mlp"] = "mlp"


class _Rope(_Section):
    partial_rotary_factor: Literal[1] | None = None
    rope_theta: PositiveFloat | None = None
    rope_type: Literal["default"] = "default"
    type: Literal["default"] = "default"  # the older name of `rope_type`


class _Model(_Section):
    """Qwen3's keys, and MiniCPM-o's own."""

    attention_bias: Literal[False] = False
    head_dim: PositiveInt = 128
    hidden_act: Literal["silu"] = "silu"
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 22_016
    layer_types: list[Literal["full_attention"]] | None = None
    max_window_layers: int | None = 28
    num_attention_heads: PositiveInt = 32
    num_hidden_layers: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = 32
    partial_rotary_factor: Literal[1] | None = None
    rms_norm_eps: PositiveFloat = 1e-6
    rope_parameters: _Rope | None = None  # transformers 5 saves this in place of the next two
    rope_scaling: _Rope | None = None
    rope_theta: PositiveFloat = 10_000
    sliding_window: int | None = 4096
    tie_word_embeddings: Literal[False] = False
    use_sliding_window: bool = False
    vocab_size: PositiveInt = 151_936

    audio_chunk_length: Literal[1] = 1
    audio_config: _Whisper | None = None
    audio_pool_step: PositiveInt = 5
    drop_vision_last_layer: bool = True
    init_audio: Literal[True] = True
    init_vision: Literal[True] = True
    query_num: PositiveInt = 64
    tts_config: dict[str, Any] | None = None
    vision_config: _Siglip | None = None

    random_weights: bool = False


def _decoder(saved: _Model | _Speech, head_size: int, theta: float, eps: float, *, norm_heads: bool) -> DecoderConfig:
    return DecoderConfig(
        layers=saved.num_hidden_layers,
        width=saved.hidden_size,
        mlp_width=saved.intermediate_size,
        heads=saved.num_attention_heads,
        key_heads=saved.num_key_value_heads or saved.num_attention_heads,
        head_size=head_size,
        rope_theta=theta,
        eps=eps,
        norm_heads=norm_heads,
    )


def _llm(model: _Model, path: Path) -> DecoderConfig:
    if model.use_sliding_window and model.sliding_window and (model.max_window_layers or 0) < model.num_hidden_layers:
        raise StartupError(f"{path} sets use_sliding_window, which is not supported.", _FIX)
    rope = model.rope_scaling or model.rope_parameters or _Rope()
    return _decoder(model, model.head_dim, rope.rope_theta or model.rope_theta, model.rms_norm_eps, norm_heads=True)


def _tts(saved: _Speech) -> SpeechConfig:
    head_size = saved.hidden_size // saved.num_attention_heads
    return SpeechConfig(
        decoder=_decoder(saved, head_size, 10_000, 1e-6, norm_heads=False),  # no key changes these three (SPEC 7.1)
        text_tokens=saved.num_text_tokens,
        audio_tokens=saved.num_audio_tokens,
        audio_bos=saved.audio_bos_token_id,
        text_eos=saved.text_eos_token_id,
        positions=saved.max_position_embeddings,
    )


def _audio(model: _Model) -> AudioConfig:
    saved = model.audio_config or _Whisper()
    return AudioConfig(
        layers=saved.encoder_layers,
        width=saved.d_model,
        mlp_width=saved.encoder_ffn_dim,
        heads=saved.encoder_attention_heads,
        mel_bins=saved.num_mel_bins,
        positions=saved.max_source_positions,
        pool_step=model.audio_pool_step,
    )


def _vision(model: _Model, folder: Path) -> VisionConfig:
    saved, processor = model.vision_config or _WITHOUT_VISION_CONFIG, _image_processor(folder)
    return VisionConfig(
        layers=saved.num_hidden_layers - model.drop_vision_last_layer,
        width=saved.hidden_size,
        mlp_width=saved.intermediate_size,
        heads=saved.num_attention_heads,
        eps=saved.layer_norm_eps,
        patch_pixels=saved.patch_size,
        table_side=saved.image_size // saved.patch_size,
        piece_pixels=processor.scale_resolution,
        queries=model.query_num,
        mean=processor.norm_mean,
        deviation=processor.norm_std,
        drops_last_layer=model.drop_vision_last_layer,
    )


def _image_processor(folder: Path) -> _ImageProcessor:
    """transformers 5 saves it inside the processor's file, and reads that first."""
    if (path := folder / "processor_config.json").is_file() and (saved := read_json(path).get("image_processor")):
        return _ImageProcessor.read(saved, path, "image_processor")
    return _ImageProcessor.read(read_json(path := folder / "preprocessor_config.json"), path)
