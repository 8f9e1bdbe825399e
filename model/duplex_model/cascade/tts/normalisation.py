# ruff: noqa: RUF001
"""Text normalisation: turns written text into what a voice should say."""

import re
import unicodedata
from collections.abc import Callable
from re import Match

TITLES = {  # these stand before a name
    "Mr": "Mister",
    "Mrs": "Missus",
    "Ms": "Miz",
    "Dr": "Doctor",
    "Prof": "Professor",
    "St": "Saint",
    "Mt": "Mount",
    "Ft": "Fort",
    "Gen": "General",
    "Gov": "Governor",
    "Sen": "Senator",
    "Rep": "Representative",
    "Rev": "Reverend",
    "Capt": "Captain",
    "Col": "Colonel",
    "Lt": "Lieutenant",
    "Sgt": "Sergeant",
}

SHORT_FORMS = {
    "e.g": "for example",
    "E.g": "For example",
    "i.e": "that is",
    "I.e": "That is",
    "etc": "et cetera",
    "vs": "versus",
    "approx": "approximately",
    "Ph.D": "P H D",
    "Jr": "Junior",
    "Sr": "Senior",
    "Inc": "Incorporated",
    "Ltd": "Limited",
    "Corp": "Corporation",
    "Dept": "Department",
    "Ave": "Avenue",
    "Blvd": "Boulevard",
    "Rd": "Road",
}

MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905

# These are abbreviations only before a number. Anywhere else, most of them are words or names.
BEFORE_NUMBERS = {"No": "number", "Fig": "figure", "Vol": "volume", "pp": "pages", "ca": "circa", "Sept": "September"}
BEFORE_NUMBERS |= {month[:3]: month for month in MONTHS if month != "May"}

