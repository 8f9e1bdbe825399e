"""The networks whose tensors are in the checkpoint's safetensors files."""

from duplex_model.minicpmo.config import ModelConfig
from duplex_model.minicpmo.nn.audio import AudioEncoder
from duplex_model.minicpmo.nn.decoder import UNROUNDED, LanguageModel, Rounding, SpeechModel
from duplex_model.minicpmo.nn.vision import VisionEncoder
from duplex_model.minicpmo.nn.weights import Weights


class Networks:
    def __init__(self, weights: Weights, config: ModelConfig, *, speech: bool, rounding: Rounding = UNROUNDED) -> None:
        width = config.llm.width
        self.dtype, self.device = weights.dtype, weights.device
        self.llm = LanguageModel(weights["llm"], config.llm, config.vocab_size, rounding)
        self.audio = AudioEncoder(weights, config.audio, width, fp8_cache=rounding.fp8_cache)
        self.vision = VisionEncoder(weights, config.vision, width)
        self.tts = SpeechModel(weights["tts"], config.tts, width) if speech else None

    @property
    def host_bytes(self) -> int:
        return self.llm.embeddings.size_bytes + (self.tts.text_embeddings.size_bytes if self.tts else 0)

    @property
    def unused(self) -> tuple[str, ...]:
        """The prefixes of the tensors that a checkpoint holds and these networks do not read."""
        vision = self.vision.config
        dropped = (f"vpm.encoder.layers.{vision.layers}.",) * vision.drops_last_layer
        return dropped + (("tts.model.embed_tokens.weight", "tts.projector_spk.") if self.tts else ("tts.",))
