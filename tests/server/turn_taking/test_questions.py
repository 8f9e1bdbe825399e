import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_server.turn_taking.questions import Question, Questions


def reply(*texts, last=True):
    """Each text takes a second."""
    questions = Questions()
    for text in texts:
        questions.add(text, 1, last=False)
    questions.add("", 0, last=last)
    return questions


@pytest.mark.parametrize(
    "texts",
    [
        ("Shall I", " book it?"),
        ("Shall I", " book it?!"),
        ("要我帮您", "订吗\uff1f"),
        ("Is it", " **OK?**"),
        ("Did you", ' say "Paris?"'),
        ("Shall I call Dr.", " Smith?"),
        ("Is 4.50", " at 8 p.m. fine?"),
        ("Please say", ' "yes" to confirm.'),
        ("Let me know", " if that suits you."),
        ("Just answer", " yes or no."),
        ("هل أحجز", " الآن\u061f"),
    ],
)
def test_a_question_is_found_from_its_start(texts):
    assert reply(*texts).answered_at(0.3, 1) is Question.PLAYING
    assert reply(*texts, " Or not.").answered_at(0.3, 2) is Question.ASKED


@pytest.mark.parametrize(
    "texts",
    [
        ("I will", " book it."),
        ("See a.com/?", "page=1 now."),
        ('"Why?"', " she asked."),
        ("It was cut", " off"),
        ("They say", " nothing."),
    ],
)
def test_a_statement_has_no_question(texts):
    assert reply(*texts).answered_at(0.3, 2) is Question.NONE


def test_a_sentence_is_unknown_until_its_end_has_come_or_is_too_far_away():
    assert reply("Shall I", last=False).answered_at(0.3, 1) is Question.UNKNOWN
    assert reply("Shall I", " book it", " for you", last=False).answered_at(0.3, 2) is Question.NONE


def test_speech_as_a_question_begins_is_about_the_statement_before_it():
    questions = reply("It is free.", " Shall I book it?")
    assert [questions.answered_at(onset_s, 1.5) for onset_s in (1.1, 1.3)] == [Question.NONE, Question.PLAYING]


@given(st.lists(st.tuples(st.text('aA ?."\n\uff1f', max_size=6), st.sampled_from([0, 0.2, 1]))), st.floats(0, 9))
def test_a_finished_reply_is_never_unknown_and_a_question_needs_its_mark(pieces, onset_s):
    questions = Questions()
    for text, seconds in pieces:
        questions.add(text, seconds, last=True)
    has_mark = any(mark in text for text, _ in pieces for mark in "?\uff1f")
    assert questions.answered_at(onset_s, 99) in (Question.NONE, *[Question.PLAYING, Question.ASKED] * has_mark)
