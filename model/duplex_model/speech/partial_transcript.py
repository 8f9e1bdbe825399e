"""A recogniser's quick guess at how some speech begins, with its doubts."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

Guess = tuple[str, float]  # a word in lower case, or one Chinese character, and its probability

_WORD = re.compile(r"[\u4e00-\u9fff]|[^\W\u4e00-\u9fff]+(?:'[^\W\u4e00-\u9fff]+)?")


@dataclass(frozen=True)
class PartialTranscript:
    words: tuple[Guess, ...] = ()  # the likeliest first few, perhaps repeated
    openings: tuple[Guess, ...] = ()  # what else the first might be, itself included


def words_of(texts: Iterable[Guess]) -> tuple[Guess, ...]:
    """Takes the text up to each token, with that token's probability. A word has that of the token that begins it."""
    text, chances = "", list[float]()
    for text, chance in texts:
        chances += [chance] * (len(text) - len(chances))
    return tuple((word[0].lower(), chances[word.start()]) for word in _WORD.finditer(text.replace("\u2019", "'")))
