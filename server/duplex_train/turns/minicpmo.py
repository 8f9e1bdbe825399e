"""MiniCPM-o as a backbone. The towers are the server's own stages, and the trunk is its language model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache, Qwen3Config, Qwen3Model

from duplex_model.errors import StartupError
from duplex_model.minicpmo.cache.pages import PagePool, Pages
from duplex_model.minicpmo.config import POSITIONS_PER_UNIT, DecoderConfig, ModelConfig
from duplex_model.minicpmo.duplex.call import DEFAULT_PROMPT
from duplex_model.minicpmo.files import FULL_SIZE, fetch
from duplex_model.minicpmo.loading.checkpoint import Shards, Tensors
from duplex_model.minicpmo.loading.random_weights import RandomTensors, stand_in_files
from duplex_model.minicpmo.nn.audio import BLOCK_POSITIONS, AudioEncoder
from duplex_model.minicpmo.nn.networks import Networks
from duplex_model.minicpmo.nn.vision import VisionEncoder
from duplex_model.minicpmo.nn.weights import Manifest, Weights
from duplex_model.minicpmo.options import RELEASED_MODEL
from duplex_model.minicpmo.processing.images import cut_frame
from duplex_model.minicpmo.processing.mel import UNIT_SAMPLES, MelStream
from duplex_model.minicpmo.processing.tokenizer import Vocabulary
from duplex_model.minicpmo.runtime.audio import AudioRequest, AudioStage, Block
from duplex_model.minicpmo.runtime.vision import VisionStage
from duplex_train.turns.backbone import BATCH_BLOCKS, Backbone, fingerprint
from duplex_train.turns.calls import PHASES, Piece

_CONFIGS = "*processor_config.json", "tokenizer_config.json"
_PROMPT = f"system\n{DEFAULT_PROMPT}\n"


class _Heard(NamedTuple):
    """The audio tower's state before a block."""

    mel: MelStream
    pages: Pages


