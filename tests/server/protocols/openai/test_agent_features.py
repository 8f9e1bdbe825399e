"""Idle timeouts, out-of-band responses and transcription sessions, in simulated time."""

import asyncio
from dataclasses import replace

import pytest

from duplex_server import limits
from tests.clock import simulated
from tests.server.backend.calls import site
from tests.server.history.calls import TOOLS, WORD
from tests.server.protocols.openai.record import audio_input, message, words_of

SUMMARY = {"conversation": "none", "instructions": "rule1", "output_modalities": ["text"], "metadata": {"k": "v"}}


def read(here):
    return WORD.findall(" ".join(each.text for each in here.model.requests[-1]))


@simulated
async def test_silence_after_a_reply_has_played_triggers_a_response():
    async with site() as here:
        caller = await here.dial("openai")
        caller.send(
            "session.update", session=audio_input(turn_detection={"type": "server_vad", "idle_timeout_ms": 3000})
        )
        await caller.say(1, 5.4)  # the reply has played after 2.8 s
        assert not caller.of("input_audio_buffer.timeout_triggered")
        await caller.stay(3)
        (timeout,) = caller.of("input_audio_buffer.timeout_triggered")
        assert timeout["audio_end_ms"] - timeout["audio_start_ms"] == pytest.approx(3000, abs=150)
        assert timeout["item_id"] in caller.items
        assert (len(caller.responses), caller.warnings) == (2, [])
        assert "still there" in here.model.requests[-1][-1].text
        caller.send("session.update", session=audio_input(turn_detection={"type": "server_vad"}))
        await caller.stay(10)
        assert len(caller.responses) == 2


@simulated
async def test_asking_a_silent_caller_does_not_keep_the_call_open():
    async with site() as here:
        here.sessions.context.options = replace(here.sessions.context.options, idle_seconds=20)
        caller = await here.dial("openai")
        caller.send(
            "session.update", session=audio_input(turn_detection={"type": "server_vad", "idle_timeout_ms": 2000})
        )
        await caller.stay(22)
        assert (len(caller.responses) > 2, caller.errors) == (True, ["idle_timeout"])


@simulated
async def test_an_out_of_band_response_reads_the_call_beside_a_reply_and_leaves_no_trace():
    async with site() as here:
        caller = await here.call("openai")
        await caller.say(1, 1.2)
        caller.send("response.create", response=SUMMARY)
        await caller.stay(3)
        summary, reply = caller.responses
        assert (read(here)[0], read(here)[-1]) == ("spoken1", "rule1")
        assert (summary["metadata"], summary["conversation_id"], reply["status"]) == ({"k": "v"}, None, "completed")
        assert words_of(summary).split()[-1] == "reply2f."
        await caller.say(2, 2)
        assert not {"rule1", "reply2a"} & set(read(here))
        assert summary["output"][0]["id"] not in caller.items


@simulated
async def test_an_out_of_band_response_takes_its_own_input_and_tools_and_only_its_sender_sees_it():
    async with site() as here:
        caller = await here.call("openai")
        caller.write("typed1", id="first")
        caller.write("typed2")
        backend, here.model.plan = await here.attach(caller), "call"
        given = [{"type": "item_reference", "id": "first"}, message("typed3")]
        backend.send("response.create", response=SUMMARY | {"input": given, "tools": TOOLS[:1]})
        await caller.stay(1)
        assert read(here) == ["rule1", "typed1", "typed3"]
        assert (backend.responses[0]["output"][0]["name"], caller.responses) == ("look", [])


@simulated
async def test_out_of_band_responses_are_bounded_cancelled_and_fail_visibly():
    async with site() as here:
        caller = await here.call("openai")
        here.model.plan, here.model.delay_s = "fail", 1
        for _ in range(limits.OUT_OF_BAND_RESPONSES + 1):
            caller.send("response.create", response=SUMMARY)
        await asyncio.sleep(0.1)
        caller.send("response.cancel", response_id=caller.of("response.created")[0]["response"]["id"])
        await asyncio.sleep(5)
        assert [each["status"] for each in caller.responses] == ["cancelled", "failed", "failed", "failed"]
        assert caller.errors == ["too_many_responses"]


@simulated
async def test_a_call_that_is_too_long_to_summarise_whole_is_read_from_its_end_with_a_warning():
    async with site() as here:
        caller = await here.call("openai")
        for number in range(30):
            caller.write(f"typed{number} " + "word " * 100)
        caller.send("response.create", response=SUMMARY)
        await asyncio.sleep(2)
        assert (read(here)[-2:], "typed0" in read(here)) == (["typed29", "rule1"], False)
        assert (caller.responses[0]["status"], caller.warnings) == ("completed", ["context_trimmed"])


@pytest.mark.parametrize("by_url", [True, False])
@simulated
async def test_a_transcription_session_transcribes_detected_and_committed_turns_without_the_model(by_url):
    async with site() as here:
        caller = await here.dial("openai", **{"intent": "transcription"} if by_url else {})
        caller.send("session.update", session={"type": "transcription"})
        await caller.say(1, 2)
        caller.send("session.update", session={"type": "transcription"} | audio_input(turn_detection=None))
        await caller.say(2, 2)
        caller.send("input_audio_buffer.commit")
        caller.send("response.create")
        await asyncio.sleep(1)
        assert caller.of("session.created")[0]["session"]["type"] == ("transcription" if by_url else "realtime")
        assert (caller.transcripts, caller.errors, caller.warnings) == (["spoken1", "spoken2"], ["invalid_event"], [])
        assert (here.model.requests, here.server.engine.free_calls) == ([], 2)
