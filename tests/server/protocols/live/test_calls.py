"""Whole calls of OpenAI's Live protocol, in simulated time."""

import asyncio

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_model.engine import Heard, ReplyChunk, Usage
from duplex_server.events import Answer, Flush
from duplex_server.media.audio_codecs import FORMATS
from duplex_server.session.pacer import Pacer
from tests.clock import simulate, simulated
from tests.server.backend.calls import site
from tests.server.history.calls import TOOLS, WORD, tone
from tests.server.protocols.openai.record import b64


def read(here):
    return WORD.findall(" ".join(message.text for message in here.model.requests[-1]))


@simulated
async def test_a_session_starts_from_history_and_has_both_transcripts_in_an_unbroken_stream():
    said = [("developer", "rule1"), ("user", "typed1"), ("assistant", "reply0")]
    async with site() as here:
        caller = await here.dial("live")
        caller.start("Be brief.", input=[{"role": role, "content": [{"text": text}]} for role, text in said])
        await caller.say(1, 4.5)
        await caller.say(2, 4.5)
        assert read(here)[:4] == ["rule1", "typed1", "reply0", "spoken1"]
        assert caller.words("input") == "spoken1 spoken2"
        assert caller.said.split() == [f"reply{n}{letter}{'.' * (letter in 'cf')}" for n in "12" for letter in "abcdef"]
        assert len(caller.sound) / 24_000 == pytest.approx(10.06, abs=0.06)
        assert (caller.sound > 0.4).sum() / 24_000 == pytest.approx(12 * 0.3)
        caller.send("session.close")
        await asyncio.sleep(0.1)
        closed = caller.events[-1]
        assert (closed["reason"], closed["usage"], closed["session"]["id"]) == (
            "close_requested",
            {"seconds": 11},
            caller.id,
        )
        assert [event["usage"]["seconds"] for event in caller.of("session.usage.updated")] == [5, 10]
        assert (caller.errors, caller.warnings) == ([], [])


@simulated
async def test_an_interruption_ends_in_silence_and_the_transcript_has_what_was_heard():
    async with site() as here:
        caller = await here.call("live")
        await caller.say(1, 1.3)
        began = len(caller.sound)
        assert caller.sound[-1] > 0.4
        await caller.say(2)
        assert np.flatnonzero(caller.sound[began:]).max() / 24_000 < 0.5
        await caller.stay(4)
        cut = next(item for item in (await here.transcript(caller))["items"] if item.get("interrupted"))
        assert caller.said.partition(" reply2a")[0].strip() == cut["text"] != ""


@pytest.mark.parametrize(("kind", "rate"), [("audio/pcm", 16_000), ("audio/pcmu", 8000), ("audio/pcma", 8000)])
@simulated
async def test_other_formats_work_both_ways_in_pieces_of_any_size(kind, rate):
    stream = FORMATS[kind]
    async with site() as here:
        caller = await here.dial("live")
        caller.start(audio={"format": {"type": kind, "rate": rate}})
        data = stream.encode(np.pad(tone(1, rate=rate), (0, 4 * rate)))
        for start in range(0, len(data), 801):
            caller.send("session.input_audio.append", audio=b64(data[start : start + 801]))
            await asyncio.sleep(801 / stream.sample_bytes / rate)
        assert caller.words("input") == "spoken1"
        assert (stream.decode(caller.data) > 0.4).sum() / rate == pytest.approx(1.8, abs=0.01)


@simulated
async def test_a_muted_caller_is_not_heard():
    async with site() as here:
        caller = await here.call("live")
        for number, kind in enumerate(["mute", "unmute"], 1):
            caller.send(f"session.input_audio.{kind}", event_id=kind)
            await caller.say(number, 2)
            assert caller.of(f"session.input_audio.{kind}d")[0]["client_event_id"] == kind
        assert caller.words("input") == "spoken2"


@simulated
async def test_only_commentary_makes_the_model_speak_and_all_appends_stay_in_its_context():
    async with site() as here:
        caller = await here.call("live")
        for number, channel in enumerate(["instructions", "thinking", "commentary"], 1):
            assert caller.said == ""
            caller.send(f"session.{channel}.append", content=f"rule{number}", delegation_id=None)
            await caller.stay(3)
            assert caller.of(f"session.{channel}.appended")
        assert caller.said
        await caller.say(1, 2)
        assert read(here)[:3] == ["rule1", "rule2", "rule3"]


@simulated
async def test_a_clients_delegation_is_answered_by_its_commentary():
    async with site() as here:
        here.model.plan = "call"
        caller = await here.call("live")
        await caller.say(1, 2)
        (created,) = caller.of("session.delegation.created")
        assert (created["delegation"]["target"], caller.said) == ("client", "")
        assert caller.events.index(caller.of("session.input_transcript.delta")[0]) < caller.events.index(created)
        caller.send("session.commentary.append", content="result1", delegation_id=created["delegation"]["id"])
        await caller.stay(3)
        assert (here.model.requests[-1][-1][:2], caller.said.split()[-1]) == (("tool", "result1"), "reply2f.")


