"""Pausing and resuming, in simulated time."""

import asyncio
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_server import limits
from duplex_server.errors import Cause
from duplex_server.events import Message
from duplex_server.protocols.openbmb.protocol import OpenBMBProtocol
from duplex_server.transports.resumable import ReplayBuffer, ResumableConnection
from tests.clock import simulated
from tests.server.in_process import SpeechModels
from tests.server.phone import QUESTION, STORY, VOICE, Phone, Wire, storyteller

EVERYTHING = {"audio": {}, "playback": True, "resume": True, "pause": True}
WHOLE = VOICE[: 7200 * len(STORY.split())]


async def in_mid_story(extensions=EVERYTHING):
    engine, chat = storyteller()
    caller = await Phone(engine, SpeechModels(None), latency_s=0.02).dial(extensions)
    caller.chat, caller.engine = chat, engine
    caller.type("go")
    await caller.stay(2)
    return caller


def assert_heard_once(caller):
    speech = np.concatenate([samples for reply, samples in caller.speech if reply == 1])
    assert speech == pytest.approx(WHOLE, abs=1e-4)
    assert caller.replies[0] == STORY


@pytest.mark.parametrize("extensions", [EVERYTHING, {"resume": True}], ids=["binary", "json"])
@pytest.mark.parametrize("noticed", [True, False])
@simulated
async def test_a_call_that_is_cut_in_mid_reply_goes_on_with_nothing_lost_or_repeated(noticed, extensions):
    caller = await in_mid_story(extensions)
    old = caller.wire
    old.reset() if noticed else setattr(old, "dead", True)
    await caller.stay(5)
    resumed, *_ = await caller.redial()
    assert resumed["type"] == "session.resumed"
    assert 50 <= resumed["last_seq"] < 62
    assert noticed or old.close_code == 1000
    await caller.stay(5)
    assert_heard_once(caller)
    assert not caller.repeats
    caller.type("more")
    await caller.stay(1)
    assert [message.text for message in caller.chat.requests[-1]][1:] == ["go", STORY, "more"]
    await caller.hang_up()
    assert caller.of("session.closed")[0]["reason"] == "user_stop"
    assert caller.engine.free_calls == 2


@simulated
async def test_a_line_that_dies_again_at_once_is_held_again():
    caller = await in_mid_story()
    for _ in range(2):
        caller.wire.dead = True
        await caller.wait(5 if caller.of("session.resumed") else 0.2)
        await caller.redial()
    await caller.stay(5)
    assert_heard_once(caller)
    await caller.hang_up()


@simulated
async def test_a_wrong_or_replaced_token_takes_nothing_over():
    caller = await in_mid_story()
    first_token = caller.of("session.created")[0]["resume_token"]
    await caller.redial()
    caller.send("session.ack", seq=caller.last_seq)
    wire = caller.wire
    for wrong in [
        {"resume_token": first_token},
        {"resume_token": ""},
        {"resume_token": "é" * 32},
        {"resume_token": None},
        {"session_id": "other"},
        {"last_seq": -1},
        {"type": "session.init"},
    ]:
        assert await caller.redial(**wrong) == [{"type": "refused", "cause": Cause.RESUME_FAILED}]
    await caller.stay(5)
    assert (caller.wire, wire.close_code) == (wire, None)
    assert_heard_once(caller)
    await caller.hang_up()


@simulated
async def test_of_two_who_come_with_one_token_the_later_keeps_the_call():
    caller = await in_mid_story()
    await asyncio.gather(caller.redial(), caller.redial())
    assert [task.done() for task in caller.tasks] == [False, True, False]
    await caller.stay(5)
    assert_heard_once(caller)
    await caller.hang_up()


async def unanswered_resume(caller, *after, stuck=False):
    """The request arrives, and nothing comes back."""
    wire, created = Wire(lambda message: None, 0), caller.of("session.created")[0]
    if stuck:
        wire.send = lambda message: asyncio.Event().wait()
    ticket = {name: created[name] for name in ("session_id", "resume_token")}
    for message in ({"type": "session.resume", **ticket, "last_seq": caller.last_seq}, *after):
        wire.put(json.dumps(message))
    caller._run(caller.sessions.resume(wire, OpenBMBProtocol({"resume": "1"})))
    await caller.wait(0.1)


@pytest.mark.parametrize("stuck", [False, True])
@pytest.mark.parametrize("after", [[], [{"type": "playback.ack", "reply": 1, "played_ms": 0}]], ids=["alone", "eager"])
@simulated
async def test_a_token_holds_however_many_of_its_answers_are_lost(after, stuck):
    caller = await in_mid_story()
    caller.wire.dead = True
    await caller.stay(2)
    for _ in range(3):
        await unanswered_resume(caller, *after, stuck=stuck)
    assert (await caller.redial())[0]["type"] == "session.resumed"
    await caller.stay(6)
    assert_heard_once(caller)
    await caller.hang_up()


@simulated
async def test_an_abandoned_request_that_arrives_late_does_not_void_the_new_token():
    caller = await in_mid_story()
    await caller.redial()
    await unanswered_resume(caller)
    assert (await caller.redial())[0]["type"] == "session.resumed"
    first_token = caller.of("session.created")[0]["resume_token"]
    assert (await caller.redial(resume_token=first_token))[0]["type"] == "refused"
    await caller.hang_up()


@simulated
async def test_an_acknowledgement_from_the_old_socket_does_not_end_the_old_token():
    old, new = (Wire(lambda message: None, 0) for _ in range(2))
    connection = ResumableConnection(old, OpenBMBProtocol({}), lambda *_: None)
    token = connection.make_resumable()
    for wire, holds in ((old, True), (new, False)):
        wire.put("an acknowledgement")
        await connection.receive()
        if wire is old:
            assert connection.accept_token(token)
            await connection.take_over(new, 0, lambda seconds: None)
        connection.acknowledge(0)
        assert connection.accept_token(token) == holds


