"""Aligns a reply's text with its audio, to work out which words the caller heard."""

import re

from duplex_model.engine import OUTPUT_RATE

_MOST_PIECES = 256
_MOST_CHARACTERS = 16_384  # of the older pieces together
_CUT_WORD = re.compile(r"(?<![^\s\u2e80-\uffff])[^\s\u2e80-\uffff]*$")  # from U+2E80 on, scripts have no spaces


class SpokenText:
    def __init__(self) -> None:
        self._pieces: list[tuple[str, int]] = []

    def add(self, text: str, samples: int) -> None:
        self._pieces.append((text, samples))
        if len(self._pieces) > _MOST_PIECES:
            (first, first_samples), (second, second_samples) = self._pieces[:2]
            self._pieces[:2] = [((first + second)[-_MOST_CHARACTERS:], first_samples + second_samples)]

    def heard(self, played_s: float) -> str:
        """Assumes an even pace within each piece. A word that was cut in two is left out."""
        whole, left, reached = "".join(text for text, _ in self._pieces), round(played_s * OUTPUT_RATE), 0
        for text, samples in self._pieces:
            if left < samples:
                reached += len(text) * left // samples
                head = _CUT_WORD.sub("", whole[: reached + 1])
                return head[:reached].strip()
            left, reached = left - samples, reached + len(text)
        return whole.strip()