@simulated
async def test_responses_delegation_calls_functions_and_takes_new_ones():
    async with site() as here:
        here.model.plan = "call"
        caller = await here.dial("live")
        caller.start("Be brief.", TOOLS)
        await caller.say(1, 2)
        assert [call["name"] for call in caller.calls] == ["look", "book"]
        for number, call in enumerate(caller.calls):
            result = {"type": "function_call_output", "call_id": call["call_id"], "output": f"result{number}"}
            caller.send("response.item.create", item=result)
        caller.send("response.create")
        await caller.stay(3)
        assert read(here) == ["spoken1", "result0", "result1"]
        stages = [event["type"].split(".")[1] for event in caller.nested if "item" not in event["type"]]
        assert (stages, caller.nested[-2]["item"]["content"][0]["text"]) == (
            ["created", "completed"] * 2,
            caller.said.strip(),
        )
        assert len({event["delegation_id"] for event in caller.of("response.event")}) == 1

        backend = {"tools": TOOLS[1:], "instructions": "Check first."}
        caller.send("session.update", session={"delegation": {"type": "responses", "responses": backend}})
        await caller.say(2, 2)
        assert (here.prompt, here.tool_names) == ("Be brief.\n\nCheck first.", ["book"])
        assert (len(caller.of("session.updated")), caller.errors) == (1, [])


@pytest.mark.parametrize(
    ("session", "named"),
    [
        ({"store": True}, "session.store"),
        ({"triggers": [{"type": "decision"}]}, "session.triggers"),
        ({"client": {"data_channel": {}}}, "session.client"),
        ({"delegation": {"type": "decisions", "decisions": {}}}, "decisions"),
        ({"delegation": {"type": "responses", "responses": {"tools": [{"type": "web_search"}]}}}, "web_search"),
        ({"audio": {"format": {"type": "audio/pcm", "rate": 8000}}}, "16000 or 24000"),
    ],
)
@simulated
async def test_what_is_left_out_is_refused_by_name_and_the_client_may_try_again(session, named):
    async with site() as here:
        caller = await here.dial("live")
        caller.send("session.start", session={"model": "any"} | session, event_id="e1")
        caller.start()
        await asyncio.sleep(0.1)
        ((error),) = caller.errors
        assert (named in error["message"], error["client_event_id"]) == (True, "e1")
        assert caller.of("session.started")


@pytest.mark.parametrize(
    ("event", "named"),
    [
        ({"type": "session.output_audio.fixture.play"}, "fixture"),
        ({"type": "decision.create"}, "decision.create"),
        ({"type": "response.create"}, "Responses delegation"),
        ({"type": "session.update", "session": {"instructions": "x"}}, "session.instructions"),
        ({"type": "session.update", "session": {"delegation": {"type": "responses"}}}, "cannot change"),
        (
            {"type": "response.item.create", "item": {"type": "function_call_output", "call_id": "c", "output": ""}},
            "'c'",
        ),
        ({"type": "session.start", "session": {}}, "has started"),
        ({"type": "session.input_audio.append", "audio": "!"}, "base64"),
    ],
)
@simulated
async def test_a_bad_event_gets_an_error_and_the_call_goes_on(event, named):
    async with site() as here:
        caller = await here.call("live")
        caller.send(event.pop("type"), **event)
        await caller.say(1, 3)
        assert [named in error["message"] for error in caller.errors] == [True]
        assert caller.said


CHUNKS = st.lists(
    st.tuples(st.sampled_from(["", " one two", " 你好", "x "]), st.integers(0, 5000)), min_size=1, max_size=4
)


@given(st.lists(CHUNKS, max_size=3), st.integers(0, 300))
def test_the_pacer_sends_every_sample_and_word_once_and_in_order(replies, buffer_ms):
    async def run():
        pacer, frames, level = Pacer(buffer_ms), [], 0

        async def send(frame):
            frames.append(frame)

        running = asyncio.create_task(pacer.run(send, lambda *_: None))
        for number, chunks in enumerate(replies, 1):
            for index, (text, samples) in enumerate(chunks, 1):
                audio, level = np.arange(level + 1, level + samples + 1, dtype=np.float32), level + samples
                pacer.on_event(Answer(ReplyChunk(number, text, audio, last=index == len(chunks)), Usage()))
                await asyncio.sleep(0.07)
        await asyncio.sleep(4)
        pacer.on_event(Flush(len(replies)))
        pacer.on_event(Heard(len(replies), "again", 1))
        await asyncio.sleep(0.1)
        running.cancel()
        return frames, level

    frames, total = simulate(run())
    sound = np.concatenate([frame.samples for frame in frames])
    assert sound[sound > 0].tolist() == list(range(1, total + 1))
    written = "".join(text for chunks in replies for text, _ in chunks)
    assert "".join(frame.text for frame in frames).replace(" ", "") == written.replace(" ", "")


@simulated
async def test_client_delegation_has_no_responses_to_update():
    async with site() as here:
        caller = await here.call("live")
        caller.send("session.update", session={"delegation": {"responses": {"instructions": "Be brief."}}})
        await caller.say(1, 4)
        assert ([error["param"] for error in caller.errors], bool(caller.said)) == (["session.delegation"], True)