@simulated
async def test_a_call_without_the_extension_cannot_be_resumed():
    caller = await in_mid_story({"playback": True})
    assert "resume_token" not in caller.of("session.created")[0]
    caller.events.append((0, {"type": "guess", "resume_token": ""}))
    assert (await caller.redial())[0]["type"] == "refused"
    caller.wire.reset()
    await caller.wait(0.1)
    assert caller.engine.free_calls == 2


@pytest.mark.parametrize("noticed", [True, False])
@simulated
async def test_a_caller_who_stays_away_loses_the_slot(noticed):
    caller = await in_mid_story()
    caller.wire.reset() if noticed else setattr(caller.wire, "dead", True)
    await caller.wait(limits.RESUME_TIMEOUT_S - 1)
    assert caller.engine.free_calls == 1
    await caller.wait(2.1)
    assert (caller.engine.free_calls, caller.server.admission.calls) == (2, 0)
    assert (await caller.redial())[0]["type"] == "refused"
    assert len(asyncio.all_tasks()) == 1


@simulated
async def test_a_message_that_comes_twice_counts_once():
    caller = await in_mid_story()
    await caller.stay(5)
    for _ in range(2):
        caller.send("input.standalone", seq=9000, contents=[{"kind": "text", "text": "once"}])
    await caller.wait(1)
    assert caller.chat.requests[-1][-1].text == "once"
    assert caller.of("session.ack")[-1]["seq"] == 9000
    caller.sent = 9000
    await caller.hang_up()


@simulated
async def test_a_send_that_is_stuck_on_the_old_socket_does_not_hold_up_the_new():
    caller = await in_mid_story()
    caller.wire.dead, caller.wire.send = True, lambda message: asyncio.Event().wait()
    await caller.stay(5)
    assert (await caller.redial())[0]["type"] == "session.resumed"
    await caller.stay(5)
    assert_heard_once(caller)
    await caller.hang_up()


@simulated
async def test_a_pause_holds_the_reply_and_hears_nothing():
    caller = await in_mid_story()
    caller.send("session.pause")
    caller.paused = True
    await caller.stay(0.2)
    pieces = len(caller.speech)
    await caller.stay(8, QUESTION)
    assert (len(caller.speech), caller.of("session.paused")[0]["timeout_s"]) == (pieces, 300)
    caller.send("session.unpause")
    caller.paused = False
    await caller.stay(1)
    caller.send("response.cancel")
    await caller.stay(0.08)
    assert caller.of("response.truncated")[0]["played_ms"] == pytest.approx(caller.played_ms(1), abs=100)
    assert (len(caller.of("session.unpaused")), caller.steering, len(caller.replies)) == (1, ["flush"], 1)
    await caller.hang_up()


@simulated
async def test_typed_text_ends_a_pause():
    caller = await in_mid_story()
    caller.send("session.pause")
    caller.type("again")
    await caller.stay(1)
    assert (len(caller.of("session.unpaused")), len(caller.replies)) == (1, 2)
    await caller.hang_up()


@simulated
async def test_text_typed_while_a_reply_waits_for_a_pause_to_end_joins_its_turn():
    engine, chat = storyteller()
    caller = await Phone(engine, SpeechModels(None)).dial(EVERYTHING)
    await caller.stay(1.6, QUESTION)
    caller.send("session.pause")
    await caller.stay(4)
    caller.type("and this")
    await caller.stay(8)
    assert (chat.requests[-1][-1].text, caller.replies) == ("speech\nand this", [STORY])
    await caller.hang_up()


@simulated
async def test_a_second_init_is_ignored_whatever_it_holds():
    caller = await in_mid_story()
    caller.send("session.init", payload={"extensions": 1})
    await caller.stay(5)
    assert [event["code"] for event in caller.of("session.warning")] == ["already_started"]
    assert_heard_once(caller)
    await caller.hang_up()


@simulated
async def test_a_pause_has_a_limit_that_asking_again_does_not_move():
    caller = await in_mid_story({"pause": True})
    for _ in range(4):
        caller.send("session.pause")
        await caller.wait(100)
    assert [event["code"] for event in caller.of("session.warning")] == ["pause_ending"]
    assert caller.of("error")[0]["error"]["code"] == "pause_timeout"
    assert caller.times("error")[0] - caller.times("session.paused")[0] == pytest.approx(limits.PAUSE_TIMEOUT_S)
    assert caller.engine.free_calls == 2


@given(st.lists(st.one_of(st.sampled_from([0.04, 1.0, "x" * 300_000, "x"]), st.integers(0, 40)), max_size=40))
def test_the_backlog_keeps_the_newest_of_each_kind_within_its_limits(steps):
    backlog, waiting = ReplayBuffer(), []
    for seq, step in enumerate(steps, 1):
        if isinstance(step, int):
            backlog.acknowledge(step)
            waiting = [message for message in waiting if message.seq > step]
        else:
            waiting.append(Message(step, seq) if isinstance(step, str) else Message(b"", seq, step))
            backlog.add(waiting[-1])
        kept = backlog.messages()
        assert [message.seq for message in kept] == sorted(message.seq for message in kept)
        assert sum(len(message.data) for message in kept) <= limits.BACKLOG_BYTES
        assert sum(message.speech_s for message in kept) <= limits.REPEATED_SPEECH_S + 1e-6
        events = [message for message in waiting if not message.speech_s and message.seq > backlog.lost_seq]
        assert [message for message in kept if not message.speech_s] == events
        assert not waiting or waiting[-1] in kept
