# ruff: noqa: RUF001
"""Finds telephone numbers and codes, by their shape or by a cue word, and spells them. Amounts and ranges stay."""

import re
from re import Match

from duplex_model.cascade.tts.lexicon import PLURAL, STREETS, UNITS, any_of
from duplex_model.cascade.tts.spelling import PROTECTED_DIGIT, letters, protect, spelled

_CONTEXT_CHARACTERS = 160

# What follows an amount.
_MEASURE = (
    rf" ?[%°€£$¢=×÷]|[ -]?(?:{any_of(UNITS)})(?![\w-])|[ -](?:(?:thousand|[mb]illion|percent|per|each|an? (?:night|day"
    r"|week|month|year)|USD|EUR|GBP|yen|BCE?|AD|people|feet|square|[AaPp]\.?[Mm]|o'clock)|(?:dollar|euro|pound|cent|rupee"
    r"|mile|(?:kilo)?met(?:er|re)|second|minute|hour|day|week|month|year|time|line|digit|character|point|unit|item)s?)\b"
)
_MEASURE_AFTER = re.compile(_MEASURE)
_PLURAL_AFTER = re.compile(PLURAL)
_AMOUNT_BEFORE = re.compile(
    r"(?:[=×÷^~<>≈−]|[+*/] |(?<!\S)[-–]|\b(?:USD|EUR|GBP|about|around|nearly|over|approximately|than|equals|times))"
    r" ?\Z"
)
_PRICE_BEFORE = re.compile(
    r"[$€£₹¥] ?[-–−]?\Z|\b(?:price|cost|total|balance|fee|amount|limit|charge|rate|value|size|length|number(?= of))"
    r" (?:of|on|for|in) (?:[^\s.,!?]+ ){1,4}(?:is|was|will be):? \Z"
)
_SPACED_THOUSANDS = re.compile(r"(?<![\w.,+-])(?<![\d)] )[1-9]\d{0,2}(?: \d{3}){1,4}(?![\w/]|[ -]\d)")

_GROUP = r"(?:\(\+?\d{1,5}\) ?)?[A-Za-z\d]+"
_JOINED = rf"\+?{_GROUP}(?:(?:[-–]|(?<=\d)[./](?=\d)|(?=\(\d)){_GROUP})*"
_WHOLE = r"(?![\w/]|[-–.,:]\d)"
# Groups with a space between them are one candidate, unless the next group is an amount or a time of its own.
_NEXT = rf" (?:- (?=\d{{3}}))?(?:[A-Z]{{4}} )?(?=\(?[A-Z]*\d)(?!\d+(?:{_MEASURE}|st|nd|rd|th|/\d\b)){_JOINED}{_WHOLE}"
_FIRST = rf"(?<![\w+])(?<!\d[.,:/])(?=[+(A-Za-z-]{{0,16}}\d){_JOINED}{_WHOLE}"
_CANDIDATE = re.compile(rf"(?P<first>{_FIRST})(?:{_NEXT}){{0,9}}", re.ASCII)

_INTERNATIONAL = r"\(?\+(?!\d+\.\d+$)(?=(?:\D*\d){8})[\d ().–/-]+"
_CODE_SHAPE = re.compile(
    rf"{_INTERNATIONAL}"
    r"|(?:1[ .–-]?)?(?:\(\d{3}\) ?|\d{3}[ .–/-])(?!000)\d{3}[ .–-]\d{4}"  # North America
    r"|\(\d{2,5}\) ?\d{3}[\d .–-]{3,}"  # an area code in brackets
    r"|\(?0\d(?!\.\d+$)[\d ().–/-]*\d"  # a leading zero
    r"|\d+(?:[-–]\d+){2,}(?:-[A-Z]+)?|1-8\d\d(?:-[A-Z\d]+)+"
    r"|\d{3} 0\d{3}|1[38]00 \d{3} \d{3}"
    r"|\d{5}-\d{4}"  # ZIP+4
    r"|(?!(?:(?:1\d|20)\d\d ?)+$)\d{4}(?: \d{4,6}){2,}(?: \d{1,3})?"  # a card, and not a row of years
    r"|[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}|[A-Z]\d[A-Z] \d[A-Z]\d"  # British and Canadian post codes
    r"|[A-Z]{2}\d\d(?: [A-Z\d]{4}){2,}(?: [A-Z\d]{1,3})?"  # an IBAN
)
_QUANTITY = re.compile(
    rf"(?:USD|EUR|GBP)?[\d.]+(?:[-–x][\d.]+)*(?:-?(?:{any_of(UNITS)}|st|nd|rd|th|s|[kKMBp]|[AaPp][Mm]|BCE?|AD)|(?:-[a-z]+)+)"
    r"|\d+x\d+|(?:USD|EUR|GBP)[\d.]+|\+?\d+\.\d+(?:[-–][\d.]+)?"
)

