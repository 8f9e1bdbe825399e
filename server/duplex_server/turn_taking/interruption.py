"""Decides whether speech over a reply interrupts it, or is only a backchannel such as "mm-hm"."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from duplex_model.speech.partial_transcript import PartialTranscript

Sensitivity = Literal["low", "normal", "high"]


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COMMANDS = _words("stop wait hold hang pause cancel enough quiet silence shut shush hush halt skip 停 等 别 別 闭 閉")
# These open a question or an objection, so what follows need not be waited for.
_OPENERS = _words("""
    no not nope never don don't wrong sorry excuse pardon actually but hey hello listen please just
    what what's why how who where when which can can't could would will did does tell say give want need repeat
    不 什 为 為 怎 谁 誰 哪 请 請 但
""")
_BACKCHANNELS = _words("""
    yeah yea yes yep yup ya yah okay ok kay right alright all sure see got gotcha cool nice good great fine fair
    wow wah whoa really true exactly indeed totally absolutely definitely certainly interesting interest makes make
    sense go on of course know understand understood agree sounds amazing awesome excellent perfect lovely neat
    thanks thank bye i i'm you it it's that that's is a the and so well very too my
    嗯 恩 哦 噢 喔 啊 呃 哈 对 對 好 是 的 行 了 呀 吧 明 白 知 道 没 沒 错 錯 真 这 這 样 樣 可 以
""")
_IDIOMS = {("no", "way"), ("no", "kidding"), ("not", "bad"), ("how", "nice"), ("how", "lovely"), ("不", "错")}
_MURMUR = re.compile(r"[aeou]*[hmn]+(?:[au]+[hm]*)?|[aeou]+|er+m*")  # mm, mhm, uh, huh, aha, ooh

_SCALE = {"low": 1.6, "normal": 1.0, "high": 0.6}  # of the probabilities that it takes
_LONG_SPEECH_MS = {"low": 1800, "normal": 1100, "high": 700}


class InterruptionPolicy(Protocol):
    def interrupts_by_length(self, speech_ms: int) -> bool:
        """Whether this much speech over a reply stops it, whatever the words."""

    def interrupts_by_words(self, partial: PartialTranscript, *, finished: bool) -> bool:
        """Whether these first words stop the reply. `finished` means that the caller has paused after them."""


@dataclass(frozen=True)
class WordsOrLength:
    """The default policy: a command, a question, an objection or any long speech. It knows English and Chinese."""

    sensitivity: Sensitivity = "normal"

    def interrupts_by_length(self, speech_ms: int) -> bool:
        return speech_ms >= _LONG_SPEECH_MS[self.sensitivity]

    def interrupts_by_words(self, partial: PartialTranscript, *, finished: bool) -> bool:
        """Weighs each word by its probability, since half a word or a murmur is easily misheard."""

        def chance(kind: Callable[[str], bool]) -> float:
            return sum(probability for word, probability in partial.openings if kind(word))

        words, scale = partial.words, _SCALE[self.sensitivity]
        if not words or tuple(word for word, _ in words[:2]) in _IDIOMS:
            return False
        if words[0][0] == "no" and not finished and all(word == "no" or _is_backchannel(word) for word, _ in words):
            return False  # the "oh" of "oh, I see" is often heard so
        backchannel = chance(_is_backchannel)
        if chance(_COMMANDS.__contains__) > scale * max(0.3, 2 * backchannel):
            return True
        if self.sensitivity != "low" and chance(_OPENERS.__contains__) > scale * max(0.45, 3 * backchannel):
            return True
        first, first_chance = words[0]
        content_words = {word for word, probability in words if probability > scale / 2 and not _is_backchannel(word)}
        if (content_words - {first}) & (_COMMANDS | _OPENERS):
            return True
        return first_chance > scale * 0.4 and len(content_words) >= (1 if finished and backchannel < 0.05 else 2)


def _is_backchannel(word: str) -> bool:
    return word in _BACKCHANNELS or (word not in _OPENERS and _MURMUR.fullmatch(word) is not None)
