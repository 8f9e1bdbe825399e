"""Interruptions and echo, as a caller meets them: real speech, detector and canceller, in simulated time."""

from dataclasses import replace

import numpy as np
import pytest

from duplex_model.engine import Audio, Interrupt, UnitResult
from duplex_model.speech.media import read_audio
from tests.clock import simulated
from tests.paths import DATA
from tests.server.fakes import FakeEngine
from tests.server.in_process import ScriptedRecogniser, SpeechModels
from tests.server.phone import QUESTION, STORY, Phone, storyteller

PLAYBACK = {"playback": True}
BRIEF = QUESTION[:8000]
ROOM = np.r_[1, np.random.default_rng(0).normal(size=2400) * 0.05 * np.exp(-np.arange(2400) / 600)]
MINUS_10_DB = 10 ** (-10 / 20)


async def in_mid_story(words, extensions=PLAYBACK, *, delay_s=0.1, phone=None, **config):
    """`words` is what the recogniser makes of anything: None if it is overloaded, False if there is none."""
    engine, chat = storyteller()
    models = SpeechModels(None if words is False else ScriptedRecogniser(words), delay_s)
    caller = await Phone(engine, models, **phone or {}).dial(extensions, **config)
    caller.chat = chat
    caller.type("go")
    await caller.stay(2)
    return caller


def remembered(caller):
    return [message.text for message in caller.chat.requests[-1]][1:]


