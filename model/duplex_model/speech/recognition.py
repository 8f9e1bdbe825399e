"""Speech recognition: what to ask Whisper, and which of its words to believe. The rules are the same on any device."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from duplex_model import hub
from duplex_model.engine import INPUT_RATE, Recognised, Samples
from duplex_model.errors import StartupError
from duplex_model.speech import mel, whisper_files
from duplex_model.speech.offset import without_offset
from duplex_model.speech.partial_transcript import Guess, PartialTranscript, words_of
from duplex_model.speech.whisper import CpuWhisper, Whisper, WhisperRequest

MAX_SECONDS = 30

# Whisper was trained on windows of 30 s. A shorter one is faster in proportion, but under 8 s, or with too little
# silence after the words, Whisper repeats itself.
_MIN_WINDOW_S = 8
_TRAILING_S = 4
_WIDER_S = 12  # for a second try. A whole window does no better, and takes 140 MB on a CPU
_TOKENS_PER_S = 12
_MAX_TOKENS = 224
_SILENT_PEAK = 1e-3
_SPLIT_S = 8  # from this length on, audio that Whisper fails on is transcribed in halves
_GAP_SAMPLES = INPUT_RATE // 10
_STOCK_PHRASE_WORDS = 6  # "Thank you very much for watching"
_SURE_WORD, _SURE_SHORT_WORD = 0.4, 0.9  # for its first token. A clipped "a" is easily taken for "it" or "in"
_SHORT_LETTERS = 3
_LAST_TOKENS = 12  # enough for two words

_PARTIAL_TOKENS_PER_S = 5
# Shown as what was said before, so that Whisper expects such short words, and does not write "why" for "wow".
# Its tokens mark a space with U+0120.
_PARTIAL_HINT = (
    "<|startofprev|>",
    *re.findall(r"\u0120?[A-Za-z]+|[-.]", " Mm-hmm. Stop. Yeah. Wait. Uh-huh. Wow. Okay.".replace(" ", "\u0120")),
)

_TAG = r"\s*[^\W\d]+(?:[ -][^\W\d]+)?\s*"  # a word or two; more is an aside of the caller's, and digits are a sum
_SOUND_TAG = re.compile(rf"\[{_TAG}(?:\]|$)|\({_TAG}(?:\)|$)|\*(?!\s){_TAG}\*|[♪♫]+|^\s*[(\[][^)\]\d]*[)\]]\s*$")
_LOOP = re.compile(r"(.{3,}?)\1{2,}", re.IGNORECASE)
_REPEATS = re.compile(r"(\d)(?:\W{0,2}\1){3}|^\W*(\w.{0,40}?)(?:\W+\2)+\W*$", re.IGNORECASE)  # a digit, or all of it


class Recogniser:
    """Holds no state between utterances, so all calls and threads share one."""

    def __init__(self, whisper: Whisper, name: str, language: str) -> None:
        """`language` is one of Whisper's codes, or "auto" to detect it in each utterance. Raises `StartupError`."""
        from tokenizers.decoders import ByteLevel

        self.name, self.languages = name, whisper.languages
        self._whisper, self._language, self._decoder = whisper, language, ByteLevel()
        if language not in ("auto", *self.languages):
            known = ", ".join(self.languages)
            raise StartupError(f"{name} has no language {language!r}.", f"Choose from: auto, {known}.")

    @classmethod
    def load(cls, model: str, language: str, threads: int, workers: int = 1) -> "Recogniser":
        """On the CPU."""
        folder = whisper_files.converted(model)
        try:
            whisper = CpuWhisper(folder, threads, workers)
        except Exception as error:  # a damaged file can raise any kind
            raise hub.damaged(model, folder, error) from None
        return cls(whisper, Path(model).name, language)

    def warm_up(self) -> None:
        """The first run allocates memory and selects kernels. No caller should wait for that."""
        self.transcribe_partial(np.zeros(INPUT_RATE, np.float32))

    def transcribe(self, samples: Samples, language: str | None = None) -> str:
        """Only the text of `recognise`."""
        return self.recognise(samples, language).text

    def recognise(self, samples: Samples, language: str | None = None) -> Recognised:
        """The words in at most `MAX_SECONDS` of audio at `INPUT_RATE`, which may have none. Blocks.

        `language` is "auto" or one of `languages`, and replaces the one that the recogniser was loaded with.
        Only English words have a doubtful end.
        """
        seconds, language = len(samples) / INPUT_RATE, language or self._language
        if seconds > MAX_SECONDS:
            raise ValueError(f"Whisper takes at most {MAX_SECONDS} s of sound, not {seconds:.1f} s.")
        if language not in ("auto", *self.languages):
            raise ValueError(f"{self.name} has no language {language!r}.")
        samples = without_offset(samples)
        if len(samples) < mel.WINDOW_SAMPLES or np.abs(samples).max() < _SILENT_PEAK:
            return Recognised()
        window_s, most_tokens = window_seconds(seconds), min(int(_TOKENS_PER_S * (seconds + 1)), _MAX_TOKENS)
        words, ended = self._decode(samples, window_s, most_tokens, language)
        if seconds >= _SPLIT_S and not (words.text and ended):  # Whisper gave up, looped, or needs more tokens
            return Recognised.joined([self.recognise(half, language) for half in _halves(samples)])
        if window_s < MAX_SECONDS and (not ended or _REPEATS.search(words.text)):  # a short window adds repeats
            words, ended = self._decode(samples, min(window_s + _WIDER_S, MAX_SECONDS), _MAX_TOKENS, language)
        return replace(words, text=tidy(words.text, ended))

    def transcribe_partial(self, samples: Samples, language: str | None = None) -> PartialTranscript:
        """Four times as fast as `transcribe`, by using a short window, in which Whisper may repeat itself. Blocks."""
        language, seconds = language or self._language, len(samples) / INPUT_RATE
        english = language in ("en", "auto")  # a word or two cannot show their language
        request = WhisperRequest(
            without_offset(samples),
            max(2, math.ceil(seconds + 0.5)),
            max(4, int(_PARTIAL_TOKENS_PER_S * seconds)),
            "en" if english else language,
            _PARTIAL_HINT if english else (),
            openings=True,
        )
        result = self._whisper.run(request)
        if not result.tokens or result.no_speech_prob > 0.6:
            return PartialTranscript()
        openings = (words_of([(self._text([token]), math.exp(p))])[:1] for token, p in result.openings)
        return PartialTranscript(self._words(result.tokens, result.log_probs), sum(openings, ()))

    def _decode(self, samples: Samples, window_s: int, max_tokens: int, language: str) -> tuple[Recognised, bool]:
        """The words, and whether Whisper finished before the token limit."""
        result = self._whisper.run(WhisperRequest(samples, window_s, max_tokens, language))
        text, ended = self._text(result.tokens), len(result.tokens) < max_tokens
        # For noise Whisper invents words that it doubts, a stock phrase or a loop. A rumble's `no_speech_prob` can be
        # as low as 0.5, and that of unclear speech far higher, so a likely sentence is kept whatever it is.
        is_sentence = ended and len(set(words_of([(text, 1)]))) > _STOCK_PHRASE_WORDS
        most_doubt = 0.4 if result.score < -1 else 1 if is_sentence else 0.6
        if result.no_speech_prob > most_doubt:
            return Recognised(), True
        last = self._words(result.tokens[-_LAST_TOKENS:], result.log_probs[-_LAST_TOKENS:])
        # A word by itself is always in doubt, if only for its spelling.
        is_doubtful = language == "en" and len(last) > 1 and _is_doubted(*last[-1])
        return Recognised(text, is_doubtful), ended

    def _words(self, tokens: Sequence[str], log_probs: Sequence[float]) -> tuple[Guess, ...]:
        return words_of((self._text(tokens[: step + 1]), math.exp(p)) for step, p in enumerate(log_probs))

    def _text(self, tokens: Sequence[str]) -> str:
        text: str = self._decoder.decode([token for token in tokens if not token.startswith("<|")])
        return text


