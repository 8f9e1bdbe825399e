import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from duplex_model.cascade.tts.normalisation import spoken_form

REWRITTEN = {
    "in 1969, 1905, 1800 or 2024.": "in 19 69, 19 oh 5, 18 hundred or 20 24.",
    "the 1990s, the '80s and the 2000s": "the 19 nineties, the eighties and the 2 thousands",
    "$1, $1.50, $0.05 or £2.01": "1 dollar, 1 dollar and 50 cents, 5 cents or 2 pounds and 1 penny",
    "$2.5 million, €3k, $5-10, -$4": "2.5 million dollars, 3 thousand euros, 5 to 10 dollars, minus 4 dollars",
    "3:05 pm, 3:00 PM, 9:00-10:30": "3 oh 5 P-M, 3 P-M, 9 o'clock to 10 30",
    "at 9 a.m. or 5 p.m.": "at 9 A-M or 5 P-M.",
    "1939-1945, or 10%-20%": "19 39 to 19 45, or 10% to 20%",
    "July 4, Jan. 22 and 2024-03-11": "July 4th, January 22nd and March 11th, 20 24",
    "call 555-123-4567": "call 5 5 5, 1 2 3, 4 5 6 7",
    "3/4, 2 1/2, 7/3 and .5": "3 quarters, 2 and a half, 7 over 3 and 0.5",
    "6 * 7, 6x7, 8 / 2, 5 - 3 = 2": "6 times 7, 6 times 7, 8 divided by 2, 5 minus 3 = 2",
    "x² < 10^6": "x squared is less than 10 to the power of 6",
    "-1°C or 70 °F": "-1 degree Celsius or 70 degrees Fahrenheit",
    "100 km/h, 9.8 m/s², 5 km²": "100 kilometers per hour, 9.8 meters per second squared, 5 square kilometers",
    "1 ft, 2 ft, 1500 kg, a 5-km run": "1 foot, 2 feet, 1500 kilograms, a 5 kilometer run",
    "Dr. Li of St. Louis is on Main St.": "Doctor Li of Saint Louis is on Main Street.",
    "e.g. cats vs. dogs, etc.": "for example cats versus dogs, et cetera.",
    "John F. Kennedy and the U.S. Army": "John F Kennedy and the U-S Army",
    "Henry VIII, Elizabeth I, World War II": "Henry the 8th, Elizabeth the 1st, World War 2",
    "No. 5 is #1 for ~3 days": "number 5 is number 1 for about 3 days",
    "## A **bold** _and_ `plain` ~~word~~\n": "A bold and plain word.",
    "- One\n* Two\n> Three": "One. Two. Three",
    "2. Stir": "2, Stir",
    "```python\nprint\n```": "print.",
    "| a | b |\n|---|---|": "a, b.",
    "See [this](https://a.org/b_c) or https://www.example.com/.": "See this or example.com.",
    "Good 👍🏽 luck 👨‍👩‍👧 🇫🇷 ❤️ :)!": "Good luck!",
    "[[ h@loU ]]": "h@loU",
    "! Well... yes": "Well, yes",
}
UNCHANGED = [
    "3.14159, 1,000,000, 1,969, 0.1969, 12345, 2005, -5, 21st and 50%",
    "No. May I see Malcolm X? An IV is in.",
    "We met Jan. She has 5 more, and 2 men.",
    "COVID-19, H2O, C# and version 1.2.3",
    "Take vitamin C. It helps.",
    "café, Pokémon and 東京",
]


@pytest.mark.parametrize(("text", "expected"), REWRITTEN.items())
def test_what_espeak_misreads_is_rewritten(text, expected):
    assert spoken_form(text) == expected


@pytest.mark.parametrize("text", UNCHANGED)
def test_the_rest_is_left_alone(text):
    assert spoken_form(text) == text


def test_other_languages_lose_only_their_markup():
    assert spoken_form("**Dr. Weber** fuhr 1969 5 km 😀", "de") == "Dr. Weber fuhr 1969 5 km"


FRAGMENTS = [*"0123456789 \n.,:-/$%*_`[]()#^²°😀", "1969", "km", "pm", "Dr.", "May ", "Henry ", "IV", "https://", "s"]


@given(st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join), st.sampled_from(["en", "de"]))
@example("[*[ a ]*]", "en")
@example("$" + "9" * 5000 + ".50", "en")
def test_any_text_becomes_one_plain_line(text, language):
    spoken = spoken_form(text, language)
    assert not set(spoken) & set("*_`[]\n\0😀")
    assert spoken == " ".join(spoken.split())
    assert not spoken or any(map(str.isalnum, spoken))


@given(st.lists(st.tuples(st.from_regex("[a-z]{1,9}ing", fullmatch=True), st.sampled_from(["", "*", "**", "_", "`"]))))
def test_emphasis_loses_no_word(words):
    assert spoken_form(" ".join(mark + word + mark for word, mark in words)).split() == [word for word, _ in words]
