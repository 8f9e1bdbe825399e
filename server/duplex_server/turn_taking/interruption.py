"""Decides whether speech over a reply interrupts it, or is only a backchannel such as "mm-hm"."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from duplex_model.speech.partial_transcript import PartialTranscript, words_of

Sensitivity = Literal["low", "normal", "high"]


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COMMANDS = _words("stop wait hold hang pause cancel enough quiet silence shut shush hush halt skip 停 等 别 別 闭 閉")
# These open a question or an objection, so what follows need not be waited for.
_OPENERS = _words("""
    no not nope never don't wrong sorry excuse pardon actually but hey hello listen please
    what what's why how who where when which can can't could would will did does tell say give want need repeat
    不 什 为 為 怎 谁 誰 哪 请 請 但
""")
# Words that agree, that show understanding, that praise or thank, and the small words that go with them.
_BACKCHANNELS = _words("""
    yeah yea yes yep yup ya yah okay ok right alright sure true exactly indeed totally absolutely definitely certainly
    course agree see got gotcha know understand understood makes sense go on
    cool nice good great fine wow whoa really interesting sounds amazing awesome excellent perfect lovely thanks thank
    i you it it's that that's is all of and so well very
    嗯 恩 哦 噢 喔 啊 呃 哈 对 對 好 是 的 行 了 呀 吧 明 白 知 道 没 沒 错 錯 真 这 這 样 樣 可 以
""")
_MURMUR = re.compile(r"[aeou]*[hmn]+(?:[au]+[hm]*)?|[aeou]+|er+m*")  # mm, mhm, uh, huh, aha, ooh

_AUDIBLE = 0.2  # a first word with a lower probability is more often a sneeze
_POSSIBLE = 0.15  # the probability from which a word is worth a full transcript
_PHRASE_WORDS, _SURE = 3, 0.7
_SCALE = {"low": 1.6, "normal": 1.0, "high": 0.6}  # of the probabilities that it takes
_LONG_SPEECH_MS = {"low": 1800, "normal": 1100, "high": 700}


class InterruptionPolicy(Protocol):
    def interrupts_by_length(self, speech_ms: int) -> bool:
        """Whether this much speech over a reply stops it, whatever the words."""

    def interrupts_by_words(self, partial: PartialTranscript, *, finished: bool) -> bool:
        """Whether these first words stop the reply. `finished` means that the caller has paused after them."""

    def is_command(self, partial: PartialTranscript) -> bool:
        """Whether these words stop even a question, which an answer would let finish."""

    def is_unclear(self, partial: PartialTranscript) -> bool:
        """Whether finished words that did not interrupt may be more than a backchannel. A full transcript decides."""

    def interrupts_by_text(self, text: str) -> bool:
        """Whether that transcript stops the reply."""


@dataclass(frozen=True)
class WordsOrLength:
    """The default policy: a command, a question, an objection or any long speech. It knows English and Chinese."""

    sensitivity: Sensitivity = "normal"

    def interrupts_by_length(self, speech_ms: int) -> bool:
        return speech_ms >= _LONG_SPEECH_MS[self.sensitivity]

    def interrupts_by_words(self, partial: PartialTranscript, *, finished: bool) -> bool:
        """Weighs each word by its probability, since half a word or a murmur is easily misheard."""
        words, scale, backchannel = partial.words, _SCALE[self.sensitivity], _chance(partial, _is_backchannel)
        if not words:
            return False
        if self.is_command(partial):
            return True
        if not finished and {word for word, _ in words if not _is_backchannel(word)} == {"no"}:
            return False  # an "oh" is often heard as "no" until what follows it is known
        if self.sensitivity != "low" and _chance(partial, _OPENERS.__contains__) > scale * max(0.45, 3 * backchannel):
            return True
        first, first_chance = words[0]
        content_words = {word for word, probability in words if probability > scale / 2 and not _is_backchannel(word)}
        if (content_words - {first}) & _OPENERS:
            return True
        later = (probability for word, probability in words if word != first and not _is_backchannel(word))
        if len(dict(words)) >= _PHRASE_WORDS and max(later, default=0) > scale * _SURE:
            return True  # a first word is often clipped or slurred, and a noise gives no such phrase after it
        return first_chance > scale * 0.4 and len(content_words) >= (1 if finished and backchannel < 0.05 else 2)

    def is_command(self, partial: PartialTranscript) -> bool:
        scale = _SCALE[self.sensitivity]
        if _chance(partial, _COMMANDS.__contains__) > scale * max(0.3, 2 * _chance(partial, _is_backchannel)):
            return True
        later = (guess for guess in partial.words if guess[0] != partial.words[0][0])
        return any(word in _COMMANDS and probability > scale / 2 for word, probability in later)

    def is_unclear(self, partial: PartialTranscript) -> bool:
        guesses = (*partial.words, *partial.openings) if partial.confidence >= _AUDIBLE else ()
        return any(probability >= _POSSIBLE and not _is_backchannel(word) for word, probability in guesses)

    def interrupts_by_text(self, text: str) -> bool:
        return not all(_is_backchannel(word) for word, _ in words_of([(text, 1)]))


def _chance(partial: PartialTranscript, kind: Callable[[str], bool]) -> float:
    """The probability that the first word is of this kind."""
    return sum(probability for word, probability in partial.openings if kind(word))


def _is_backchannel(word: str) -> bool:
    return word in _BACKCHANNELS or (word not in _OPENERS and _MURMUR.fullmatch(word) is not None)