# After an abbreviation, one of these shows that the sentence has ended too.
OPENERS = "It|Its|The|This|That|These|Those|They|There|He|She|We|You|I|In|If|But|And|However|What|How|Would|Do|Is"
_MARKUP = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in [
        (r"^[ \t]*(?:```|~~~)[\w+#-]*[ \t]*$", ""),
        (r"!\[", "["),
        (r"\]\([^\s)]*\)?", ""),  # a link's target
        (r"<((?:https?|ftp)://[^\s>]+)>", r"\1"),
        (r"</?(?:a|b|i|u|p|br|em|strong|code|pre|ul|ol|li|sub|sup|span|div|h\d)(?: [^<>]*=[^<>]*| ?/)?>", " "),
        (r"\b(?:(?:https?|ftp)://(?:www\.)?|www\.|mailto:)", ""),
        (r"(?<=\w)/(?=[\s.,]|$)", ""),
        (r"^[ \t]*(?:(?:#{1,6}|>+|[-+*•](?! \d+\W*$))[ \t]+)+(?:\[[ xX]\])?", ""),
        (r"^[ \t|:=*_-]{3,}$", ""),  # a rule, or the line under a table's head
        (r"^[ \t]*\||\|[ \t]*$", ""),
        (r"[ \t]*\|", ","),
        (r"(?<=[\d)]) ?\* ?(?=[\d(])|(?<=\b\w) \* (?=\w\b)", " × "),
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
_NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?"
_START = r"(?<![\w.,:/])"  # of a number, and not the middle of one
_END = r"(?![\w/]|[.,:]\d)"
_MONTH = "|".join(MONTHS)
_SENTENCE_END = rf"$| (?:{OPENERS})\b"

_CURRENCIES = {  # one, several, and the same for hundredths
    "$": ("dollar", "dollars", "cent", "cents"),
    "€": ("euro", "euros", "cent", "cents"),
    "£": ("pound", "pounds", "penny", "pence"),
    "₹": ("rupee", "rupees", "paisa", "paise"),
    "¥": ("yen", "yen", "sen", "sen"),
}
_SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion", "t": "trillion"}
_UNITS = {
    "km": "kilometer",
    "m": "meter",
    "cm": "centimeter",
    "mm": "millimeter",
    "nm": "nanometer",
    "mi": "mile",
    "yd": "yard",
    "ft": "foot",
    "kg": "kilogram",
    "g": "gram",
    "mg": "milligram",
    "lb": "pound",
    "lbs": "pound",
    "oz": "ounce",
    "L": "liter",
    "ml": "milliliter",
    "mL": "milliliter",
    "tsp": "teaspoon",
    "tbsp": "tablespoon",
    "h": "hour",
    "hr": "hour",
    "hrs": "hour",
    "min": "minute",
    "mins": "minute",
    "sec": "second",
    "ms": "millisecond",
    "mph": "mile per hour",
    "kph": "kilometer per hour",
    "KB": "kilobyte",
    "kB": "kilobyte",
    "MB": "megabyte",
    "GB": "gigabyte",
    "TB": "terabyte",
    "Mbps": "megabit per second",
    "Hz": "hertz",
    "kHz": "kilohertz",
    "MHz": "megahertz",
    "GHz": "gigahertz",
    "V": "volt",
    "W": "watt",
    "kW": "kilowatt",
    "kWh": "kilowatt-hour",
    "kcal": "kilocalorie",
    "°": "degree",
    "°C": "degree Celsius",
    "°F": "degree Fahrenheit",
    "¢": "cent",
}
_PER = _UNITS | {"s": "second"}  # after a number alone, "s" is more often a decade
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


def spoken_form(text: str, language: str = "en") -> str:
    """`text` without markup and emoji, or "" if it has nothing to say.

    In English, it also spells out whatever espeak-ng would misread.
    """
    text = "".join(map(_readable, text))
    for pattern, replacement in _MARKUP:
        text = pattern.sub(replacement, text)
    text = re.sub(r"(?<=[\w%)])[ \t]*\n", ".\n", text)  # a heading or a list's item ends with its line
    text = " ".join(text.split())
    if language == "en":
        text = spell_out(text)
    text = re.sub(r" (?=[,.;:!?]+(?: |$))", "", " ".join(text.split()))
    text = re.sub(r"^(?:[ ,;:!?]|\.(?!\w))+", "", text)  # a mark with no word before it would be read by name
    return text if any(character.isalnum() for character in text) else ""


def _readable(character: str) -> str:
    if character in "\ufe0e\ufe0f\u200d\u00ad":  # invisible inside a word or an emoji
        return ""
    silent = unicodedata.category(character) in _SILENT_CATEGORIES and character not in _SPOKEN_SYMBOLS
    return " " if silent or character in "ℹ↔⤴⤵◻◼◽◾〰〽" else character  # the emoji that are in other categories


def _ordinal(number: int) -> str:
    return f"{number}{'th' if number in (11, 12, 13) else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"


def _abbreviation(match: Match[str]) -> str:
    return SHORT_FORMS[match[1]] + ("." if match[2] and re.match(_SENTENCE_END, match.string[match.end() :]) else "")


def _street(match: Match[str]) -> str:
    return f"{match[1]} {'Street' if match[2] == 'St' else 'Drive'}{'' if match[3] is None else '.'}"


def _money(match: Match[str]) -> str:
    one, several, hundredth, hundredths = _CURRENCIES[match["sign"]]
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
    noun, space, rest = _UNITS[match["unit"]].partition(" ")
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
    if century == "20" and rest < "10":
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


def _any_of(words: dict[str, str]) -> str:
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True)))