# These name a code, so even "the code for your front door is 1200" has one.
_CODE = (
    r"(?:pass|post|zip|bar)?codes?|passwords?|pins?|otp|cv[vc]2?|ids?|identifier|references?|ref|confirmation|locator|pnr"
    r"|extensions?|ext|zip|iban|ssn|isbn|vin|imei|sku|serial|tracking|plate|digits|(?:tele)?phone|tel|mobile|cell|fax"
    r"|(?:hot|help|land)line|whatsapp|username"
)
# These have a number, but also a price or a size.
_PLACE = r"room|rm|suite|ste|apartment|apt|flat|flight|gate|train|bus|box|locker|cabin"
_THING = (
    rf"{_PLACE}|order|booking|reservation|account|acct|card|ticket|invoice|receipt|case|claim|policy|member(?:ship)?"
    r"|customer|employee|patient|passport|licen[cs]e|routing|transaction|voucher|coupon|parcel|package|shipment"
    r"|prescription|model|part|item|unit|badge|security|insurance|registration|contact|verification|visa|mastercard"
)
_NUMBER = r"(?:numbers?(?! of)|no\b\.?|#)"
_NAMED = rf"(?:{_CODE}|(?:{_CODE}|{_THING}|your|my|our|their|his|her)(?: new| direct| old)? {_NUMBER})"
_IS = r"(?:(?:['’]s| is| was| are| were| (?:will|should) be| reads?| as| (?:changed|(?:re)?set) to)(?: now| still)?)"
_ASIDE = r"(?:(?: (?:for|of|on|to|at|in|with|from|that|which|you|we|I)\b|,)[^.!?]{0,60}?)"
# From a cue to its code: punctuation, and any earlier codes of a list.
_THEN = r"(?: as follows| again)?[.:,]?(?: [-–—])? ?[\"'“‘(#]* ?(?:(?-i:[A-Z]{2,3}) )?"
_THEN += r"(?:(?-i:[A-Z]*\d[A-Z\d-]{2,})(?:[,.]|,? and|,? or)? )*\Z"
_SURE_CUE = re.compile(
    rf"\b(?:{_NAMED}(?:{_ASIDE}?(?:{_IS}|:))?|(?:card|account|number|phone|one)\b[^.!?]*"
    rf"\b(?:end(?:s|ing)|(?:start|begin)(?:s|n?ing))(?: in| with)?|last four{_IS}?){_THEN}",
    re.IGNORECASE,
)
_ADJACENT_CUE = re.compile(rf"\b{_NAMED}:? #?\Z", re.IGNORECASE)
_THING_CUE = re.compile(rf"\b(?:(?:{_THING})s?|(?:{_PLACE}){_IS}){_THEN}", re.IGNORECASE)
_VERB_CUE = re.compile(
    rf"(?:\b(?:call|dial|ring|text|enter|type|press|key in|quote)(?:l?ing|l?ed)?|#){_THEN}", re.IGNORECASE
)
# These are cues only for a long number.
_WEAK_CUE = re.compile(
    rf"\b(?:{_NUMBER}{_IS}?|(?:{_THING}){_IS}|(?:call|ring|text|reach|contact|phone)\w*(?: [^\s.!?]+){{0,5}}"
    rf" (?:at|on|to)|end(?:s|ing) (?:in|with)){_THEN}",
    re.IGNORECASE,
)
_CUE_AFTER = re.compile(
    rf"[\"'”’)]? (?:(?:is|as) (?:your|the|our|my) (?:[\w-]+ ){{0,3}}(?:{_CODE}|{_NUMBER})|(?:area|zip|postal) code"
    r"|to (?:verify|confirm|unlock|(?:log|sign) ?in))\b",
    re.IGNORECASE,
)
_PLURAL_CUE = re.compile(r"[a-z]s(?: are)?:? \Z")
_NOT_PLURAL = re.compile(r"\b(?:is|was|as|reads|bus)\W*\Z|['’]s \Z")
_ORDER_VERB = re.compile(r"(?<!your )(?<!the )(?<!this )\b(?:order|booking|contact)\W*\Z", re.IGNORECASE)
_STREET_AFTER = re.compile(rf" (?:[A-Z\d][\w.]* ){{1,3}}(?:{STREETS})\b")
_STATE_BEFORE = re.compile(r"(?:\b(?!USD|EUR|GBP)[A-Z]{2}|, [A-Z][a-z]+(?: [A-Z][a-z]+)?),? \Z")