@simulated
async def test_a_command_ducks_then_cuts_and_the_record_shows_what_was_heard():
    caller = await in_mid_story("stop")
    onset = await caller.stay(3, BRIEF)
    assert caller.steering == ["duck", "flush"]
    assert caller.times("playback.duck")[0] - onset <= 0.2
    assert caller.times("playback.flush")[0] - onset <= 0.6
    (truncated,) = caller.of("response.truncated")
    assert truncated["played_ms"] == pytest.approx(caller.played_ms(1), abs=60)
    assert truncated["text"] == " ".join(STORY.split()[: truncated["played_ms"] // 300])
    assert remembered(caller) == ["go", truncated["text"], "speech"]
    await caller.hang_up()


@pytest.mark.parametrize("words", ["mm-hm", "", None, False])
@simulated
async def test_brief_speech_that_is_no_interruption_leaves_the_reply_whole_and_gets_none(words):
    caller = await in_mid_story(words)
    await caller.stay(7, BRIEF)
    assert (caller.steering, caller.replies) == (["duck", "unduck"], [STORY])
    assert caller.played_ms(1) == 300 * len(STORY.split())
    await caller.hang_up()


@pytest.mark.parametrize(("words", "delay_s"), [("yeah", 0.1), (None, 0.1), ("stop", 60), (False, 0)])
@simulated
async def test_speech_that_lasts_interrupts_whatever_the_recogniser_does(words, delay_s):
    caller = await in_mid_story(words, delay_s=delay_s)
    onset = await caller.stay(3.5, QUESTION)
    assert caller.steering == ["duck", "flush"]
    assert 1 <= caller.times("playback.flush")[0] - onset <= 1.3
    assert remembered(caller)[-1] == "speech"
    await caller.hang_up()


@pytest.mark.parametrize(
    ("config", "steering"),
    [
        ({"barge_in_sensitivity": "high"}, ["duck", "flush"]),
        ({}, ["duck", "unduck"]),
        ({"barge_in": False}, []),
    ],
)
@simulated
async def test_sensitivity_is_the_calls_own(config, steering):
    caller = await in_mid_story("yeah", **config)
    await caller.stay(2, QUESTION[:13_000])
    assert caller.steering == steering
    await caller.hang_up()


@pytest.mark.parametrize("later_s", [0, 0.12, 0.24, 0.36])
@simulated
async def test_a_plain_client_is_not_steered_and_has_heard_all_that_it_was_sent(later_s):
    caller = await in_mid_story("stop", None)
    await caller.stay(later_s)
    await caller.stay(3, BRIEF[:5000])
    assert {event["type"] for _, event in caller.events} == {
        "session.queue_done",
        "session.created",
        "response.output.delta",
    }
    assert not any("seq" in event or "reply" in event for _, event in caller.events)
    assert remembered(caller)[1] == " ".join(STORY.split()[: int(caller.played_ms(1) / 300)]) != STORY
    await caller.hang_up()


@simulated
async def test_reports_put_the_record_right_for_a_player_that_is_far_behind():
    caller = await in_mid_story("stop", phone={"buffer_s": 0.9})
    await caller.stay(2, BRIEF)
    assert caller.of("response.truncated")[0]["played_ms"] == pytest.approx(caller.played_ms(1), abs=60)
    await caller.hang_up()


@simulated
async def test_a_cancel_and_typed_text_each_cut_a_reply_and_a_late_one_is_harmless():
    caller = await in_mid_story("")
    caller.send("response.cancel", reply=1, played_ms=650)
    caller.type("again")
    await caller.stay(2)
    caller.send("response.cancel", reply=1)
    caller.send("playback.ack", reply=1, played_ms=700)
    caller.send("playback.ack", reply=900, played_ms=1e9)
    await caller.stay(0.4)
    assert [event["reply"] for event in caller.of("playback.flush")] == [1]
    caller.type("enough")
    await caller.stay(1)
    assert [event["reply"] for event in caller.of("playback.flush")] == [1, 2]
    assert remembered(caller)[:3] == ["go", "First we", "again"]
    assert not caller.of("session.warning")
    await caller.hang_up()


@simulated
async def test_a_microphone_that_stops_in_mid_word_does_not_leave_the_reply_ducked():
    caller = await in_mid_story("")
    await caller.stay(0.32, BRIEF)
    await caller.wait(8)
    assert (caller.steering, caller.replies) == (["duck", "unduck"], [STORY])
    await caller.hang_up()


@simulated
async def test_a_word_over_the_end_of_a_reply_is_answered():
    caller = await in_mid_story("yeah")
    await caller.stay(3.64)
    await caller.stay(3, BRIEF)
    assert (caller.steering, remembered(caller)) == (["duck", "unduck"], ["go", STORY, "speech"])
    await caller.hang_up()


ECHOES = [
    (0.05, [1], PLAYBACK, {}),
    (0.4, [1], PLAYBACK, {"latency_s": 0.1}),
    (0.4, [1], None, {}),
    (0.2, ROOM / np.linalg.norm(ROOM), PLAYBACK, {"reports": False, "latency_s": 0.05}),
]


@pytest.mark.parametrize(("delay_s", "room", "extensions", "phone"), ECHOES)
@simulated
async def test_its_own_echo_neither_stops_nor_prompts_it_and_a_caller_still_can(delay_s, room, extensions, phone):
    echo = delay_s, MINUS_10_DB * np.array(room)
    caller = await in_mid_story("stop", extensions, phone={"echo": echo, **phone})
    await caller.stay(6)
    caller.type("again")
    await caller.stay(2.4)
    assert (caller.steering, len(caller.replies), caller.replies[0]) == ([], 2, STORY)
    await caller.stay(3, BRIEF)
    assert remembered(caller)[-1] == "speech"
    assert remembered(caller)[-2] != STORY
    await caller.hang_up()


@simulated
async def test_that_echo_does_stop_it_without_the_canceller():
    caller = await in_mid_story("stop", phone={"echo": (0.2, np.array([MINUS_10_DB]))}, echo_cancellation=False)
    assert "flush" in caller.steering
    await caller.hang_up()


@pytest.mark.parametrize(("extensions", "stall_s"), [(None, 1.6), (PLAYBACK, 2.4)])
@simulated
async def test_sound_that_is_held_up_on_its_way_keeps_its_place_beside_the_echo(extensions, stall_s):
    caller = await in_mid_story("stop", extensions, phone={"echo": (0.2, np.array([MINUS_10_DB]))})
    deliver, held_up = caller.wire.put, []
    caller.wire.put = held_up.append
    await caller.stay(stall_s)
    caller.wire.put = deliver
    for message in held_up:
        deliver(message)
    await caller.stay(5)
    assert ("flush" in caller.steering, caller.replies) == (False, [STORY])
    await caller.hang_up()


@simulated
async def test_a_cancel_stops_a_reply_that_is_not_yet_audible():
    caller = await Phone(storyteller()[0], SpeechModels(None)).dial(PLAYBACK)
    caller.type("go")
    caller.send("response.cancel")
    await caller.stay(2)
    assert caller.replies == []
    await caller.hang_up()


def unit_engine():
    """Answers unit by unit, for any second with sound, and gives no transcripts."""
    engine = FakeEngine()
    engine.info = replace(engine.info, transcripts=False)
    return engine


@simulated
async def test_a_model_that_works_in_units_is_kept_listening_while_the_caller_talks():
    engine = unit_engine()
    caller = await Phone(engine, SpeechModels(ScriptedRecogniser("wait")), buffer_s=0.25).dial(PLAYBACK)
    await caller.stay(1.4, np.full(800, 0.05, np.float32))
    await caller.stay(3.6, np.tile(QUESTION[:20_000], 2))
    spoke = {delta["chunk_index"]: delta["kind"] != "listen" for _, delta in caller.events if "chunk_index" in delta}
    assert [spoke[unit] for unit in range(3)] == [True, False, False]
    first, *others = (item for item in engine.conversations[0].received if isinstance(item, Interrupt))
    assert first.played_s == pytest.approx(caller.played_ms(1) / 1000, abs=0.06)
    assert set(others) == {Interrupt(1)}
    await caller.hang_up()


@simulated
async def test_with_barge_in_off_the_model_hears_the_input_untouched():
    engine = unit_engine()
    caller = await Phone(engine, SpeechModels(ScriptedRecogniser("wait"))).dial(
        PLAYBACK | {"transcripts": True}, barge_in=False
    )
    await caller.stay(4, np.tile(QUESTION, 3))
    await caller.hang_up()
    received = engine.conversations[0].received
    assert all(isinstance(item, Audio) for item in received)
    assert np.array_equal(np.concatenate([item.samples for item in received]), np.concatenate(caller.said))


@pytest.mark.parametrize(
    ("words", "told", "warnings"), [("hello", ["hello", "hello"], []), (None, [], ["transcript_lost"] * 2)]
)
@simulated
async def test_the_server_transcribes_for_an_engine_that_does_not(words, told, warnings):
    models = SpeechModels(ScriptedRecogniser(words), delay_s=2)
    caller = await Phone(unit_engine(), models).dial({"transcripts": True}, barge_in=False)
    assert caller.of("session.created")[0]["extensions"] == {"transcripts": True}
    await caller.stay(2.4, QUESTION)
    await caller.stay(4.6, QUESTION)
    transcripts = caller.of("input.transcript")
    assert [event["text"] for event in transcripts] == told
    assert len({event["item_id"] for event in transcripts}) == len(told)
    assert [event["code"] for event in caller.of("session.warning")] == warnings
    answered_at = [at for at, event in caller.events if event.get("unit_done")]
    assert np.diff(answered_at) == pytest.approx(1)  # slow recognition delays no unit
    await caller.hang_up()


@simulated
async def test_transcripts_that_the_client_asked_for_are_not_dropped_behind_a_slow_recogniser():
    caller = await Phone(unit_engine(), SpeechModels(ScriptedRecogniser("hello"), delay_s=10)).dial(
        {"transcripts": True}, barge_in=False
    )
    for _ in range(14):
        await caller.stay(2.4, QUESTION)
    await caller.wait(140)
    assert (len(caller.of("input.transcript")), caller.of("session.warning")) == (14, [])
    await caller.hang_up()


@simulated
async def test_a_question_whose_last_word_is_talked_over_keeps_its_transcript():
    caller = await Phone(unit_engine(), SpeechModels(ScriptedRecogniser("yeah"))).dial(PLAYBACK | {"transcripts": True})
    await caller.stay(0.28)
    await caller.stay(3, QUESTION)
    assert (caller.steering, len(caller.of("input.transcript"))) == (["duck", "unduck"], 1)
    await caller.hang_up()


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"barge_in_sensitivity": 2}, "barge_in_sensitivity"), ({"language": "xx"}, "'xx'"), ({"barge_in": "?"}, "barge")],
)
@simulated
async def test_a_bad_setting_is_refused_by_name(config, cause):
    caller = await Phone(unit_engine(), SpeechModels(ScriptedRecogniser(""))).dial(**config)
    (refusal,) = caller.of("error")
    assert refusal["error"]["code"] == "invalid_request"
    assert cause in refusal["error"]["message"]


@pytest.mark.parametrize("offset", [0.2, -0.5])
@simulated
async def test_a_quiet_question_on_an_offset_is_heard_and_the_offset_alone_is_idle(offset):
    recorded = read_audio(DATA / "questions" / "dc.flac")
    caller = Phone(unit_engine(), SpeechModels(ScriptedRecogniser("hello")), noise=0)
    caller.server.context.options = replace(caller.server.context.options, idle_seconds=6)
    await caller.dial({"transcripts": True}, barge_in=False)
    caller.server.context.engine.conversations[0]._answer = lambda *_: UnitResult(0, True)
    await caller.stay(7.92, recorded - recorded.mean() + np.float32(offset))
    assert [event["text"] for event in caller.of("input.transcript")] == ["hello"]
    assert [event["code"] for event in caller.of("session.warning")] == ["idle_ending"]
    await caller.hang_up()