# The order matters: dates and telephone numbers are not ranges, and an amount with a unit is not a year.
_REWRITES: list[tuple[str, str | Callable[[Match[str]], str]]] = [
    ("℃", "°C"),
    ("℉", "°F"),
    (r"° (?=[CF]\b)", "°"),
    (rf"\b({_any_of(SHORT_FORMS)})(?:(\.)|\b)", _abbreviation),
    (rf"\b([A-Z0-9]\w+) (St|Dr)\.(?= [a-z]|,|({_SENTENCE_END}))", _street),
    (rf"\b({_any_of(TITLES)})\.(?= (?!(?:{OPENERS})\b)(?:[A-Z]|and\b))", lambda m: TITLES[m[1]]),
    (rf"\b({_any_of(BEFORE_NUMBERS)})\. ?(?=\d)", lambda m: f"{BEFORE_NUMBERS[m[1]]} "),
    (rf"(?<![\w°])((?:[A-Z]\.)*[A-Z])\.(?= [A-Z])(?!{_SENTENCE_END})", lambda m: m[1].replace(".", "-")),
    (r"(?<=\d )AD\b|\bAD(?= \d)", "A-D"),
    (r"\b([A-Z][a-z]+) ((?=[IVX])X{0,3}(?:IX|IV|V?I{0,3}))(?<! )\b(?!-)", _roman),
    (r"\bWW(II?)\b", lambda m: f"World War {len(m[1])}"),
    (rf"{_START}(\d{{4}})-(0[1-9]|1[0-2])-([0-3]\d){_END}", lambda m: f"{MONTHS[int(m[2]) - 1]} {int(m[3])}, {m[1]}"),
    (rf"\b({_MONTH}) ([0-3]?\d){_END}", lambda m: f"{m[1]} {_ordinal(int(m[2]))}"),
    (
        rf"{_START}(?:(?:1-)?\d{{3}}-|\(\d{{3}}\) ?)\d{{3}}-\d{{4}}{_END}|{_START}\d{{3}}-(?!\d\d00)\d{{4}}{_END}",
        lambda m: ", ".join(" ".join(group) for group in re.findall(r"\d+", m[0])),
    ),
    (r"(?<![\w.])\.(?=\d)", "0."),
    (r"(?<!\w)[-−]([$€£₹¥])(?=\d)", r"minus \1"),
    (
        rf"(?P<sign>[$€£₹¥]) ?(?P<amount>{_NUMBER})(?:[-–](?P=sign)?(?P<upper>{_NUMBER}))?"
        r"(?P<scale> (?:thousand|[mb]illion|trillion)\b|(?:bn|[kKmMBT])\b)?",
        _money,
    ),
    (r"(?:(?<=[\d%])|(?<=°[CF]))(?:[-–]| [-–] )(?=\d)", _dash),
    (r"(?<=\d) ?− ?(?=\d)", " minus "),
    (r"(?<=\d) x (?=\d)|(?<=[1-9])x(?=\d)|(?<=\d0)x(?=\d)", " times "),
    (r"(?<=\d) / (?=\d)", " divided by "),
    (rf"{_START}([01]?\d|2[0-4]):([0-5]\d)(?![\d:])(?=( ?[AaPp]\.?[Mm]\b)?)", _time),
    (r"(?<=\d) ?([AaPp])(?:\.[Mm]\.(?!$)|\.?[Mm]\b)", lambda m: f" {m[1].upper()}-M"),
    (rf"{_START}(\d+):(\d+){_END}", r"\1 to \2"),
    (r"(?<![\w.,])['’]?(1\d|20)?(\d)0['’]?s\b", _decade),
    (rf"{_START}(1[1-9]|20)(\d\d){_END}(?! ?(?:[%°+=×÷]|(?:{_any_of(_UNITS)})\b))", _year),
    (
        rf"(?<![^\W\d])(?P<amount>(?<![\d.,]){_NUMBER}|\b[mb]illion)(?P<gap>[ -]?)(?P<square>sq\.? )?"
        rf"(?P<unit>{_any_of(_UNITS)})(?P<power>[²³])?(?:/(?P<per>{_any_of(_PER)}))?"
        r"(?!\w|-[a-z])(?:\.(?= [a-z]))?",
        _measure,
    ),
    (r"°([CF])\b", lambda m: " degrees " + _UNITS[m[0]].split()[1]),
    (r"\bkm/h\b", "kilometers per hour"),
    (rf"{_START}(\d+ )?(\d{{1,3}})/(\d{{1,3}}){_END}", _fraction),
    (r"(?:[²³]|\^[23])(?![\d⁰¹²³⁴-⁹]|\.\d)(?<![⁰¹²³⁴-⁹⁻].)", lambda m: f" {_POWERS[m[0]]} "),
    (r"[⁰¹²³⁴-⁹⁻]+|\^(?=[\w(-])", lambda m: " to the power of " + m[0].translate(_SUPERSCRIPTS).lstrip("^")),
    (r"#(?=\d)", "number "),
    (r"(?<!\w)#", ""),
    (r"~ ?(?=\d)", "about "),
    (r"[-=]>", "→"),
    (_any_of(_SYMBOLS), lambda m: _SYMBOLS[m[0]]),
    (_any_of(_SYMBOL_NAMES), lambda m: f" {_SYMBOL_NAMES[m[0]]} "),
    (r"\band/or\b", "and or"),
    (r"(?<=[^\W\d])(?: [-–] |--| -- |—)(?=[^\W\d])", ", "),  # espeak-ng runs on without a pause
]
_RULES = [(re.compile(pattern, re.ASCII), replacement) for pattern, replacement in _REWRITES]


def spell_out(text: str) -> str:
    """Rewrites the English that espeak-ng misreads. `text` is one line with single spaces.

    espeak-ng reads whole numbers, decimals, ordinals, percentages, negatives and most acronyms correctly, so digits
    stay digits: 1969 becomes "19 69".
    """
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return text
