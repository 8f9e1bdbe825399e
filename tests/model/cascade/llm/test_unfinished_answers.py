import pytest

from duplex_model.cascade.llm import Message
from duplex_model.cascade.llm.embedded.model import is_complete, without_unfinished


@pytest.mark.parametrize(
    ("text", "whole"),
    [
        ("It is.", True),
        ('He said "no!" ', True),
        ("好。", True),
        ("It is 3.5", False),
        ("Yes. And", False),
        ("", False),
    ],
)
def test_an_answer_is_whole_if_it_ends_a_sentence(text, whole):
    assert is_complete(text) == whole


def test_only_the_latest_answer_stays_broken_and_no_question_is_lost():
    texts = ["a?", "Once upon", "b?", "", "c?", "One. Two and", "d?", "In the", "e?"]
    messages = [Message(("user", "assistant")[index % 2], text, cut_off=True) for index, text in enumerate(texts)]
    assert [message.text for message in without_unfinished(messages)] == ["a?\nb?\nc?", "One.", "d?", "In the", "e?"]
    assert without_unfinished(messages[:-1]) == without_unfinished(messages)[:-1]  # so what was prepared still serves


def test_a_bare_answer_that_was_not_interrupted_is_kept():
    messages = [
        Message("user", "2 + 2?"),
        Message("assistant", "4"),
        Message("user", "Sure?"),
        Message("assistant", "Yes."),
    ]
    assert without_unfinished(messages) == messages
