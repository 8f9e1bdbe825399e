"""Finds the letters that a voice cannot read. espeak-ng would name each one: "Thai letter E 0 1"."""

import re
import unicodedata
from itertools import groupby

# The languages of Piper and espeak-ng that are not written in Latin letters, by the start of their letters' names.
_LANGUAGES = {
    "ARABIC": "ar fa ku ps sd ug ur",
    "ARMENIAN": "hy hyw",
    "BENGALI": "as bn bpy",
    "BOPOMOFO": "cmn zh",
    "CHEROKEE": "chr",
    "CJK": "cmn hak ja ko yue zh",
    "CYRILLIC": "ba be bg bs cv kk ky mk mn nog ru sr tt uk uz",
    "DEVANAGARI": "hi kok mr ne",
    "ETHIOPIC": "am ti",
    "GEORGIAN": "ka",
    "GREEK": "el grc",
    "GUJARATI": "gu",
    "GURMUKHI": "pa",
    "HANGUL": "ko",
    "HEBREW": "he",
    "HIRAGANA": "ja",
    "IDEOGRAPHIC": "cmn hak ja yue zh",
    "KANNADA": "kn",
    "KATAKANA": "ja",
    "MALAYALAM": "ml",
    "MYANMAR": "my shn",
    "ORIYA": "or",
    "SINHALA": "si",
    "TAMIL": "ta",
    "TELUGU": "te",
    "THAI": "th",
}
_FOR_EVERY_VOICE = {"", "COMBINING", "MODIFIER", "VARIATION"}
# espeak-ng knows the letters of European alphabets in any language, and other accented or styled ones only in these.
_KNOWN_LETTER = re.compile("[\0-\u017f\u0218-\u021b\u0386-\u03ce]")
_WITH_MORE_ACCENTS = {"cmn", "vi", "yo", "zh"}


def readable(text: str, language: str) -> tuple[str, list[str]]:
    """`text` without the words that a voice of `language` cannot read, and the names of their scripts."""
    kept, missing = [], []
    for script, run in groupby(text, _script):
        letters = "".join(run)
        if script in _FOR_EVERY_VOICE or language in _LANGUAGES.get(script, "").split():
            kept.append(letters)
        elif script == "LATIN" or (script == "GREEK" and len(letters) <= 2):  # a symbol, such as "π"
            kept += (_plain(letter, language) for letter in letters)
        else:
            kept.append(" ")
            missing.append(script if script == "CJK" else script.title())
    return "".join(kept), list(dict.fromkeys(missing))


def _plain(letter: str, language: str) -> str:
    if _KNOWN_LETTER.match(letter):
        return letter
    if language in _WITH_MORE_ACCENTS:
        return unicodedata.normalize("NFKC", letter)
    return "".join(part for part in unicodedata.normalize("NFKD", letter) if not unicodedata.combining(part))


def _script(character: str) -> str:
    """Empty for a sign or a digit. A styled letter, such as a full-width one, counts as its plain form."""
    if character.isascii() or character.isdigit() or unicodedata.category(character)[0] not in "LMN":
        return ""
    plain = unicodedata.normalize("NFKC", character)[0]
    if plain.isascii() and not plain.isalpha():  # "½"
        return ""
    return re.split("[ -]", unicodedata.name(plain, "UNNAMED"))[0]