_EXTENSION = re.compile(r"(?:(?<=\d{4}),? ?x ?|\b[Ee]xt\b:? ?)(?=\d{1,5}\b)")
_AFTER_TELEPHONE = re.compile(r"\d\d[ .)-]+\d{4}\Z|\d{10}\Z")
_NO = re.compile(rf"\b({_CODE}|{_THING}) no\b\.?(?=:? #?\d)", re.IGNORECASE)
_INITIALS = re.compile(rf"\b[A-Z]{{2,3}}(?= {PROTECTED_DIGIT})")
_INITIALS_CUE = re.compile(r"(?:[Ff]light|[a-z],) \Z")  # an airline or a state
_AFTER_NUMBER = re.compile(r"[Nn]umber(?: is)?:? \Z")
_LETTER_CODE = re.compile(r"\b[A-Z]{5,8}\b(?![-\d])")
_LETTER_CUE = re.compile(rf"\b(?:code|reference|locator|pnr|number){_IS}?{_THEN}", re.IGNORECASE)


def spell_codes(text: str, before: str) -> str:
    """`text` is one line with single spaces, and `before` is what was said just before it."""

    def left_of(match: Match[str]) -> str:
        return f"{before} {match.string[: match.start()]}"[-_CONTEXT_CHARACTERS:]

    def extension(match: Match[str]) -> str:
        if match[0][0] in "Ee":
            return "extension "
        return ", extension " if _AFTER_TELEPHONE.search(left_of(match)) else match[0]

    def thousands(match: Match[str]) -> str:
        left, right = left_of(match), match.string[match.end() :]
        cued = any(cue.search(left) for cue in (_SURE_CUE, _THING_CUE, _VERB_CUE, _WEAK_CUE)) or _CUE_AFTER.match(right)
        amount = " 0" in match[0] or _MEASURE_AFTER.match(right) or _PLURAL_AFTER.match(right)
        return match[0].replace(" ", ",") if amount and not cued else match[0]

    def initials(match: Match[str]) -> str:
        is_initials = _INITIALS_CUE.search(left_of(match)) and not re.fullmatch(_CODE, match[0].lower())
        return protect(letters(f"{match[0]} ").strip()) if is_initials else match[0]

    text = _NO.sub(r"\1 number", _EXTENSION.sub(extension, text))
    text = _SPACED_THOUSANDS.sub(thousands, text)
    pieces, done, position = [], 0, 0
    while match := _CANDIDATE.search(text, position):
        position = match.end("first")
        for end in dict.fromkeys((match.end(), match.end("first"))):
            code = text[match.start() : end]
            if _is_code(code, left_of(match), text[end:]):
                plus, pause = "plus " * ("+" in code), "," * bool(re.match(r" \d", text[end:]))
                pieces += [text[done : match.start()], protect(plus + spelled(code)) + pause]
                done = position = end
                break
    text = "".join([*pieces, text[done:]])
    text = re.sub("#", lambda match: "" if _AFTER_NUMBER.search(left_of(match)) else "#", text)
    text = _INITIALS.sub(initials, text)
    return _LETTER_CODE.sub(lambda m: protect(spelled(m[0])) if _LETTER_CUE.search(left_of(m)) else m[0], text)