class MiniCPMO(Backbone):
    kind, sees_video = "minicpmo", True

    def __init__(self, model: str, device: torch.device, *, random_weights: bool = False) -> None:
        super().__init__()
        is_built_in = random_weights and model == RELEASED_MODEL
        folder = FULL_SIZE if is_built_in else fetch(model, weights=not random_weights, speech=False)
        words = Vocabulary(*stand_in_files().values()) if is_built_in else Vocabulary.read(folder)
        self._config = config = ModelConfig.read(folder, speech=False)
        if config.awq and not random_weights:
            raise StartupError(f"{model} is quantised, and cannot be trained.", "Give --model a plain checkpoint.")
        self.device, self.dtype = device, torch.bfloat16 if device.type == "cuda" else torch.float32
        self.width, self.layers = config.llm.width, range(config.llm.layers + 1)
        tensors: Tensors = RandomTensors(device) if random_weights else Shards(folder)
        manifest = Manifest()
        unused = Networks(Weights(manifest, torch.device("meta"), self.dtype), config, speech=False).unused
        tensors.check(manifest, unused)
        self.model, self.fingerprint = model, "random" if random_weights else fingerprint(folder, *_CONFIGS)

        weights, audio = Weights(tensors, device, self.dtype), config.audio
        # The blocks of a batch may be on both sides of two restarts of the encoder's cache.
        capacity = 3 * audio.positions + BATCH_BLOCKS * POSITIONS_PER_UNIT
        pool = PagePool(capacity, audio.layers, audio.page_shape, self.dtype, device)
        self._audio = AudioStage(AudioEncoder(weights, audio, self.width), pool, BATCH_BLOCKS)
        self._vision = VisionStage(VisionEncoder(weights, config.vision, self.width), device, BATCH_BLOCKS)
        self._heard: dict[int, _Heard] = {}
        self._seen: dict[bytes, Tensor] = {}

        self.trunk = _language_model(weights["llm.model"], config.llm)
        table = weights["llm.model.embed_tokens"].take("weight", config.vocab_size, self.width)
        self._prompt = table[[words.im_start, *words.encode(_PROMPT), words.audio_start, words.audio_end, words.im_end]]
        self._unit_start, self._unit_end = table[[words.unit_start]], table[[words.listen, words.unit_end]]
        self._image_start, self._image_end = table[[words.image_start]], table[[words.image_end]]

    def begin(self) -> None:
        for heard in self._heard.values():
            heard.pages.clear()
        self._heard = {0: _Heard(MelStream(self._config.audio.mel_bins), self._audio.pool.new())}
        self._seen = {}

    def towers(self, pieces: Sequence[Piece]) -> list[Tensor]:
        is_whole = len(pieces[0].samples) == UNIT_SAMPLES
        audio = [self._hear([piece])[0] for piece in pieces] if is_whole else self._hear(pieces)
        self._see([piece.frame for piece in pieces if piece.frame])
        return [
            torch.cat([self._unit_start, *([self._seen[piece.frame]] if piece.frame else []), tokens])
            for piece, tokens in zip(pieces, audio, strict=True)
        ]

    def _hear(self, pieces: Sequence[Piece]) -> list[Tensor]:
        """The encoder attends over all that it is given, so each phase runs on a fork of the blocks before it."""
        after, requests = [], []
        for piece in pieces:
            before = self._heard[piece.block]
            stream, mel = before.mel.advance(piece.samples)
            after.append(_Heard(stream, before.pages.fork()))
            positions = POSITIONS_PER_UNIT * len(piece.samples) // UNIT_SAMPLES
            requests.append(AudioRequest(after[-1].pages, [Block(mel, piece.block > 0, positions)]))
        encoded = self._audio.thread.call(self._audio.plan(requests))
        for piece, heard in zip(pieces, after, strict=True):
            is_whole = len(piece.samples) == UNIT_SAMPLES
            if not is_whole or len(heard.pages) + BLOCK_POSITIONS >= self._config.audio.positions:
                heard.pages.clear()
            if is_whole:
                self._heard[piece.block + 1] = heard
                if old := self._heard.pop(piece.block - BATCH_BLOCKS, None):
                    old.pages.clear()
        return [each.embeddings for (each,) in encoded]

    def _see(self, frames: Sequence[bytes]) -> None:
        if len(self._seen) > PHASES * BATCH_BLOCKS:
            self._seen = {}
        new, (most,) = [frame for frame in dict.fromkeys(frames) if frame not in self._seen], self._vision.limits
        for first in range(0, len(new), most):
            batch = new[first : first + most]
            work = self._vision.plan([cut_frame(frame, 1, self._config.vision).pieces[0] for frame in batch])
            for frame, image in zip(batch, self._vision.thread.call(work), strict=True):
                self._seen[frame] = torch.cat([self._image_start, image.embeddings, self._image_end])

    def context(self, history: Sequence[Tensor]) -> list[Tensor]:
        """A call in which the model has only listened."""
        return [self._prompt, *(part for block in history for part in (block, self._unit_end))]

    def read(self, x: Tensor, positions: Tensor, visible: Tensor) -> list[Tensor]:
        return self._read(x, visible[:, None], positions, None)

    def replay(self, parts: Sequence[Tensor]) -> Tensor:
        cache = DynamicCache()
        for part in parts:
            states = self._read(part[None], None, None, cache)
        return torch.stack([state[0, -1] for state in states])

    def _read(self, x: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Any) -> list[Tensor]:
        # The cache goes by position, since its argument was renamed within transformers 5.
        output = self.trunk(None, mask, positions, cache, x, use_cache=cache is not None, output_hidden_states=True)
        return [*output.hidden_states[:-1], output.last_hidden_state]


def _language_model(weights: Weights, config: DecoderConfig) -> Any:
    """The serving decoder has no backward pass, so this is the library's, without the table of tokens."""
    sizes: dict[str, Any] = {
        "hidden_size": config.width,
        "intermediate_size": config.mlp_width,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.key_heads,
        "head_dim": config.head_size,
        "rms_norm_eps": config.eps,
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta},
        "attn_implementation": "sdpa",
    }
    with torch.device("meta"):
        model: Any = Qwen3Model(Qwen3Config(**sizes))
    model.embed_tokens = None
    model.rotary_emb = type(model.rotary_emb)(model.config).to(weights.device)
    model.load_state_dict({name: weights.take(name, *x.shape) for name, x in model.state_dict().items()}, assign=True)
    return model.requires_grad_(False)
