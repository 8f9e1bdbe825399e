import pytest

from duplex_model.speech.partial_transcript import PartialTranscript, words_of
from duplex_model.speech.spoken_text import SpokenText
from duplex_server.turn_taking.interruption import WordsOrLength


def interrupts(words, sensitivity, *, finished):
    return WordsOrLength(sensitivity).interrupts_by_words(words, finished=finished)


def partial(text, chance=0.9, **others):
    words = words_of([(text, chance)])
    return PartialTranscript(words, (*words[:1], *others.items()))


@pytest.mark.parametrize(
    "text",
    ["Mm-hmm.", "Uh-huh", "yeah yeah", "I see.", "Oh, really?", "That\u2019s right", "嗯嗯", "好的", ""],
)
def test_a_backchannel_does_not_interrupt(text):
    assert not interrupts(partial(text), "high", finished=True)


@pytest.mark.parametrize(
    "text",
    [
        "Stop. Stop.",
        "Hold",
        "No, wrong",
        "One second",
        "What",
        "Okay, but",
        "Yes, stop",
        "Paris instead",
        "停",
        "等一下",
        "不对",
    ],
)
def test_a_command_or_a_question_interrupts_before_it_is_finished(text):
    assert interrupts(partial(text), "normal", finished=False)


@pytest.mark.parametrize("text", ["No.", "No, no", "No, I see"])
def test_a_no_that_may_be_an_oh_waits_for_what_follows(text):
    assert [interrupts(partial(text), "normal", finished=finished) for finished in (False, True)] == [False, True]


def test_one_unknown_word_counts_only_when_it_is_whole_and_sure():
    assert interrupts(partial("Louder"), "normal", finished=True)
    assert not interrupts(partial("Louder"), "normal", finished=False)
    assert not interrupts(partial("Louder", 0.2), "normal", finished=True)
    assert not interrupts(partial("Yet", 0.6, yeah=0.3), "normal", finished=True)


@pytest.mark.parametrize("text", ["I disagree.", "Too fast.", "Bye.", "No way.", "Make it two."])
def test_a_transcript_with_any_word_beyond_a_backchannel_interrupts(text):
    assert WordsOrLength().is_unclear(partial(text))
    assert WordsOrLength().interrupts_by_text(text)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ({"man": 0.2, "i": 0.9, "have": 0.99}, True),
        ({"man": 0.2, "i": 0.9, "have": 0.5}, False),
        ({"ha": 0.2, "choo": 0.99}, False),
        ({"yet": 0.2, "i": 0.9, "see": 0.99}, False),
    ],
)
def test_a_phrase_with_a_sure_word_interrupts_however_doubtful_its_first(words, expected):
    guesses = tuple(words.items())
    assert interrupts(PartialTranscript(guesses, guesses[:1]), "normal", finished=False) == expected


def test_doubts_are_weighed_by_the_sensitivity():
    assert interrupts(partial("Tours", 0.3, pause=0.25, stop=0.1), "normal", finished=False)
    assert not interrupts(partial("Stop", 0.5, yeah=0.4), "normal", finished=True)
    assert interrupts(partial("Stop", 0.5, yeah=0.4), "high", finished=True)
    assert not interrupts(partial("What"), "low", finished=False)
    assert interrupts(partial("Stop"), "low", finished=False)


def test_a_word_has_the_chance_of_its_first_token():
    texts = [(" Can", 0.5), (" Cancel", 0.9), (" Cancel it", 0.7), (" Cancel it.", 1)]
    assert words_of(texts) == (("cancel", 0.5), ("it", 0.7))


@pytest.mark.parametrize(
    ("pieces", "played_s", "heard"),
    [
        (["one tw", "o three"], 0, ""),
        (["one tw", "o three"], 1, "one"),
        (["one tw", "o three"], 1.2, "one two"),
        (["one tw", "o three"], 9, "one two three"),
        (["今天 OK", "天气很好"], 1.5, "今天 OK天气"),
        (["word "] * 1000, 999, "word " * 998 + "word"),
    ],
    ids=range(6),
)
def test_a_word_that_was_cut_in_two_was_not_heard(pieces, played_s, heard):
    spoken = SpokenText()
    for piece in pieces:
        spoken.add(piece, 24_000)
    assert spoken.heard(played_s) == heard
