"""An application that steers a call: manual turns, notes, a new prompt, and tools."""

import pytest

from duplex_model.cascade.llm import Message
from duplex_model.context_window import LATE_RESULT
from duplex_model.engine import (
    Backchannel,
    Calls,
    EndOfTurn,
    Instruct,
    Interrupt,
    NoReply,
    Note,
    Notice,
    Respond,
    Tool,
    ToolCall,
    Transcript,
    TurnRules,
    UnitResult,
)
from duplex_model.tools import NO_RESULT_YET, TEXT_CUT
from tests.model.cascade.stand_ins import say, silence
from tests.model.dialogue.calls import LONG, call

MANUAL = TurnRules(detects=False, answers=False, interrupts=False)
TOOLS = (Tool("count"),)
FIRST_CALL = ToolCall("call_1", "count", '{"n": 2}')


def test_a_manual_turn_spans_pauses_is_transcribed_at_its_commit_and_is_answered_only_when_asked():
    speech = MANUAL, say("one", 0.5), silence(2), say("two", 0.5), EndOfTurn(), 5.0
    unasked, asked = call(*speech), call(*speech, Respond(), 3.0)
    assert (unasked.of(Transcript), unasked.replies) == ([Transcript("one two", 1)], [])
    assert (asked.of(Transcript), asked.replies) == ([Transcript("one two", 1)], ["You said one two."])
    assert asked.pieces[0][0] == pytest.approx(8, abs=0.1)  # it was ready


def test_silence_can_end_a_turn_without_starting_a_reply():
    result = call(TurnRules(answers=False, end_ms=200), say("one", 0.5), silence(3), Respond(), silence(2))
    (told_at,) = [at for at, output in result.timed if isinstance(output, Transcript)]
    assert told_at < 0.9
    assert result.pieces[0][0] >= 3.5 - 0.05


def test_a_withdrawn_request_keeps_the_callers_words():
    result = call(
        MANUAL, say("one", 0.5), EndOfTurn(), Respond(), Interrupt(), 3.0, say("two", 0.5), EndOfTurn(), Respond(), 3.0
    )
    assert result.replies == ["You said one two."]


def test_notes_get_no_answer_until_one_is_asked_for():
    notes = Note("user", "hello"), Note("assistant", "hi"), Note("user", "again"), 3.0
    assert call(*notes).replies == []
    result = call(*notes, Respond(), 3.0)
    assert (result.replies, result.remembered) == (["You said again."], ["hello", "hi", "again"])


def test_a_greeting_needs_no_turn_and_its_instructions_are_not_kept():
    result = call(Respond("greet"), 3.0, say("one", 0.5), silence(3), answer="Hi.")
    assert result.replies == ["Hi.", "Hi."]
    assert result.chat.requests[0][1:] == [Message("user", "[Instructions to the assistant: greet]")]
    assert result.remembered == ["[no speech]", "Hi.", "one"]


def test_a_request_that_gets_no_words_is_answered_with_no_reply():
    result = call(Note("user", "fail"), Respond(), 3.0)
    assert [type(output) for _, output in result.timed] == [Notice, NoReply]


def test_a_request_during_a_reply_brings_a_second_only_after_a_note():
    opening = Respond("go"), 1.0
    assert len(call(*opening, Respond(), 20.0, answer=LONG).replies) == 1
    result = call(*opening, Note("user", "more"), Respond(), 20.0, answer=LONG)
    assert (result.replies, result.remembered) == ([LONG, LONG], ["[no speech]", LONG, "more"])


def test_a_new_prompt_keeps_the_conversation_and_a_bad_one_changes_nothing():
    turn = say("one", 0.5), silence(3)
    result = call(*turn, Instruct("Be rude."), Instruct("word " * 2000), *turn)
    assert [message.text for message in result.chat.requests[-1]] == ["Be rude.", "one", "You said one.", "one"]
    assert [notice.code for notice in result.of(Notice)] == ["bad_prompt"]


def test_a_call_is_sent_only_once_the_turn_is_certain():
    result = call(say("two", 0.5), silence(0.4), say("one", 0.5), silence(3), tools=TOOLS)
    assert result.chat.requests[0][-1].text == "two"
    assert (result.of(Calls), result.replies) == ([], ["You said two one."])


def test_a_call_leaves_while_its_preamble_is_spoken_and_the_result_is_answered_after_that():
    answer = Note("tool", "result", FIRST_CALL), Respond(), Backchannel()
    result = call(say("two", 0.5), silence(2.5), *answer, silence(9), tools=TOOLS, preamble=LONG)
    ((called_at, calls),) = [(at, output) for at, output in result.timed if isinstance(output, Calls)]
    assert (calls, called_at < 2.5) == (Calls((FIRST_CALL,)), True)
    assert result.replies == [LONG, "You said result."]
    assert result.chat.requests[-1][1:] == [
        Message("user", "two"),
        Message("assistant", LONG),
        Message("tool", "result", call=FIRST_CALL),
    ]


def test_a_slow_tool_holds_nothing_up_and_its_result_waits_for_the_caller_to_finish():
    late = say("three", 1.0), Note("tool", "result", FIRST_CALL), Respond(), say("three", 1.0)
    result = call(say("two", 0.5), silence(2), say("one", 0.5), silence(3), *late, silence(3), tools=TOOLS)
    assert result.replies == ["You said one.", "You said three."]
    assert NO_RESULT_YET in [message.text for message in result.chat.requests[1]]
    assert result.remembered == ["two\none", f"You said one.\n{LATE_RESULT}", "result", "[no reply]", "three"]
    assert [unit.index for unit in result.of(UnitResult)] == list(range(11))


def test_a_request_is_never_answered_from_a_stale_draft():
    after_a_cough = call(TurnRules(answers=False), say("", 0.5), silence(2), Note("user", "hello"), Respond(), 3.0)
    assert after_a_cough.replies == ["You said hello."]
    cancelled = MANUAL, say("one", 0.5), EndOfTurn(), Respond("loudly"), Interrupt(), 3.0
    assert call(*cancelled, Respond(), 3.0).replies == ["You said one."]


def test_a_result_or_an_instruction_that_is_too_long_is_cut_and_the_question_stays():
    long = "word " * 5000
    result = call(
        Note("tool", long, FIRST_CALL), MANUAL, say("one", 0.5), EndOfTurn(), Respond(long), 3.0, answer="Yes."
    )
    assert (result.of(Notice), result.remembered[-1][:9]) == ([TEXT_CUT] * 2, "one\n[Inst")
