# ruff: noqa: RUF001
import pickle
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duplex_model.cascade.tts.clauses import ClauseSplitter
from duplex_model.cascade.tts.lexicon import MONTHS
from duplex_model.cascade.tts.normalisation import spoken_form

# A code is in braces. Its characters must be spoken one by one, and the rest of the text must not change.
CODES = [
    "your number is {4155550123}",
    "code {482913}",
    "order {5120-7734}",
    "It is {4155550123}, {415.555.0123}, {415 555 0123}, {415‑555‑0123} or {(415) 555-0123}.",
    "Try {020 7946 0958}, {(02) 9374 4000}, {06.12.34.56.78}, {1300 975 707} or {555 0123}.",
    "Call {911} now, or reach us at {5550123}.",
    "My number is {98765 43210}",
    "Phone: {12 34 56 78}",
    "Text STOP to {55512}.",
    "Your PIN is {1984}, and your code is {100000}.",
    "Your one-time code is: {482 913}",
    "The code for your front door is {1200}.",
    "Your code, Ann, is {4829}.",
    "Your confirmation number for the Hilton in Paris is {48291}.",
    "{482913} is your verification code.",
    "Use {4829} to sign in.",
    "Your code {482913} expires in 10 minutes.",
    "Your codes are {1234}, {5678} and {9012}.",
    "Your order, {5120–7734}, has shipped, and order {48291} ships today.",
    "Your account is {12345678}.",
    "Your card ending in {2024} is valid.",
    "The last four digits of your card are {1999}.",
    "Use {4111 1111 1111 1111} or {GB29 NWBK 6016 1331 9268 19}.",
    "Your tracking number is {9400 1000 0000 0000 0000 00}.",
    "Flight {UA1549} leaves from gate 22.",
    "Room {1204} overlooks the sea, and your room is {305}.",
    "Use {X7K92B}, {5V4L2W}, {INV-2024-001} or {1Z999AA10123456784}.",
    "Your confirmation code is {QXABPM}.",
    "Your password is {a7x9k2}.",
    "It is {SW1A 1AA}, {K1A 0B1}, {02134} or {62704-1234}.",
    "{4821} Elm Street, Portland, Oregon {97205}",
    "The {94103} zip code",
    "agent {007}",
]
AMOUNTS = [
    "482913 copies",
    "We can order 500 copies, or order 1250 pens.",
    "The number of visitors is 482913.",
    "The population is 8336817.",
    "The balance on your account is 48291.",
    "Your order is 1250 dollars.",
    "The room is 150 per night.",
    "For that reference there are 250 rooms.",
    "Check your reference. 250 copies are left.",
    "The atomic number is 118.",
    "The number 1000000 is big, like 10000000000 or 4155550123 bytes.",
    "Your code is 12.",
    "Pi is 3.14159265, up +0.12345678.",
    "a 401k, an A320, a 4K TV and a 100-year-old",
]
REWRITTEN = {
    "+14155550123": "plus 1, 4 1 5, 5 5 5, 0 1 2 3",
    "Tel. +44 20 7946 0958": "telephone plus 4 4, 2 0, 7 9 4 6, 0 9 5 8",
    "(+49) 30/1234567": "plus 4 9, 3 0, 1 2 3, 4 5 6 7",
    "+1 (415) 555-0123 x204": "plus 1, 4 1 5, 5 5 5, 0 1 2 3, extension 2 0 4",
    "555-0123, ext. 204": "5 5 5, 0 1 2 3, extension 2 0 4",
    "Call 555-0123 24 hours a day": "Call 5 5 5, 0 1 2 3, 24 hours a day",
    "Call ４１５-５５５-０１２３": "Call 4 1 5, 5 5 5, 0 1 2 3",
    "1-800-FLOWERS, code SUMMER25": "1, 8 0 0, flowers, code summer, 2 5",
    "Here is your code:\n\n**482913**\n\nThanks.": "Here is your code: 4 8 2, 9 1 3. Thanks.",
    "Order #48291, booking no. 77120": "Order number 4 8 2 9 1, booking number 7 7 1 2 0",
    "Your order number is #48291.": "Your order number is 4 8 2 9 1.",
    "Visa **** **** **** 4242": "Visa 4 2 4 2",
    "Flight BA 2490": "Flight B A- 2 4 9 0",
    "12 N. Elm St, Apt. 305, Gary, IN 46402": "12 North Elm Street, apartment 3 0 5, Gary, I N 4 6 4 0 2",
    "rooms 101-110, or 750-1250 guests": "rooms 101 to 110, or 750 to 1250 guests",
    "$2024, $1200-1500, 1 000 000 people": "2024 dollars, 1200 to 1500 dollars, 1,000,000 people",
    "The lease ends in 2027.": "The lease ends in 20 27.",
    "The extension was built in 1999.": "The extension was built in 19 99.",
    # Signs
    "Press * to repeat": "Press star to repeat",
    "# to finish": "hash to finish",
    "Press # when done, or * for help.": "Press hash when done, or star for help.",
    "Enter your PIN followed by #.": "Enter your pin followed by hash.",
    'Press **#**, `*`, \\* or "*".': 'Press hash, star, star or "star".',
    "To hear it again, press *, then 5.": "To hear it again, press star, then 5.",
    "Dial *67 or *123#.": "Dial star 6 7 or star 1 2 3 hash.",
    "Press **1** for sales, or *2* for help.": "Press 1 for sales, or 2 for help.",
    "Press *5 times* quickly": "Press 5 times quickly",
    "# Menu\n* to go\n* to stay": "Menu. to go. to stay",
    "price * quantity, a * b, 2**8": "price times quantity, a times b, 2 to the power of 8",
    "the # of guests at a 5* hotel": "the number of guests at a 5 star hotel",
    # Addresses
    "ann_lee@example.com": "ann underscore lee at example dot com",
    "_ann_lee@example.com_": "ann underscore lee at example dot com",
    "j.lee+news99@mail-box.co.uk.": "J dot lee plus news 9 9 at mail dash box dot co dot U K.",
    "https://acme.io/my_page?n=42#top": "acme dot I O slash my underscore page question mark N equals 4 2 hash top",
    "192.168.0.1:8080": "1 9 2 dot 1 6 8 dot 0 dot 1 colon 8 0 8 0",
    "Follow @ann_lee": "Follow at ann underscore lee",
    # Minus signs. espeak-ng reads a plain hyphen before a number as one.
    "–5°C": "minus 5 degrees Celsius",
    "$-42.10": "minus 42 dollars and 10 cents",
    "−5 kg, —5 kg, ‑5 kg, (–3%), –.5": "minus 5 kilograms, minus 5 kilograms, -5 kilograms, (minus 3%), minus 0.5",
    "–$5, $–5, −€3, € -3": "minus 5 dollars, minus 5 dollars, minus 3 euros, minus 3 euros",
    "–5 to –2°C, or -5–-2°C": "minus 5 to minus 2 degrees Celsius, or -5 to -2 degrees Celsius",
    "5–10°C, 5 – 10, 7 − 2, –1999": "5 to 10 degrees Celsius, 5 to 10, 7 minus 2, minus 1999",
    # Dates and fractions
    "Come on 3/4": "Come on 3 slash 4",
    "See you 3/4!": "See you 3 slash 4!",
    "Your appointment is 1/2.": "Your appointment is 1 slash 2.",
    "from 3/4 to 3/8": "from 3 slash 4 to 3 slash 8",
    "on 3/4 of the days": "on 3 quarters of the days",
    "The answer is 3/4.": "The answer is 3 quarters.",
    "rated 4/5": "rated 4 out of 5",
    "3/4/2025 or 09/27": "3 slash 4 slash 20 25 or 09 slash 27",
    "12/25/2025 or 25.12.2025": "December 25th, 20 25 or December 25th, 20 25",
    "2025-03-04T10:30": "March 4th, 20 25 at 10 30",
    "Mar 4-6": "March 4th to 6th",
}


