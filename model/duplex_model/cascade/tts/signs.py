# ruff: noqa: RUF001
"""Names the signs in e-mail addresses, URLs and keypad instructions, before they are taken for Markdown."""

import re
from re import Match

from duplex_model.cascade.tts.spelling import letters, protect, spelled

_NAMES = {
    "@": "at",
    ".": "dot",
    "_": "underscore",
    "-": "dash",
    "+": "plus",
    "/": "slash",
    ":": "colon",
    "?": "question mark",
    "=": "equals",
    "&": "and",
    "%": "percent",
    "~": "tilde",
    "#": "hash",
    "*": "star",
    ",": "comma",
    ";": "semicolon",
    "!": "exclamation mark",
    "$": "dollar",
    "'": "apostrophe",
}
_TWO_LETTER_WORDS = {"co", "go", "in", "me", "my", "to", "up"}

_HOST = r"[^\W_][\w-]*(?:\.[^\W_][\w-]*)+"
_PATH = r"(?::\d+)?(?:[/?#][\w./?=&%~#+:@,;!$-]*[^\W_])?"
_ADDRESS = re.compile(
    r"(?<![\w.@+-])(?P<emphasis>_{0,2})(?:"
    rf"(?:mailto:)?(?P<email>\w[\w.+%'-]{{0,63}}@(?!\d+\.\d){_HOST})"
    rf"|(?:(?:https?|ftp)://(?:www\.)?|www\.)(?P<url>(?:{_HOST}|localhost){_PATH})"
    rf"|(?P<bare>(?:[^\W_][\w-]{{0,62}}\.){{1,5}}(?:com|org|net|edu|gov|info|app|dev|io|ai|co|uk|us|ca|au|de|fr|eu)\b{_PATH}"
    rf"|(?:\d{{1,3}}\.){{3}}\d{{1,3}}(?<!\.\d\d\d\.\d\d\d\.\d\d\d)(?!\.?\d){_PATH})"
    r")/?(?P=emphasis)"
)
_USER_NAME = re.compile(r"(?<![\w\\])@?[^\W_]+(?:_[^\W_]+)+")

_PRESS = (
    r"\b(?:press|dial|hit|tap|push|enter|type|key in|select|hold|text)(?:e?s|l?ed|l?ing)?\b"
    r"|\b(?:call|followed by|ending with|keypad)\b"
)
_JUST_AFTER_PRESS = re.compile(rf"(?:{_PRESS})[*_]*:?(?: the)?\s*[\"'“‘(\[`]*\Z", re.IGNORECASE)
_AFTER_PRESS = re.compile(rf"(?:{_PRESS})[^.!?]*\Z", re.IGNORECASE)
_AFTER_FUNCTION_WORD = re.compile(r"\b(?:the|an?|or|and|then|with|use|is)\s+\Z", re.IGNORECASE)
_PURPOSE = re.compile(r"[\"'”’)`]* (?:to|for|when|keys?|buttons?|signs?|symbols?)\b")
_KEYS = re.compile(r"(?<![\w*#])\d*[*#][\d*#]*(?![\w*#]|[.,:]\d)")
_MASKED = re.compile(r"(?<![\w*•])(?:(?:[*•xX]{4,12}|•••|[xX]{2,3}(?=-))[ -]?){1,4}(\d{2,6})(?![\w]|\*{4})")
_RATING = re.compile(r"(?<=\b[1-5])\*(?= (?:hotel|resort|rating|review)s?\b)")


def spell_signs(text: str, before: str) -> str:
    text = _ADDRESS.sub(_address, text)
    text = _USER_NAME.sub(lambda match: _named(match[0]), text)
    text = _MASKED.sub(lambda match: protect(spelled(match[1])), text)
    text = _RATING.sub(" star", text)
    return _KEYS.sub(lambda match: _keys(match, before), text)


def _address(match: Match[str]) -> str:
    address = match["email"] or match["url"] or match["bare"]
    if re.fullmatch(r"[A-Za-z]+\.(?:com|org|net)", address):  # espeak-ng reads this well
        return protect(address)
    return _named(address)


def _named(address: str) -> str:
    words = []
    for part in re.findall(r"\d+|[^\W\d_]+|.", address):
        if part.isdigit():
            words.append(spelled(part))
        elif part.isalpha() and part.isascii() and len(part) <= 2 and part not in _TWO_LETTER_WORDS:
            words.append(letters(part))
        else:
            words.append(_NAMES.get(part, part))
    return protect(re.sub(r"\bA ", "A- ", " ".join(words)))


def _keys(match: Match[str], before: str) -> str:
    """A run of stars, hashes and digits is named if it is to be pressed. Otherwise it is markup or arithmetic."""
    left = before + match.string[max(0, match.start() - 160) : match.start()]
    right = match.string[match.end() :].partition("\n")[0]
    emphasised = re.fullmatch(r"(\*{1,3})([\d#][\d*#]*?|\*[\d#]*)\1", match[0])
    keys = emphasised[2] if emphasised else match[0]
    if keys.isdigit():
        return match[0]
    pressed = bool(_JUST_AFTER_PRESS.search(left))
    if len(keys) == 1:
        named = pressed or _is_key(keys, left, right)
    elif "#" in keys[1:]:
        named = bool(keys.strip("#")) or pressed
    elif keys[0] == "*":  # *67, unless a later star closes it as emphasis
        named = (pressed or bool(_AFTER_PRESS.search(left))) and keys[1] != "*" and not re.search(r"[\w.!]\*", right)
    else:
        named = pressed and keys[-1] != "*" and not re.search(r"(?i)(?:select|hit|type|call)\W*\Z", left)
    if not named:
        return match[0]
    return protect(" ".join(_NAMES.get(part) or spelled(part) for part in re.findall(r"\d+|.", keys)))


def _is_key(sign: str, left: str, right: str) -> bool:
    """Whether a lone star or hash is a key, and not a bullet, a heading, a product or the end of an emphasis."""
    if not left.rpartition("\n")[2].strip():
        return bool(_PURPOSE.match(right) and (sign == "#" or not left.strip()))
    if left[-1] in "\"'“‘(`":
        return right[:1] in tuple("\"'”’)`")
    if not left[-1].isspace() or re.match(r" (?:of\b|[\d(]|[b-z]\b)", right):
        return False
    return bool(_PURPOSE.match(right) or _AFTER_PRESS.search(left) or _AFTER_FUNCTION_WORD.search(left))
