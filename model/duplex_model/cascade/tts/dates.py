# ruff: noqa: RUF001
"""Reads dates that are written in figures. Where the order of day and month is unknown, it says them as written."""

import re
from re import Match

from duplex_model.cascade.tts.lexicon import MONTHS, UNITS, any_of

_START = r"(?<![\w.,:/])"
_END = r"(?![\w/]|[.,:]\d)"
_YEAR = r"(?:19|20)\d\d"
_YEAR_FIRST = re.compile(
    rf"{_START}(?<!\w-)(\d{{4}})([-/.])(0[1-9]|1[0-2])\2([0-3]\d)(?:(T)(?=\d\d:)|{_END}(?!-\w))", re.ASCII
)
_YEAR_LAST = re.compile(rf"{_START}(?<!\w-)([0-3]?\d)([-/.])([0-3]?\d)\2({_YEAR}){_END}(?!-\w)", re.ASCII)
_SLASHED = re.compile(rf"{_START}([0-3]?\d)/(\d\d?|{_YEAR})(/\d\d|/{_YEAR})?{_END}", re.ASCII)

_DATE_BEFORE = re.compile(
    r"\b(?:on|by|until|till|from|since|before|after|for|through|between|starting|ending)(?: the)? \Z"
    r"|\b(?:dates?d?|due|appointment|deadline|birthday|born|dob|expir\w+|exp|deliver\w*|arriv\w+|depart\w*|schedul\w+"
    r"|book\w*|reserv\w+|meeting|flight|visit|opening|available|closed|valid|check-?(?:in|out)|today|tomorrow"
    r"|(?:mon|tues|wednes|thurs|fri|satur|sun)day|mon|tue|wed|thu|fri|sat|sun)\b[^!?]{0,60}\Z"
    r"|\b(?:on|from|between) \d+/\d+(?:,| ?[-–]| (?:to|and|or)) ?\Z",
    re.IGNORECASE,
)
_DATE_AFTER = re.compile(r",? (?:at (?:\d|noon)|works|suits?|is (?:free|open|available|booked|an? \w+day))")
_FRACTION_AFTER = re.compile(
    rf"[ -](?:of|an?|full|empty|done|the (?:price|cost|size|time|way)|{any_of(UNITS)}"
    r"|(?:cup|inch|mile|pound|ounce|hour|tank|acre|teaspoon|tablespoon|gallon|lit(?:er|re))(?:e?s)?)\b| ?[=+×]"
)
_ARITHMETIC = re.compile(
    r"\b(?:fractions?|half|answer|equals?|equivalent|plus|minus|times|divided|simplif\w+|decimal|percent|probability"
    r"|chance|ratio|than|nearly|almost|roughly|(?<!how )(?<!what )about|add|ate|used?)\b|[=%]|\d 1/2\b",
    re.IGNORECASE,
)
_SCORE_BEFORE = re.compile(r"\b(?:rat(?:ed|ing)|scored?)(?: is| of|:)? \Z", re.IGNORECASE)


def spell_dates(text: str, before: str) -> str:
    text = _YEAR_FIRST.sub(lambda m: f"{MONTHS[int(m[3]) - 1]} {int(m[4])}, {m[1]}{' at ' if m[5] else ''}", text)
    text = _YEAR_LAST.sub(_year_last, text)
    return _SLASHED.sub(lambda match: _slashed(match, before), text)


def _year_last(match: Match[str]) -> str:
    month, day = sorted((int(match[1]), int(match[3])))
    if 1 <= month <= 12 and (12 < day <= 31 or day == month):
        return f"{MONTHS[month - 1]} {day}, {match[4]}"
    return f" {({'/': 'slash', '-': 'dash', '.': 'dot'})[match[2]]} ".join(match.group(1, 3, 4))


def _slashed(match: Match[str], before: str) -> str:
    """A fraction is left for a later rule."""
    left = f"{before} {match.string[max(0, match.start() - 80) : match.start()]}"
    right = match.string[match.end() :]
    as_written = match[0].replace("/", " slash ")
    if match[3] or len(match[2]) == 4 or re.search(r"\b0\d", match[0]):
        return as_written
    if right.startswith(" star") or _SCORE_BEFORE.search(left):
        return match[0].replace("/", " out of ")
    if match[0] == "24/7" or _FRACTION_AFTER.match(right) or re.search(r"(?<![\d/:])\d+ \Z|[=+×] \Z", left):
        return match[0]
    if _DATE_BEFORE.search(left) or _DATE_AFTER.match(right):
        return as_written
    is_fraction = match[0] == "1/2" or int(match[1]) >= int(match[2]) or _ARITHMETIC.search(f"{left} {right[:40]}")
    return match[0] if is_fraction else as_written
