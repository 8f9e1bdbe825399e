# ruff: noqa: RUF001
from unittest.mock import Mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from duplex_model.cascade.tts import clauses as splitting
from duplex_model.cascade.tts.clauses import MAX_CHARACTERS, ClauseSplitter


def cut(pieces):
    clauses = ClauseSplitter()
    return [clause for piece in pieces for clause in clauses.feed(piece)] + clauses.finish()


@pytest.mark.parametrize(
    "marked",
    [
        "Yes.| It is,| I think;| is it?| Good!",
        "Well, yes, of course,| my friend.",
        "Sure:\nHere it is\n|And more",
        "Pi is 3.14,| not 1,000 at 10:30.| Fine.",
        "Ask Dr. Smith| or J. K. Rowling.| Then go.",
        "The U.S. Army,| e.g. a unit.",
        "Go.| It is in the U.S.| It is big.",
        "No.| It is No. 5 of 6 ft. poles.",
        "Do these steps:\n|1. Mix it.\n|2. The rest\n|3. Bake",
        "Steps: 1. Mix it",
        "It is 4.| Next",
        'He said "go."| Then he left.',
        "See it at https://a.org/b?c=d,e now.",
        "Wait...| what",
        "The capital of France| is Paris.| The capital of Spain is Madrid.",
        "There are 7 days| in a week.",
        "It is on the island.",
        "你好。|今天天气很好，|我们走吧！",
        "The tallest mountain| on our planet stands between Nepal and Tibet.",
        "One two three four five six seven eight| nine ten",
        "Our fastest trains here regularly reach almost| 300 km daily",
    ],
)
def test_where_it_cuts(marked):
    assert cut([marked.replace("|", "")]) == marked.split("|")


def test_a_clause_comes_as_soon_as_it_is_certain():
    clauses = ClauseSplitter()
    assert clauses.feed("It is Paris,") == ["It is Paris,"]
    assert clauses.feed(" with 2.") == []
    assert clauses.feed("1 million.") == []
    assert clauses.feed(" N") == [" with 2.1 million."]
    assert clauses.finish() == [" N"]
    assert clauses.finish() == []


FRAGMENTS = [*' .,:;!?\n"*。好13', " ", "word", " and", " the", "Dr.", "U.S.", " It ", "https://"]


@given(st.lists(st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join)))
def test_clauses_add_up_to_the_text_however_it_arrives(pieces):
    text = "".join(pieces)
    assert "".join(cut(pieces)) == text
    assert cut(pieces) == cut([text])
    assert all(cut(pieces))


@given(st.lists(st.sampled_from(["word", "and", "the", "in", "5", "extraordinary"]), min_size=20, max_size=120))
def test_without_marks_clauses_grow_with_what_has_been_said(words):
    said = []
    clauses = cut([" ".join(words)])
    assert len(clauses[0].split()) >= 3
    for clause in clauses:
        assert len(clause.split()) <= min(max(3 * len(said) + 2, 8), 30)
        said += clause.split()
    assert said == words


@pytest.mark.parametrize(("character", "first"), [("好", 16), ("ก", 16), ("a", 200), ("-", 400), (" ", 400)])
def test_text_without_spaces_is_bounded(character, first):
    clauses = cut([character * 900])
    assert len(clauses[0]) <= first
    assert max(map(len, clauses)) <= MAX_CHARACTERS


@given(st.lists(st.sampled_from([*FRAGMENTS, "1111 ", "≥", "ก", "A1 "]), min_size=1, max_size=4).map("".join))
@example("1111 ")
def test_any_repeated_text_is_cut_short_at_a_bounded_cost_for_each_character(unit):
    text, pattern = (unit * 600)[:600], splitting._OPEN_NUMBER
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(splitting, "_OPEN_NUMBER", slowest := Mock(wraps=pattern))
        assert max(map(len, cut([text]))) <= MAX_CHARACTERS
    assert slowest.search.call_count <= len(text)
