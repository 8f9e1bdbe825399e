"""Puts a pause into a recorded turn, after a word with which no sentence ends, and fills it with its room tone."""

import hashlib
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import numpy as np

from duplex_bench.errors import BenchError
from duplex_bench.suites.turns.recordings import Recording
from duplex_model import hub
from duplex_model.engine import INPUT_RATE, Samples

ALIGNER = "facebook/wav2vec2-base-960h"
_LEADING_WORDS = frozenset({"WITH", "A", "AN", "AND", "OF", "THE", "SOME"})
_LETTER = INPUT_RATE // 50  # the aligner's step
_BLOCK = INPUT_RATE // 100
_FADE = INPUT_RATE // 200
_TONE = INPUT_RATE // 5
_ABOVE_TONE = 10 ** (12 / 10)
_BELOW_PEAK = 10 ** (-35 / 10)


@dataclass(frozen=True)
class Turn:
    name: str
    samples: Samples = field(repr=False)
    end: int  # of its speech
    after: str = ""  # the word after which a pause was put

    @classmethod
    def of(cls, recording: Recording) -> "Turn":
        samples = recording.read()
        if len(samples) < 2 * _TONE or not samples.any():
            raise BenchError(f"{recording.path} is silent, or too short for a turn.")
        if recording.speech_end_s is not None:
            return cls(recording.name, samples, min(len(samples), round(recording.speech_end_s * INPUT_RATE)))
        powers = _powers(samples)
        floor = min(max(_ABOVE_TONE * room_tone(samples, _TONE).var(), _BELOW_PEAK * powers.max()), powers.max())
        return cls(recording.name, samples, _BLOCK * (1 + int(np.flatnonzero(powers >= floor)[-1])))

    def with_tail(self, seconds: float) -> Samples:
        return np.concatenate([self.samples, room_tone(self.samples, round(seconds * INPUT_RATE))])

    def with_pause(self, at: int, after: str, seconds: float) -> "Turn":
        head, tail = (part.copy() for part in np.split(self.samples, [at]))
        fade, tone = np.linspace(0, 1, _FADE, dtype=np.float32), room_tone(self.samples, round(seconds * INPUT_RATE))
        head[-_FADE:] *= fade[::-1]
        tail[:_FADE] *= fade
        return Turn(self.name, np.concatenate([head, tone, tail]), self.end + len(tone), after)


def room_tone(samples: Samples, length: int) -> Samples:
    """The quietest fifth of a second, played forwards and backwards."""
    blocks = _TONE // _BLOCK
    first = _BLOCK * int(np.convolve(_powers(samples), np.ones(blocks), "valid").argmin())
    tone = samples[first : first + _TONE]
    return np.resize(np.concatenate([tone, tone[::-1]]), length)


def _powers(samples: Samples) -> Samples:
    powers: Samples = samples[: len(samples) // _BLOCK * _BLOCK].reshape(-1, _BLOCK).var(axis=1)
    return powers


class Aligner:
    """Finds where words end, with a recogniser that the server does not use. Its letters are cached."""

    def __init__(self) -> None:
        self._model: Any = None

    def with_pause(self, turn: Turn, seconds: float) -> Turn | None:
        """None if the turn has no fitting word. Which one it takes depends on the audio alone."""
        digest = hashlib.sha256(turn.samples.tobytes())
        if not (places := gaps_after_leading_words(self._letters(turn.samples, digest.hexdigest()[:24]))):
            return None
        word, first, last = places[digest.digest()[0] % len(places)]
        quietest = int(_powers(turn.samples[first * _LETTER : last * _LETTER]).argmin())
        return turn.with_pause(first * _LETTER + quietest * _BLOCK + _BLOCK // 2, word.lower(), seconds)

    def _letters(self, samples: Samples, key: str) -> str:
        path = hub.cache_folder() / "turn-clips" / f"letters-{key}.txt"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix("").write_text(self._recognise(samples))
            path.with_suffix("").replace(path)
        return path.read_text()

    def _recognise(self, samples: Samples) -> str:
        if not find_spec("transformers"):
            raise BenchError(
                "Inserting pauses needs transformers. Run pip install '.[train]' in the checkout, or add --pause-ms 0."
            )
        import torch
        from transformers import AutoTokenizer, Wav2Vec2ForCTC

        if self._model is None:
            folder = hub.download(ALIGNER, ["*.json", "*.safetensors"])
            self._model, self._tokenizer = Wav2Vec2ForCTC.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        with torch.inference_mode():
            logits = self._model(torch.from_numpy((samples - samples.mean()) / samples.std())[None]).logits[0]
        tokens = self._tokenizer.convert_ids_to_tokens(logits.argmax(-1).tolist())
        return "".join(token if len(token) == 1 else "_" for token in tokens)


def gaps_after_leading_words(letters: str) -> list[tuple[str, int, int]]:
    """`letters` has one for each step, with _ for none and | between words. The first and the last word are left out.

    Each result is a word, the step after its last letter, and the step of the next word's first.
    """
    words = list(re.finditer(r"[A-Z'](?:[A-Z'_]*[A-Z'])?", letters))
    spelled = [re.sub(r"(.)\1+", r"\1", word[0]).replace("_", "") for word in words]
    return [
        (spelled[at], words[at].end(), words[at + 1].start())
        for at in range(1, len(words) - 1)
        if spelled[at] in _LEADING_WORDS
    ]