_load_once = cache(Recogniser.load)


def load_and_transcribe(model: str, default_language: str, samples: Samples, language: str | None = None) -> Recognised:
    """For a worker process, which keeps the recogniser for its next job."""
    return _load_once(model, default_language, 1).recognise(samples, language)


def window_seconds(speech_s: float) -> int:
    return min(max(_MIN_WINDOW_S, math.ceil(speech_s + _TRAILING_S)), MAX_SECONDS)


def tidy(text: str, ended: bool) -> str:
    """Removes tags such as [music]. If the text never ended, also removes the repeats of its loop."""
    text = " ".join(_SOUND_TAG.sub(" ", text).replace("\ufffd", "").split())
    if not ended:  # otherwise the caller may really have said "zero zero zero"
        for loop in _LOOP.finditer(text):
            if len(text) - loop.end() <= len(loop[1]):  # it runs to the end
                text = text[: loop.end(1)].strip()
                break
    return text if any(character.isalnum() for character in text) else ""


def _is_doubted(word: str, probability: float) -> bool:
    return probability < (_SURE_SHORT_WORD if len(word) <= _SHORT_LETTERS else _SURE_WORD)


def _halves(samples: Samples) -> list[Samples]:
    """Splits at the quietest point of the middle third."""
    third = len(samples) // 3 // _GAP_SAMPLES * _GAP_SAMPLES
    quietest = int(samples[third : 2 * third].reshape(-1, _GAP_SAMPLES).var(axis=1).argmin())
    return np.split(samples, [third + quietest * _GAP_SAMPLES + _GAP_SAMPLES // 2])
