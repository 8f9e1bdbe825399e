"""Spells a code out character by character, and protects finished text from later rules."""

import re

# Protected ASCII moves to private-use characters, which the input never has and no rule matches.
PROTECTED = "\ue020-\ue07e"
PROTECTED_DIGIT = "[\ue030-\ue039]"
_PROTECT = {code: 0xE000 + code for code in range(0x20, 0x7F)}
_UNPROTECT = {moved: code for code, moved in _PROTECT.items()}

_WORD_LETTERS = 6  # a run this long is a word, as in SUMMER25 or 1-800-FLOWERS


def protect(text: str) -> str:
    """Without this, the "5 V" of a spelled code would become five volts."""
    return text.translate(_PROTECT)


def unprotect(text: str) -> str:
    return text.translate(_UNPROTECT)


def spelled(code: str) -> str:
    """The letters and digits of `code`, with a pause between its groups and within long ones."""
    groups = []
    for group in re.findall(r"[A-Za-z\d]+", code):
        parts = re.fullmatch(r"([A-Za-z]+)(\d*)", group)
        if parts and len(parts[1]) >= _WORD_LETTERS and not code.isalpha():
            groups += [parts[1].lower(), *map(letters, _chunks(parts[2]))]
        elif parts and len(group) > 5:
            groups += map(letters, _chunks(parts[1]) + _chunks(parts[2]))
        else:
            groups += map(letters, _chunks(group))
    return ", ".join(groups)


def letters(characters: str) -> str:
    """espeak-ng takes an "A" before another word for the article, unless a hyphen follows it."""
    return " ".join(characters.upper()).replace("A ", "A- ")


def _chunks(group: str) -> list[str]:
    """Threes that end in a four where one is left over, as in 415 555 0123, or fours where they fit."""
    if len(group) <= 5:
        return [group] if group else []
    if len(group) == 11:  # a country code or a trunk prefix, and ten digits
        return [group[0], *_chunks(group[1:])]
    size = 3 if len(group) % 4 else 4
    last = len(group) - (4 if len(group) % size == 1 else 1)
    starts = range(0, last + 1, size)
    return [group[start : start + size if start != starts[-1] else None] for start in starts]
