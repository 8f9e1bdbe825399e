"""A recogniser of whisper-base's size with random weights, to measure speed without a download."""

import json
import math
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from duplex_model.engine import INPUT_RATE, Recognised, Samples
from duplex_model.speech import whisper_files
from duplex_model.speech.partial_transcript import PartialTranscript
from duplex_model.speech.recognition import Recogniser, window_seconds
from duplex_model.speech.whisper import CpuWhisper

NAME = "random weights of whisper-base's size"

_WIDTH, _LAYERS, _HEADS, _TEXT_TOKENS, _TOKENS = 512, 6, 8, 50_257, 51_865
_SPECIAL = (
    "endoftext",
    "startoftranscript",
    "en",
    "zh",
    "translate",
    "transcribe",
    "startofprev",
    "nospeech",
    "notimestamps",
)
_SHAPES = {
    "conv1.weight": (_WIDTH, 80, 3),
    "conv2.weight": (_WIDTH, _WIDTH, 3),
    "encoder.embed_positions.weight": (1500, _WIDTH),
    "decoder.embed_positions.weight": (448, _WIDTH),
    "embed_tokens.weight": (_TOKENS, _WIDTH),
    "fc1.weight": (4 * _WIDTH, _WIDTH),
    "fc1.bias": (4 * _WIDTH,),
    "fc2.weight": (_WIDTH, 4 * _WIDTH),
    "proj.weight": (_WIDTH, _WIDTH),
    "": (_WIDTH,),
}
_SPOKEN_TOKENS_PER_S = 4


def write_random(folder: Path) -> Path:
    """Fills `folder` as `whisper_files.convert` would. The model never ends a text by itself."""
    noise = np.random.default_rng(0).standard_normal(_WIDTH * 1021, np.float32) / 50

    def read(name: str) -> Samples:
        return np.resize(noise, next(shape for ending, shape in _SHAPES.items() if name.endswith(ending)))

    sides = ("encoder", "decoder")
    config = {f"{side}_{key}": n for side in sides for key, n in (("layers", _LAYERS), ("attention_heads", _HEADS))}
    names = [*map(str, range(_TEXT_TOKENS - 1)), "", *(f"<|{name}|>" for name in _SPECIAL)]
    settings = {
        "suppress_ids": [names.index("<|endoftext|>")],
        "suppress_ids_begin": [],
        "lang_ids": [names.index("<|en|>"), names.index("<|zh|>")],
    }
    whisper_files.write_model(folder, config, read, tied=True)
    (folder / "vocabulary.json").write_text(json.dumps([*names, *map(str, range(len(names), _TOKENS))]))
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


class RandomRecogniser(Recogniser):
    """It does the work of the real one, and finds no words."""

    @classmethod
    def make(cls, workers: int) -> "RandomRecogniser":
        """On the CPU."""
        with TemporaryDirectory() as folder:
            return cls(CpuWhisper(write_random(Path(folder)), 1, workers), NAME, "auto")

    def recognise(self, samples: Samples, language: str | None = None) -> Recognised:
        seconds = len(samples) / INPUT_RATE
        self._decode(samples, window_seconds(seconds), math.ceil(_SPOKEN_TOKENS_PER_S * seconds), "auto")
        return Recognised(f"({seconds:.1f} s of speech)")

    def transcribe_partial(self, samples: Samples, language: str | None = None) -> PartialTranscript:
        super().transcribe_partial(samples)
        return PartialTranscript((("mm", 1.0),), (("mm", 1.0),))  # a murmur, which needs no full transcript