def streamed(text):
    splitter = ClauseSplitter()
    return " ".join(spoken_form(clause, before=clause.before) for clause in splitter.feed(text) + splitter.finish())


def words(spoken):
    return re.findall(r"[^\W_]+", spoken.lower())


def written_and_said(marked):
    return re.sub("[{}]", "", marked), words(re.sub(r"\{(.*?)\}", lambda code: " ".join(code[1]), marked))


@pytest.mark.parametrize("marked", CODES)
def test_a_code_is_spoken_character_by_character(marked):
    written, said = written_and_said(marked)
    assert words(spoken_form(written)) == said


@pytest.mark.parametrize("text", AMOUNTS)
def test_an_amount_stays_an_amount(text):
    assert spoken_form(text) == text


@pytest.mark.parametrize(("text", "expected"), REWRITTEN.items())
def test_signs_addresses_and_dates_are_spoken(text, expected):
    assert spoken_form(text) == expected


def test_an_international_number_is_spelled_in_any_language():
    assert spoken_form("Ruf +49 30 901820 an, für 1.250 Euro", "de") == "Ruf +4 9, 3 0, 9 0 1, 8 2 0 an, für 1.250 Euro"


@pytest.mark.parametrize("lead", range(9))
def test_where_a_clause_ends_changes_no_word(lead):
    """Each word of lead moves the cuts along by one."""
    for text in [*(written_and_said(marked)[0] for marked in CODES), *AMOUNTS, *REWRITTEN]:
        text = "well " * lead + text
        assert words(streamed(text)) == words(spoken_form(text)), text


