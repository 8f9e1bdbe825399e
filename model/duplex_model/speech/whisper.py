"""One greedy run of Whisper, and the backend that does it on the CPU. `recognition` decides what to run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.speech import mel
from duplex_model.speech.whisper_files import WhisperVocabulary

OPENINGS = 30

Token = tuple[str, float]  # as the vocabulary spells it, with its log probability


@dataclass(frozen=True)
class WhisperRequest:
    samples: Samples
    window_s: int  # silence fills the rest of it
    max_tokens: int
    language: str  # a code, or "auto"
    hint: tuple[str, ...] = ()  # tokens that go before the prompt
    openings: bool = False  # asks for those


@dataclass(frozen=True)
class Decoded:
    tokens: list[str]  # without the one that ends the text
    score: float  # the sum of the log probabilities, the end's included, divided by the number of `tokens`
    no_speech_prob: float
    log_probs: list[float]  # of `tokens`
    openings: list[Token]  # the likeliest first tokens


class Whisper(Protocol):
    @property
    def languages(self) -> tuple[str, ...]: ...

    def run(self, request: WhisperRequest) -> Decoded:
        """Blocks. Several threads may call it."""


class CpuWhisper:
    """On CTranslate2. Threads that call it share its workers."""

    def __init__(self, folder: Path, threads: int, workers: int) -> None:
        from ctranslate2 import models

        self._model = models.Whisper(
            str(folder), device="cpu", compute_type="auto", intra_threads=threads, inter_threads=workers
        )
        self._vocabulary = WhisperVocabulary(folder)
        self.languages = self._vocabulary.languages

    def run(self, request: WhisperRequest) -> Decoded:
        from ctranslate2 import StorageView

        model, language, most = self._model, request.language, request.max_tokens
        encoded = model.encode(StorageView.from_array(features(request.samples, request.window_s, model.n_mels)))
        if self._vocabulary.multilingual and language == "auto":
            language = model.detect_language(encoded)[0][0][0][2:-2]
        prompt = [*request.hint, *self._vocabulary.prompt(language)]
        (result,) = model.generate(
            encoded,
            [prompt],
            beam_size=1,
            max_length=max(2 * most, len(prompt) - 1 + most),  # CTranslate2 keeps half of it for a prompt
            return_no_speech_prob=True,
            return_scores=True,
            return_logits_vocab=True,
        )
        tokens, ids = result.sequences[0], result.sequences_ids[0]
        steps = [np.asarray(logits).ravel() for logits in result.logits[0]] if tokens else []
        log_probs = [float(_log_softmax(steps[step])[token]) for step, token in enumerate(ids)]
        if not (tokens and request.openings):
            return Decoded(tokens, result.scores[0], result.no_speech_prob, log_probs, [])
        first = _log_softmax(steps[0])
        likeliest = np.argpartition(first, -OPENINGS)[-OPENINGS:]
        openings = [(self._vocabulary.tokens[i], float(first[i])) for i in likeliest]
        return Decoded(tokens, result.scores[0], result.no_speech_prob, log_probs, openings)


def _log_softmax(logits: Samples) -> Samples:
    shifted = logits - logits.max()
    log_probs: Samples = shifted - np.log(np.exp(shifted).sum())
    return log_probs


def features(samples: Samples, window_s: int, bins: int) -> mel.Spectrogram:
    """The log-mel of `samples` followed by silence, [1, bins, frames]."""
    frames = window_s * INPUT_RATE // mel.HOP_SAMPLES
    padded = np.pad(np.pad(samples, (0, mel.WINDOW_SAMPLES)), mel.WINDOW_SAMPLES // 2, mode="reflect")
    logs = mel.log_energies(padded, bins)[:frames]
    logs = np.pad(logs, ((0, frames - len(logs)), (0, 0)), constant_values=-10)
    return np.ascontiguousarray(mel.normalise(logs, logs.max()).T[None])
