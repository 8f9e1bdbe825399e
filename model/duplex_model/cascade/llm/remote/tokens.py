"""Estimates token counts for a tokenizer that only the server has."""

import math
import re
from typing import NamedTuple

from duplex_model.cascade.llm import Message
from duplex_model.tokenising import RememberedCounts
from duplex_model.tools import cut_to_fit

_MESSAGE_TOKENS = 8  # the template's
_CALL_TOKENS = 24  # a second message, the id and the tags
_MARGIN = 1.2  # other text has rarer words than a sample
_LATIN = re.compile("[a-z ]+|[A-Z](?=[a-z])")
_ENGLISH = re.compile(r"\b(?:the|and|of|to|you|your|is|are|that|it|for|with|if|not)\b")


class Script(NamedTuple):
    letters: str
    tokens_per_letter: float  # until the server has counted the sample
    sample: str


# ruff: noqa: RUF001
SCRIPTS = (
    Script("\u0400-\u052f", 0.4, "Здравствуйте, я хотела бы перенести доставку своего заказа на следующий четверг"),
    Script(
        "\u3000-\u30ff\u4e00-\u9fff",
        1,
        "你好，我想把订单的送货时间改到下周四。注文の配達を来週の木曜日に変更したいです",
    ),
    Script("\uac00-\ud7af", 1, "안녕하세요, 주문한 물건의 배송을 다음 주 목요일로 옮기고 싶습니다"),
    Script("\u0600-\u06ff", 0.5, "مرحبا، أود تأجيل توصيل طلبي إلى يوم الخميس القادم"),
    Script("\u0900-\u097f", 0.7, "नमस्ते, मैं अपना सामान अगले गुरुवार को मंगवाना चाहती हूँ"),
    Script("\u0e00-\u0e7f", 0.7, "สวัสดีค่ะ ฉันอยากเลื่อนการส่งสินค้าไปเป็นวันพฤหัสบดีหน้า"),
    Script("\u0370-\u03ff", 0.7, "Καλημέρα, θα ήθελα να μεταφέρω την παράδοση για την επόμενη Πέμπτη"),
    Script("\u0590-\u05ff", 0.7, "שלום, אני רוצה לדחות את משלוח ההזמנה ליום חמישי הבא"),
)
_LETTERS = {script: re.compile(f"[{script.letters}]+") for script in SCRIPTS}


class TokenEstimator:
    """Tokenizers differ fivefold outside the Latin script, so the server counts a sample of each script at startup.

    All calls share the result. No caller's text changes it.
    """

    def __init__(self) -> None:
        self._rates = {script: script.tokens_per_letter for script in SCRIPTS}
        self._remembered = RememberedCounts(self.of_text)

    def count(self, message: Message) -> int:
        call = message.call
        text = message.text + (call.name + call.arguments if call else "")
        return _MESSAGE_TOKENS + (_CALL_TOKENS if call else 0) + math.ceil(self._remembered(text))

    def of_text(self, text: str) -> float:
        """English takes over four letters a token, other Latin text three, and digits and punctuation often one."""
        english = len(_ENGLISH.findall(text)) * 50 > len(text)
        rest = _LATIN.sub("", text)
        tokens = (len(text) - len(rest)) / (4.2 if english else 3)
        for script, rate in () if rest.isascii() else self._rates.items():
            letters, rest = len(rest), _LETTERS[script].sub("", rest)
            tokens += (letters - len(rest)) * rate
        return tokens + len(rest.encode("utf-16-le", "surrogatepass")) / 2  # an emoji counts twice

    def calibrate(self, script: Script, sample_tokens: int) -> None:
        others = _LETTERS[script].sub("", script.sample)
        rate = (sample_tokens * _MARGIN - self.of_text(others)) / (len(script.sample) - len(others))
        if 0.05 < rate < 4:  # no tokenizer is outside these, but some servers report made-up counts
            self._rates[script], self._remembered = rate, RememberedCounts(self.of_text)


class AnswerLimit:
    """Holds an answer to about `max_tokens`, where the server's limit also has room for thoughts."""

    def __init__(self, estimator: TokenEstimator, max_tokens: float) -> None:
        self._count, self._max_tokens = estimator.of_text, max_tokens
        self._answer, self._tokens = "", 0.0

    def allow(self, piece: str) -> str:
        """The start of `piece` that still fits."""
        self._tokens += self._count(piece)
        if self._tokens > self._max_tokens:  # pieces add up to more than the whole, which is slower to count
            piece = cut_to_fit(piece, lambda start: self._count(self._answer + start) <= self._max_tokens)
            self._tokens = self._count(self._answer + piece)
        self._answer += piece
        return piece
