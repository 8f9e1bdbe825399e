"""Turn-taking with stand-in models, in simulated time."""

from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_model.engine import (
    Audio,
    Backchannel,
    CallOptions,
    EndOfTurn,
    Heard,
    Hold,
    Interrupt,
    Notice,
    ReplyChunk,
    Text,
    Transcript,
    UnitResult,
)
from duplex_model.errors import BadInputError, EngineFaultError
from duplex_model.speech.turns import Cue, SilenceTimeout, TurnDetector
from tests.clock import simulate
from tests.model.cascade.stand_ins import SPOKEN_WORD_S, say, silence, stand_in_engine
from tests.model.dialogue.calls import LONG, call


def test_a_speculative_reply_is_held_until_the_turn_is_certain():
    eager, plain = (call(say("one", 1), silence(3), speculate=choice) for choice in (True, False))
    assert eager.replies == plain.replies == ["You said one."]
    assert 1.6 <= eager.pieces[0][0] <= 1.68
    assert plain.pieces[0][0] - eager.pieces[0][0] == pytest.approx(0.1 + 3 * 0.02 + 0.1)


def test_a_pause_in_mid_question_leaves_no_trace():
    done = call(say("one", 1), silence(0.48), say("two", 1), silence(3), say("three", 1), silence(1))
    assert [request[-1].text for request in done.chat.requests] == ["one", "one two", "three"]
    assert done.replies == ["You said one two.", "You said three."]
    assert done.of(Transcript) == [Transcript("one two", 1), Transcript("three", 2)]
    assert done.remembered == ["one two", "You said one two.", "three"]


def test_a_turn_ends_when_the_audio_stops_coming_but_not_at_a_hiccup():
    done = call(say("one", 1), 1.5, say("two", 1), 10.0, Text("typed"), 10.0)
    assert done.replies == ["You said one two.", "You said typed."]
    assert 5.5 <= done.pieces[0][0] <= 6


def test_speech_before_a_slow_reply_is_audible_is_its_own_turn_and_gets_the_same_reply():
    done = call(say("one", 1), silence(1), say("two", 1), silence(1), word_s=0.5)
    assert done.replies == ["You said one two."]
    assert done.of(Transcript) == [Transcript("one", 1), Transcript("two", 2)]


def test_speech_starts_with_the_first_clause_and_keeps_a_small_lead():
    done = call(say("one", 1), silence(9), answer=LONG, word_s=0.15)
    assert done.replies == [LONG]
    start, sent_s = done.pieces[0][0], 0
    assert start < 1 + 0.15 * len(LONG.split()) / 2
    for at, chunk in done.pieces:
        assert 0 <= sent_s - (at - start) <= 0.301
        sent_s += len(chunk.audio) / 24000
    assert sent_s == pytest.approx(SPOKEN_WORD_S * len(LONG.split()))


@pytest.mark.parametrize("chunk_s", [0.01, 0.04, 3])
def test_speech_probabilities_that_come_with_the_audio_replace_the_detector(chunk_s):
    inputs = say("one", 1), silence(3), say("three", 1), silence(3), say("two", 0.7)
    assert call(*inputs, chunk_s=chunk_s, vad=True).replies == ["You said one.", "You said two."]


@pytest.mark.parametrize("chunk_s", [0.01, 0.04, 3])
def test_speech_probabilities_stay_in_step_however_many_frames_are_padded(chunk_s):
    padded = [silence(0.003), EndOfTurn()] * 200
    inputs = *padded, say("one", 1), EndOfTurn(), silence(3), say("two", 1), silence(3)
    given, detected = call(*inputs, chunk_s=chunk_s, vad=True), call(*inputs, chunk_s=chunk_s)
    assert given.replies == detected.replies == ["You said one.", "You said two."]
    assert given.of(Transcript)[1].heard_s == pytest.approx(detected.of(Transcript)[1].heard_s, abs=0.033)


def test_units_name_the_reply_under_way():
    done = call(say("one", 1), silence(8), say("two", 1), silence(8), answer=LONG)
    assert [reply for reply, _ in groupby(unit.reply for unit in done.of(UnitResult))] == [None, 1, None, 2, None]
    assert [chunk.reply for chunk in done.of(ReplyChunk) if chunk.last] == [1, 2]


def test_an_interruption_stops_the_reply_and_memory_keeps_what_was_heard():
    done = call(
        say("one", 1), silence(2.4), say("stop", 0.4), Interrupt(1, 1.6), say("stop", 0.2), silence(1), answer=LONG
    )
    assert next(at for at, chunk in done.timed if isinstance(chunk, ReplyChunk) and chunk.last) == pytest.approx(3.8)
    assert done.of(Heard) == [Heard(1, "First we count a little,", 1.6)]
    assert done.remembered == ["one", "First we count a little,", "stop"]


def test_without_a_position_all_that_was_sent_counts_as_heard():
    done = call(say("one", 1), silence(2.68), Interrupt(), silence(1), say("two", 1), silence(1), answer=LONG)
    assert done.remembered == ["one", "First we count a little, then we count", "two"]


def test_a_reply_that_was_sent_whole_is_truncated_and_the_next_one_is_spared():
    done = call(say("one", 1), silence(2), say("two", 1), silence(0.48), Interrupt(1, 0.7), silence(2), Text("three"))
    assert done.replies == ["You said one.", "You said two.", "You said three."]
    assert done.remembered[:2] == ["one", "You said"]