def test_a_clause_is_sent_to_another_process_as_plain_text():
    _, clause = ClauseSplitter().feed("Your code is:\n4829\n")
    assert clause.before == "Your code is:\n"
    assert type(pickle.loads(pickle.dumps(clause))) is str


@settings(max_examples=100)
@given(
    st.sampled_from(["Your code is ", "Your PIN:\n", "The reference for your stay is ", "Our phone number is "]),
    st.lists(st.text("0123456789", min_size=3, max_size=6), min_size=1, max_size=5),
    st.sampled_from(" -‑"),
    st.sampled_from(["", "**", "`", '"']),
    st.sampled_from(["", ".", ", and it is valid for a day.", " if you need it"]),
    st.integers(0, 8),
)
def test_any_cued_code_keeps_every_digit_in_order(cue, groups, separator, mark, rest, lead):
    said = words(streamed("well " * lead + cue + mark + separator.join(groups) + mark + rest))
    assert [word for word in said if word.isdigit()] == list("".join(groups))


# The words that stand for digits. Zeros are left out of the comparison, since $5.00 is "5 dollars".
NAMED = {"half": "12", "third": "3", "quarter": "4", "fifth": "5", "sixth": "6", "seventh": "7", "eighth": "8"}
NAMED |= {"ninth": "9", "tenth": "1", "twelfth": "12", "sixteenth": "16", "hundredth": "1", "and a ": "1"}
NAMED |= {"squared": "2", "cubed": "3", "tens": "1", "twenties": "2", "thirties": "3", "forties": "4", "fifties": "5"}
NAMED |= {"sixties": "6", "seventies": "7", "eighties": "8", "nineties": "9"}
NAMED |= {month: str(number) for number, month in enumerate(MONTHS, 1)}
PIECES = [
    *" \n.,:-–−/+$%*#_()[]<>|`@^=xAs٣",
    " ",
    "code ",
    "on ",
    "press ",
    "ext. ",
    "km",
    "pm",
    "www.",
    "a.com",
    "```",
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES) | st.text("0123456789", min_size=1, max_size=5), max_size=14).map("".join))
def test_no_digit_is_dropped(text):
    written = Counter(str(int(digit)) for digit in re.findall(r"\d", text) if int(digit))
    for spoken in (spoken_form(text), streamed(text), spoken_form(text, "de")):
        said = Counter(spoken + "".join(digits * spoken.count(word) for word, digits in NAMED.items()))
        assert not written - said, spoken
