"""A fast, approximate transcript of the start of some speech, with the recogniser's probabilities."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

Guess = tuple[str, float]  # a word in lower case, or one Chinese character, and its probability

_WORD = re.compile(r"[\u4e00-\u9fff]|[^\W\u4e00-\u9fff]+(?:'[^\W\u4e00-\u9fff]+)?")


@dataclass(frozen=True)
class PartialTranscript:
    words: tuple[Guess, ...] = ()  # the likeliest first few, perhaps repeated
    openings: tuple[Guess, ...] = ()  # the candidates for the first word, including the chosen one

    @property
    def confidence(self) -> float:
        """The probability of the first word."""
        return self.words[0][1] if self.words else 0


def words_of(texts: Iterable[Guess]) -> tuple[Guess, ...]:
    """Takes the text up to each token, with that token's probability. A word gets its first token's probability."""
    text, probs = "", list[float]()
    for text, prob in texts:
        probs += [prob] * (len(text) - len(probs))
    return tuple((word[0].lower(), probs[word.start()]) for word in _WORD.finditer(text.replace("\u2019", "'")))