def test_a_backchannel_gets_no_reply_and_other_speech_over_a_reply_gets_one_afterwards():
    start = say("one", 1), silence(2), say("two", 0.4), silence(0.32)
    assert call(*start, Backchannel(), silence(8), answer=LONG).replies == [LONG]
    done = call(*start, silence(8), answer=LONG)
    assert (done.replies, done.remembered) == ([LONG, LONG], ["one", LONG, "two"])


@pytest.mark.parametrize("after_s", [0.0, 2.0])
def test_a_held_reply_goes_on_where_it_was(after_s):
    done = call(Text("one"), after_s, Hold(True), 60.0, Hold(False), 20.0, answer=LONG)
    assert done.replies == [LONG]
    assert not [at for at, _ in done.pieces if after_s < at < after_s + 60]
    assert done.pieces[-1][0] > 60 + SPOKEN_WORD_S * len(LONG.split()) - 0.6


def test_a_hold_neither_ends_the_callers_turn_nor_lets_their_late_audio_hurry_the_reply():
    done = call(say("one", 1), Hold(True), 10.0, Hold(False), say("two", 1), silence(2))
    assert done.replies == ["You said one two."]
    done = call(Text("go"), 2.0, Hold(True), 5.0, Hold(False), Audio(silence(2)), 9.0, answer=LONG)
    assert sum(len(chunk.audio) for at, chunk in done.pieces if 7 <= at < 7.1) <= 0.2 * 24_000


def test_noise_that_passes_for_speech_gets_no_reply():
    done = call(say("", 2), silence(2), say("one", 1), silence(1))
    assert (done.replies, done.of(Transcript)) == (["You said one."], [Transcript("one", 1)])


def test_a_long_turn_is_recognised_while_it_goes_on():
    done = call(say("one", 7), silence(0.3), say("two", 30), silence(0.3), say("three", 1), silence(1))
    assert done.replies == ["You said one two two three."]
    assert max(done.recognised) < 25.1
    assert done.recognised[-1] < 8


def test_typed_text_needs_no_audio_and_has_no_transcript():
    done = call(Text("hello"))
    assert (done.replies, done.of(Transcript)) == (["You said hello."], [])


def test_bad_text_gets_a_notice():
    done = call(Text(" "), Text("word " * 2000), Text("\ud800"), Text("fine"))
    assert [notice.code for notice in done.of(Notice)] == ["bad_text"] * 3
    assert done.replies == ["You said fine."]


def test_a_chat_server_that_is_down_costs_one_reply_and_none_of_the_callers_words():
    done = call(say("fail", 1), silence(2), say("one", 1), silence(1))
    assert done.of(Notice) == [Notice("chat_failed", "The chat server is down.")]
    assert (done.replies, done.remembered) == (["You said fail one."], ["fail\none"])


def test_any_other_failure_ends_the_call_with_a_typed_error():
    with pytest.raises(EngineFaultError, match="ZeroDivisionError"):
        call(say("crash", 1), silence(2))


@pytest.mark.parametrize("chunk_s", [0.01, 1, 100])
def test_a_recording_sent_at_once_gets_the_conversation_that_it_would_have_live(chunk_s):
    sound = np.concatenate([say("one", 1), silence(3), say("two", 1), silence(9), say("three", 1)])
    live, at_once = (
        call(sound, answer=LONG, live=choice, chunk_s=chunk_s if not choice else 0.04) for choice in (1, 0)
    )
    assert at_once.replies == live.replies
    assert at_once.remembered[-3:] == ["two", LONG, "three"]
    assert at_once.timed[-1][0] < live.timed[-1][0] / 3


def test_a_prompt_that_leaves_no_room_is_refused():
    engine, _, _ = stand_in_engine()
    with pytest.raises(BadInputError, match="too long for a window of 1000"):
        simulate(engine.open(CallOptions("word " * 800)))


EVENTS = st.one_of(
    st.builds(say, st.sampled_from(["", "one", "two", "fail"]), st.floats(0.02, 1)),
    st.builds(silence, st.floats(0.02, 2)),
    st.sampled_from(
        [Interrupt(), Interrupt(1, 0.5), Interrupt(2), Backchannel(), Hold(True), Hold(False), Text("typed")]
    ),
)


@given(st.lists(EVENTS, max_size=12), st.booleans(), st.booleans())
def test_any_call_ends_with_its_replies_closed_and_every_second_answered(inputs, live, speculate):
    done = call(*inputs, answer="Yes, you said {}.", live=live, speculate=speculate)
    samples = sum(len(item) for item in inputs if isinstance(item, np.ndarray))
    assert [unit.index for unit in done.of(UnitResult)] == list(range(-(-samples // 16000)))
    assert all(reply.startswith("Yes, you said") for reply in done.replies if reply)


@given(st.lists(st.sampled_from([0.0, 0.4, 0.9]), max_size=200), st.sampled_from([200, 600]))
def test_cues_come_in_the_order_of_a_turn(probabilities, end_ms):
    detector = TurnDetector(SilenceTimeout(end_ms))
    cues = [cue for probability in probabilities + [0] * 20 if (cue := detector.step(probability))]
    allowed = {None: {Cue.SPEECH}, Cue.SPEECH: {Cue.PAUSE}, Cue.PAUSE: {Cue.SPEECH, Cue.END}, Cue.END: {Cue.SPEECH}}
    assert all(after in allowed[before] for before, after in zip([None, *cues], cues, strict=False))
    assert not detector.in_turn


def test_recognition_begins_at_the_first_silent_frame_and_a_dip_in_mid_speech_loses_no_word():
    done = call(say("one", 0.96), silence(0.064), say("two", 0.96), silence(3))
    assert done.of(Transcript) == [Transcript("one two", 1)]
    assert done.recognised[-1] == pytest.approx(0.96 + 0.064 + 0.96 + 0.032)
