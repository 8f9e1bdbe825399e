# ruff: noqa: RUF001
"""Text normalisation: turns written text into what a voice should say."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from re import Match

from duplex_model.cascade.tts.codes import spell_codes, spell_international_numbers
from duplex_model.cascade.tts.dates import spell_dates
from duplex_model.cascade.tts.lexicon import (
    BEFORE_NUMBERS,
    CURRENCIES,
    MONTHS,
    OPENERS,
    PLURAL,
    SHORT_FORMS,
    STREETS,
    TITLES,
    UNITS,
    any_of,
)
from duplex_model.cascade.tts.signs import spell_signs
from duplex_model.cascade.tts.spelling import PROTECTED, unprotect

_MID_LINE = "\ue000"  # starts a clause that does not start a line, so that no heading or bullet is found there
_LINKS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"!\[", "["),
        (r"\]\((?:https?://|www\.|mailto:|tel:|[/#]|[A-Za-z][\w-]*[./])[^\s)]*\)?", "]"),  # a link's target
        (r"<((?:https?|ftp)://[^\s>]+|[\w.+-]+@[\w.-]+)>", r"\1"),
        (r"</?(?:a|b|i|u|p|br|em|strong|code|pre|ul|ol|li|sub|sup|span|div|h\d)(?: [^<>]*=[^<>]*| ?/)?>", " "),
        (r"\\(?=[*#_])", ""),
    ]
]
_MARKUP = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in [
        (r"^[ \t]*(?:```|~~~)(?:[A-Za-z][\w+#-]*)?[ \t]*$", ""),
        (r"\b(?:(?:https?|ftp)://(?:www\.)?|www\.|mailto:)", ""),
        (r"(?<=\w)/(?=[\s.,]|$)", ""),
        (r"^[ \t]*(?:(?:#{1,6}|>+|[-+*•](?! \d+\W*$))[ \t]+)+(?:\[[ xX]\])?", ""),
        (r"^[ \t|:=*_-]{3,}$", ""),  # a rule, or the line under a table's head
        (r"^[ \t]*\||\|[ \t]*$", ""),
        (r"[ \t]*\|", ","),
        (r"(?<=[\d)])(?: ?\* ?(?=[\d(])| \* (?=[\w$€£-]))|(?<=\w) \* (?=[\w(])", " × "),
        (r"(?<=\d)(?:\*\*| \*\* )(?=\d)", "^"),
        (r"[*`]|~~", ""),
        (r"^([ \t]*\d{1,2})[.)][ \t]+(?=\S)", r"\1, "),
        (r"(?<!\S)[:;]-?[()DP](?!\w)", ""),
        (r"\\(?:times|cdot)\b", "×"),
        (r"\\[()]|[\[\]{}_\\•]", " "),  # between double brackets, Piper would take the text for phonemes
        (r"(?:\.{3,}|…) ?(?=[a-z])", ", "),
        (r"\.{3,}|…", ". "),
    ]
]
_SILENT_CATEGORIES = {"So", "Sk", "Me", "Cc", "Cf", "Cs", "Co", "Cn"}  # Cn: emoji newer than Python's tables
_SPOKEN_SYMBOLS = "°℃℉^`\n\t\u200c"
_VARIANTS = dict.fromkeys("‐‑‒﹣－", "-") | dict.fromkeys("\u00a0\u2007\u2009\u202f", " ") | {"＋": "+"}
_NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?"
_START = r"(?<![\w.,:/])"  # of a number, and not the middle of one
_END = r"(?![\w/]|[.,:]\d)"
_MONTH = "|".join(MONTHS)
_MONTH_SHORT = "|".join(short for short, word in BEFORE_NUMBERS.items() if word in MONTHS)
_COUNTED = re.compile(rf"(?: to \d+)?(?:{PLURAL}| people| yen| per\b)")  # "12 50 dollars" is another amount
_MONEY_AFTER = re.compile(r" (?:dollars|euros|pounds|rupees)\b")
_YEAR_CUE = re.compile(r"\b(?:[Tt]he|[Ii]n|[Ss]ince|\d(?:st|nd|rd|th),) \Z")
_SENTENCE_END = rf"$| (?:{OPENERS})\b"

_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion", "t": "trillion"}
_PER = UNITS | {"s": "second"}  # after a number alone, "s" is more often a decade
_COMPASS = {"N": "North", "S": "South", "E": "East", "W": "West"}
_POWERS = {"²": "squared", "³": "cubed", "^2": "squared", "^3": "cubed"}
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_DENOMINATORS = {2: "half", 3: "third", 4: "quarter", 5: "fifth", 6: "sixth", 7: "seventh", 8: "eighth", 9: "ninth"}
_DENOMINATORS |= {10: "tenth", 12: "twelfth", 16: "sixteenth", 100: "hundredth"}
_DECADES = "hundreds tens twenties thirties forties fifties sixties seventies eighties nineties".split()  # noqa: SIM905
_NUMBERED = "War|Part|Chapter|Volume|Book|Act|Phase|Stage|Type|Class|Level|Episode|Bowl|Apollo|Vatican"
_RULERS = (
    "Alexander|Benedict|Catherine|Charles|Cleopatra|Constantine|Darius|Edward|Elizabeth|Ferdinand|Francis|Frederick"
    "|George|Gregory|Henry|Ivan|James|John|Leo|Louis|Mary|Mehmed|Napoleon|Nicholas|Paul|Peter|Philip|Pius|Ramesses"
    "|Ramses|Richard|Wilhelm|William"
)
_PRONOUN = r"['’]| (?:am|have|can|will|would|think|know|do)\b"  # what shows that "I" is no numeral
_SYMBOLS = {"<=": "≤", ">=": "≥", "!=": "≠"}
_SYMBOL_NAMES = {
    "<": "is less than",
    ">": "is greater than",
    "≤": "is at most",
    "≥": "is at least",
    "≠": "is not equal to",
    "≈": "is about",
    "±": "plus or minus",
    "×": "times",
    "→": "to",
    "&": "and",
}


def spoken_form(text: str, language: str = "en", before: str = "") -> str:
    """`text` without markup and emoji, or "" if it has nothing to say.

    In English, it also spells out whatever espeak-ng would misread. `before` is the end of the reply's earlier
    clauses, where a word such as "code" may stand.
    """
    text, before = ("".join(map(_readable, each)) for each in (text, before))
    text = _rewritten(_LINKS, text)
    if language == "en":
        text = spell_signs(text, before)
    if before.rpartition("\n")[2].strip():
        text = _MID_LINE + text
    text = _plain(text)
    text = spell_out(text, _plain(before)) if language == "en" else spell_international_numbers(text)
    text = re.sub(r" (?=[,.;:!?]+(?: |$))|(?<=\() ", "", " ".join(unprotect(text).split()))
    text = re.sub(r"^(?:[ ,;:!?]|\.(?!\w))+", "", text)  # a mark with no word before it would be read by name
    return text if any(character.isalnum() for character in text) else ""


def _rewritten(rules: Iterable[tuple[re.Pattern[str], str | Callable[[Match[str]], str]]], text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text


def _plain(text: str) -> str:
    """One line with single spaces and no markup."""
    text = _rewritten(_MARKUP, text).replace(_MID_LINE, "")
    text = re.sub(rf"(?<=[\w%){PROTECTED}])[ \t]*\n", ".\n", text)  # a heading or a list's item ends with its line
    return " ".join(text.split())


def _readable(character: str) -> str:
    if character in "\ufe0e\ufe0f\u200d\u00ad":  # invisible inside a word or an emoji
        return ""
    if character.isdecimal():  # espeak-ng skips the digits of other scripts, and circled ones
        return str(int(character))
    if "①" <= character <= "⑳":
        return f" {unicodedata.numeric(character):.0f} "
    silent = unicodedata.category(character) in _SILENT_CATEGORIES and character not in _SPOKEN_SYMBOLS
    if silent or character in "ℹ↔⤴⤵◻◼◽◾〰〽":  # the emoji that are in other categories
        return " "
    return _VARIANTS.get(character, character)


def _ordinal(number: int) -> str:
    return f"{number}{'th' if number in (11, 12, 13) else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"


def _abbreviation(match: Match[str]) -> str:
    return SHORT_FORMS[match[1]] + ("." if match[2] and re.match(_SENTENCE_END, match.string[match.end() :]) else "")


def _street(match: Match[str]) -> str:
    return f"{match[1]} {'Street' if match[2] == 'St' else 'Drive'}{'' if match[3] is None else '.'}"


def _compass(match: Match[str]) -> str:
    return "".join(f"{_COMPASS[letter]} " for letter in match[1])


def _money(match: Match[str]) -> str:
    one, several, hundredth, hundredths = CURRENCIES[match["sign"]]
    amount = match["amount"] + (f" to {match['upper']}" if match["upper"] else "")
    if scale := match["scale"]:
        return f"{amount} {_SCALES.get(scale.lower(), scale.strip())} {several}"
    whole, _, cents = amount.partition(".")
    if match["upper"] or len(cents) != 2:
        return f"{amount} {one if amount == '1' else several}"
    parts = [f"{whole} {one if whole == '1' else several}"] if whole != "0" or cents == "00" else []
    if int(cents):
        parts.append(f"{int(cents)} {hundredth if int(cents) == 1 else hundredths}")
    return " and ".join(parts)


def _measure(match: Match[str]) -> str:
    noun, space, rest = UNITS[match["unit"]].partition(" ")
    if match["amount"] != "1" and match["gap"] != "-" and not noun.endswith("hertz"):
        noun = "feet" if noun == "foot" else f"{noun}s"
    shape = {"²": "square ", "³": "cubic "}.get(match["power"], "square " if match["square"] else "")
    per = f" per {_PER[match['per']]}" if match["per"] else ""
    return f"{match['amount']} {shape}{noun}{space}{rest}{per}"


def _time(match: Match[str]) -> str:
    hour, minutes, half = int(match[1]), match[2], match[3]
    if minutes == "00":
        return f"{hour}" if half else f"{hour} o'clock" if 0 < hour <= 12 else f"{hour} hundred"
    return f"{hour} {minutes}" if minutes[0] != "0" else f"{hour} oh {minutes[1]}"


def _fraction(match: Match[str]) -> str:
    whole, above, below = match[1], int(match[2]), int(match[3])
    if below not in _DENOMINATORS or above >= below:
        return f"{whole or ''}{above}{' ' if (above, below) in ((24, 7), (9, 11), (50, 50)) else ' over '}{below}"
    name = _DENOMINATORS[below] + ("" if above == 1 else "s")
    return f"{whole}and {'a' if above == 1 and below != 8 else above} {name}" if whole else f"{above} {name}"


def _year(match: Match[str]) -> str:
    century, rest = match[1], match[2]
    counted = _COUNTED.match(match.string, match.end()) and not _YEAR_CUE.search(match.string, 0, match.start())
    if counted or _MONEY_AFTER.match(match.string, match.end()) or (century == "20" and rest < "10"):
        return match[0]
    return f"{century} {'hundred' if rest == '00' else f'oh {rest[1]}' if rest < '10' else rest}"


def _decade(match: Match[str]) -> str:
    return "2 thousands" if match[0].startswith("2000") else f"{match[1] or ''} {_DECADES[int(match[2])]}"


def _roman(match: Match[str]) -> str:
    values = [{"I": 1, "V": 5, "X": 10}[letter] for letter in match[2]]
    number = sum(-value if value < after else value for value, after in zip(values, [*values[1:], 0], strict=True))
    if re.fullmatch(_NUMBERED, match[1]):
        return f"{match[1]} {number}"
    if re.fullmatch(_RULERS, match[1]) and (match[2] != "I" or not re.match(_PRONOUN, match.string[match.end() :])):
        return f"{match[1]} the {_ordinal(number)}"
    return f"{match[1]} {number}" if len(values) > 1 and match[2] != "IV" else match[0]  # "Malcolm X", "An IV"


def _dash(match: Match[str]) -> str:
    return " minus " if re.search(r"^\S+ (?:=|equals|is -?\d)", match.string[match.end() :]) else " to "


# The order matters: an amount with a unit is not a year.
_REWRITES: list[tuple[str, str | Callable[[Match[str]], str]]] = [
    ("℃", "°C"),
    ("℉", "°F"),
    (r"° (?=[CF]\b)", "°"),
    (rf"\b({any_of(SHORT_FORMS)})(?:(\.)|\b)", _abbreviation),
    (rf"\b([A-Z0-9]\w+) (St|Dr)(?:\.(?= [a-z]|,|({_SENTENCE_END}))|(?=,| [a-z]|$))", _street),
    (rf"(?<=[\d{PROTECTED}] )([NSEW]|[NS][EW])\.? (?=(?:\w+ ){{1,2}}(?:{STREETS})\b)", _compass),
    (rf"\b({any_of(TITLES)})\.(?= (?!(?:{OPENERS})\b)(?:[A-Z]|and\b))", lambda m: TITLES[m[1]]),
    (rf"\b({any_of(BEFORE_NUMBERS)})\. ?(?=[\d{PROTECTED}])", lambda m: f"{BEFORE_NUMBERS[m[1]]} "),
    (rf"(?<![\w°])((?:[A-Z]\.)*[A-Z])\.(?= [A-Z])(?!{_SENTENCE_END})", lambda m: m[1].replace(".", "-")),
    (r"(?<=\d )AD\b|\bAD(?= \d)", "A-D"),
    (r"\b([A-Z][a-z]+) ((?=[IVX])X{0,3}(?:IX|IV|V?I{0,3}))(?<! )\b(?!-)", _roman),
    (r"\bP\.O\.(?= Box)", "P-O"),
    (r"\b(?:PIN|ZIP)\b", lambda m: m[0].lower()),  # espeak-ng would spell them
    (r"\bWW(II?)\b", lambda m: f"World War {len(m[1])}"),
    (rf"\b({_MONTH_SHORT}) (?=[0-3]?\d{_END})", lambda m: f"{BEFORE_NUMBERS[m[1]]} "),
    (rf"\b({_MONTH}) ([0-3]?\d)[-–]([0-3]?\d){_END}", lambda m: f"{m[1]} {m[2]} to {_ordinal(int(m[3]))}"),
    (rf"\b({_MONTH}) ([0-3]?\d){_END}", lambda m: f"{m[1]} {_ordinal(int(m[2]))}"),
    (r"(?<![\w.])\.(?=\d)", "0."),
    (r"(?:(?<=[\d%])|(?<=°[CF])) ?[-–](?=[-–−]\d)", " to "),
    (r"(?:(?<![\w%)])[-–−]|(?<!\S)—|−)([$€£₹¥])(?=\d)|([$€£₹¥]) ?[-–—−] ?(?=\d)", r" minus \1\2"),
    (r"(?<![\w%)°])(?<![\d%] )(?<!°[CF] )(?:–|(?<!\S)—|(?<=[^\s(-])-)(?=\d)|− ?(?=\d)", " minus "),
    (
        rf"(?P<sign>[$€£₹¥]) ?(?P<amount>{_NUMBER})(?:[-–](?P=sign)?(?P<upper>{_NUMBER}))?"
        r"(?P<scale> (?:thousand|[mb]illion|trillion)\b|(?:bn|[kKmMBT])\b)?",
        _money,
    ),
    (r"(?:(?<=[\d%])|(?<=°[CF]))(?:[-–]| [-–] )(?=\d)", _dash),
    (r"(?<=\d) x (?=\d)|(?<=[1-9])x(?=\d)|(?<=\d0)x(?=\d)", " times "),
    (r"(?<=\d) / (?=\d)", " divided by "),
    (rf"{_START}([01]?\d|2[0-4]):([0-5]\d)(?![\d:])(?=( ?[AaPp]\.?[Mm]\b)?)", _time),
    (r"(?<=\d) ?([AaPp])(?:\.[Mm]\.(?!$)|\.?[Mm]\b)", lambda m: f" {m[1].upper()}-M"),
    (rf"{_START}(\d+):(\d+){_END}", r"\1 to \2"),
    (r"(?<![\w.,])['’]?(1\d|20)?(\d)0['’]?s\b", _decade),
    (rf"{_START}(?<!minus )(?<! -)(?<!^-)(1[1-9]|20)(\d\d){_END}(?! ?(?:[%°+=×÷]|(?:{any_of(UNITS)})\b))", _year),
    (
        rf"(?<![^\W\d])(?P<amount>(?<![\d.,]){_NUMBER}|\b[mb]illion)(?P<gap>[ -]?)(?P<square>sq\.? )?"
        rf"(?P<unit>{any_of(UNITS)})(?P<power>[²³])?(?:/(?P<per>{any_of(_PER)}))?"
        r"(?!\w|-[a-z])(?:\.(?= [a-z]))?",
        _measure,
    ),
    (r"°([CF])\b", lambda m: " degrees " + UNITS[m[0]].split()[1]),
    (r"\bkm/h\b", "kilometers per hour"),
    (rf"{_START}(\d+ )?(\d{{1,3}})/(\d{{1,3}}){_END}", _fraction),
    (r"(?:[²³]|\^[23])(?![\d⁰¹²³⁴-⁹]|\.\d)(?<![⁰¹²³⁴-⁹⁻].)", lambda m: f" {_POWERS[m[0]]} "),
    (r"[⁰¹²³⁴-⁹⁻]+|\^(?=[\w(-])", lambda m: " to the power of " + m[0].translate(_SUPERSCRIPTS).lstrip("^")),
    (rf"# ?(?=[\d{PROTECTED}]|of\b)", " number "),
    (r"(?<!\w)#", ""),
    (r"~ ?(?=\d)", "about "),
    (r"[-=]>", "→"),
    (any_of(_SYMBOLS), lambda m: _SYMBOLS[m[0]]),
    (any_of(_SYMBOL_NAMES), lambda m: f" {_SYMBOL_NAMES[m[0]]} "),
    (r"\band/or\b", "and or"),
    (r"(?<=[^\W\d])(?: [-–] |--| -- |—)(?=[^\W\d])", ", "),  # espeak-ng runs on without a pause
]
_RULES = [(re.compile(pattern, re.ASCII), replacement) for pattern, replacement in _REWRITES]


def spell_out(text: str, before: str) -> str:
    """Rewrites the English that espeak-ng misreads. `text` is one line with single spaces.

    espeak-ng reads whole numbers, decimals, ordinals, percentages, negatives and most acronyms correctly, so digits
    stay digits: 1969 becomes "19 69". Dates and codes go first, since they look like ranges and amounts.
    """
    return _rewritten(_RULES, spell_codes(spell_dates(text, before), before))