def spell_international_numbers(text: str) -> str:
    """The one shape that is a telephone number in every language. The voice has its own word for the plus."""
    return _CANDIDATE.sub(lambda m: f"+{spelled(m[0])}" if re.fullmatch(_INTERNATIONAL, m[0]) else m[0], text)


def _is_code(code: str, left: str, right: str) -> bool:
    digits = re.sub(r"\D", "", code)
    if _PRICE_BEFORE.search(left):
        return False
    if re.search("[A-Za-z]", code):
        return _is_alphanumeric_code(code, digits, left)
    if len(digits) < 3 or _MEASURE_AFTER.match(right) or _QUANTITY.fullmatch(code):
        return False
    if _CODE_SHAPE.fullmatch(code):
        return True
    if re.fullmatch(r"\d+/\d+", code) or (
        _is_range(code) and _PLURAL_CUE.search(left) and not _NOT_PLURAL.search(left)
    ):
        return False
    counted, is_round = _PLURAL_AFTER.match(right), digits.endswith("000")
    if (_ADJACENT_CUE if counted else _SURE_CUE).search(left) or _CUE_AFTER.match(right):
        return True
    if _THING_CUE.search(left) and not (counted and left.endswith((". ", ", ", " and ", " or "))):
        return not (_ORDER_VERB.search(left) and (counted or digits.endswith("00")))
    if _STREET_AFTER.match(right):
        return code.isdigit() and not code.endswith("00")
    if counted or _AMOUNT_BEFORE.search(left):
        return False
    if _VERB_CUE.search(left) or (len(digits) >= 5 and not is_round and _WEAK_CUE.search(left)):
        return True
    if code.isdigit():
        return (len(code) >= 10 and not is_round) or (len(code) == 5 and bool(_STATE_BEFORE.search(left)))
    if re.fullmatch(r"\d{3}-\d{4}", code):  # 555-0123, but 500-1000 and 250-1250
        return not (code.endswith("00") or (code[2] in "05" and code[4] != "0" and code[-1] == "0"))
    return bool(re.fullmatch(r"\d{4,}-\d{4,}|\d+-0\d\d+", code)) and not _is_range(code)


def _is_alphanumeric_code(code: str, digits: str, left: str) -> bool:
    if _CODE_SHAPE.fullmatch(code):
        return True
    sure = _SURE_CUE.search(left)
    if _QUANTITY.fullmatch(code) and not (sure and re.fullmatch(r"\d{3,}[A-Z]+", code)):
        return False
    if re.search(r"(?:^|[-– ])[A-Za-z][a-z]+(?:[-– ]|$)", code):  # a word, as in "mid-1990s"
        return bool(sure) and " " not in code and len(digits) >= 3
    if sure or (len(digits) >= 3 and (_THING_CUE.search(left) or _VERB_CUE.search(left))):
        return len(code) >= 4
    changes = len(re.findall(r"\d(?=-?[A-Z])|[A-Z](?=-?\d)", code))
    return code.isupper() and " " not in code and len(code) >= 5 and (changes >= 2 or len(digits) >= 3)


def _is_range(code: str) -> bool:
    ends = re.fullmatch(r"([1-9]\d{0,14}) ?[-–] ?([1-9]\d{0,14})", code)
    return ends is not None and int(ends[1]) < int(ends[2])
