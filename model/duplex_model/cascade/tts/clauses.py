# ruff: noqa: RUF001
"""Cuts a streamed reply into clauses, so that it can be spoken while the rest is being written."""

import re

from duplex_model.cascade.tts.lexicon import BEFORE_NUMBERS, MONTHS, OPENERS, SHORT_FORMS, TITLES

MAX_CHARACTERS = 400
_MIN_WORDS = 3
_BEFORE_CHARACTERS = 160
_EXTRA_WORDS = 12  # that a clause may have, to keep a number whole

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Burmese, Khmer, CJK
# Text without spaces is counted in lengths that take about as long to say as a word.
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\W_{_UNSPACED}][^\s{_UNSPACED}]{{0,23}}")
_CLOSERS = r"""["'”’»)\]*_`]*"""

# These match at the end of the text so far. A mark that cannot be part of a word or number is taken at once, and any
# other when the next word begins.
_CERTAIN = re.compile(r"(?:[。！？؟।，、；،\n]|(?<=\D)：|(?<=[^\W\d])[,;!?—])\Z")
_SPACED = re.compile(rf"(?P<mark>[.…!?,;:]|(?<=\D\s)[—–]){_CLOSERS}(?P<gap>\s+)(?P<next>\S)\Z")
_REOPENED = re.compile(rf"\.{_CLOSERS}(?P<gap>\s+)(?:{OPENERS})[ ,'’]\Z")
_SENTENCE_MARKS = ".…!?。！？؟।"

_ADDRESS = re.compile(r"(?:://|www\.)\S*\Z")
_ABBREVIATION = re.compile(
    rf"(?<![\w°'’])(?:{'|'.join(map(re.escape, TITLES | SHORT_FORMS))}|[A-Z]|(?:[^\W\d]\.)+[^\W\d])\Z"
)
_NUMBERING = re.compile(rf"\b(?:{'|'.join(BEFORE_NUMBERS)}|no)\Z")
_UNIT = re.compile(r"\b(?:ft|in|lbs?|oz|tsp|tbsp|min|hrs?|sq)\Z")
_LIST_NUMBER = re.compile(r"(?:^|\n|:(?!\d))[\s*#]*\d{1,2}\Z")
_JOINT = re.compile(
    r"(?:and|but|or|so|because|although|though|while|when|where|which|who|that|if|unless|until|since|as|than"
    r"|in|on|at|to|for|from|with|without|by|about|after|before|between|during|into|through|over|under|like)\s"
)
_FIRST_JOINT = re.compile(rf"(?<!\s)\s+(?:is|are|was|were|has|{_JOINT.pattern})\Z")
# No cut follows these: "5 km", "Dr. Smith", "the sun", "it is".
_NO_BREAK_AFTER = re.compile(
    r"(?:[\d.$€£°+=×*/-]|\b(?:the|an?|of|it|s?he|they|we|you|there|that|which|who))\Z", re.IGNORECASE
)

# What a number means can depend on the next few words: "415 555 0123", "482913 is your code", "4821 Elm Street".
_OPEN_NUMBER = re.compile(
    r"(?:\d\d|[+(A-Z]\d|\d[A-Z/])\S{0,40}(?:\s+\S{1,24}){0,3}\Z"
    rf"|(?:\s[*#]|\b(?:[A-Z]{{2}}|ext|{'|'.join(f'{month}|{month[:3]}' for month in MONTHS)}))\Z"
)


class Clause(str):
    """A clause that knows the text before it, since "Your code is:" decides how the next one is read."""

    before = ""

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """Only the synthesiser needs `before`. Other processes get a plain string."""
        return str, (str(self),)


class ClauseSplitter:
    """Splits one reply. The clauses join to exactly the input, and do not depend on how it was chunked."""

    def __init__(self) -> None:
        self._pending = self._before = ""
        self._words_cut = 0
        self._in_number: dict[int, bool] = {}  # by place in `_pending`, since every new character asks again

    def feed(self, piece: str) -> list[Clause]:
        clauses = []
        for character in piece:
            self._pending += character
            if end := self._end_at_mark() or self._end_of_first_phrase() or self._end_by_length():
                clauses.append(self._cut(end))
        return clauses

    def finish(self) -> list[Clause]:
        rest = [self._cut(len(self._pending))] if self._pending else []
        self._before, self._words_cut = "", 0
        return rest

    def _cut(self, end: int) -> Clause:
        clause, self._pending = Clause(self._pending[:end]), self._pending[end:]
        clause.before, self._before = self._before, (self._before + clause)[-_BEFORE_CHARACTERS:]
        self._in_number.clear()
        self._words_cut += len(_WORD.findall(clause))
        return clause

    def _end_at_mark(self) -> int | None:
        text = self._pending
        if _CERTAIN.search(text, len(text) - 1) and not (text[-1].isascii() and _ADDRESS.search(text)):
            mark, end = text[-1], len(text)
        elif match := _SPACED.search(text):
            mark, end = match["mark"], match.start("gap")
            if mark == "." and not _ends_sentence(text[: match.start()], match["next"]):
                return None
        elif (match := _REOPENED.search(text)) and not _LIST_NUMBER.search(text[: match.start()]):
            mark, end = ".", match.start("gap")
        else:
            return None
        needed = 1 if self._words_cut or mark in _SENTENCE_MARKS else _MIN_WORDS
        return end if len(_WORD.findall(text[:end])) >= needed else None

    def _end_of_first_phrase(self) -> int | None:
        """The caller waits for the first clause, so it ends where a speaker could first take a breath."""
        text = self._pending
        joint = None if self._words_cut else _FIRST_JOINT.search(text)
        if not joint or _NO_BREAK_AFTER.search(text, 0, joint.start()) or _OPEN_NUMBER.search(text, 0, joint.start()):
            return None
        return joint.start() if len(_WORD.findall(text, 0, joint.start())) >= _MIN_WORDS else None

    def _end_by_length(self) -> int | None:
        """A clause may be about three times as long as the speech before it, which plays during its synthesis."""
        text = self._pending
        words = list(_WORD.finditer(text))
        extra = len(words) - min(max(3 * self._words_cut + 2, 8), 30)
        if extra <= 0:
            return _end_by_characters(text)
        gaps = list(re.compile(r"\s++(?!\* )").finditer(text, words[_MIN_WORDS - 1].end()))
        outside_numbers = [gap for gap in gaps if not self._is_in_number(gap.start())]
        if gaps and not outside_numbers and extra <= _EXTRA_WORDS:
            return _end_by_characters(text)
        gaps = outside_numbers or gaps
        free = [gap for gap in gaps if not _NO_BREAK_AFTER.search(text, 0, gap.start())]
        joints = [gap for gap in gaps if _JOINT.match(text, gap.end())]
        return best[-1].start() if (best := joints or free or gaps) else words[-1].start()

    def _is_in_number(self, end: int) -> bool:
        if end not in self._in_number:
            self._in_number[end] = bool(_OPEN_NUMBER.search(self._pending, 0, end))
        return self._in_number[end]


def _end_by_characters(text: str) -> int | None:
    return (text.rfind(" ", MAX_CHARACTERS // 2) + 1 or len(text)) if len(text) >= MAX_CHARACTERS else None


def _ends_sentence(before: str, following: str) -> bool:
    """Whether a full stop ends a sentence, given the text before it and the next word's first character."""
    return not (
        _ABBREVIATION.search(before)
        or _LIST_NUMBER.search(before)
        or ((following.isdigit() or following in "+(") and _NUMBERING.search(before))
        or (following.islower() and _UNIT.search(before))
    )


def clauses_of(text: str) -> list[str]:
    splitter = ClauseSplitter()
    return [*splitter.feed(text), *splitter.finish()]
