"""Starting from an earlier conversation, speaking first and the order of late transcripts, in simulated time."""

from dataclasses import replace

import pytest

from duplex_model.minicpmo import ModelOptions
from duplex_model.minicpmo.engine import MiniCPMOEngine
from duplex_model.minicpmo.processing.tokenizer import Vocabulary
from duplex_server.protocols.openbmb.protocol import OpenBMBProtocol
from tests.clock import simulated
from tests.model.cascade.stand_ins import say, stand_in_engine
from tests.paths import TINY
from tests.server.fakes import FakeEngine
from tests.server.in_process import ScriptedRecogniser, SpeechModels
from tests.server.phone import Phone, Wire
from tests.server.session.test_outage import BY_LEVEL

HISTORY = [
    {"role": "system", "content": "She is a member."},
    {"role": "user", "content": "I am Ada."},
    {"role": "assistant", "content": "Noted."},
]


async def call(engine, mode="audio", recogniser=None, **payload):
    caller = Phone(engine, SpeechModels(recogniser, delay_s=3, audio=BY_LEVEL), noise=0)
    caller.wire, caller.extensions = Wire(caller._on_message, 0), {}
    caller._run(caller.sessions.connect(caller.wire, OpenBMBProtocol({"mode": mode})))
    caller.send("session.init", payload=payload)
    return caller


@simulated
async def test_the_cpu_engine_reads_the_history_and_speaks_only_when_it_is_asked():
    engine, chat, _ = stand_in_engine("Welcome back, it is good to hear from you.")
    caller = await call(engine, history=HISTORY)
    await caller.stay(3)
    assert caller.replies == []
    for _ in range(2):
        caller.send("response.create", instructions="Greet her.")
    await caller.stay(5)
    await caller.hang_up()
    assert caller.replies == ["Welcome back, it is good to hear from you."]
    assert [event["code"] for event in caller.of("session.warning")] == ["no_reply"]
    read = "\n".join(message.text for message in chat.requests[-1])
    places = [read.index(text) for text in (*(message["content"] for message in HISTORY), "Greet her.")]
    assert places == sorted(places)


@pytest.mark.parametrize("mode", ["audio", "half_duplex"])
@simulated
async def test_minicpmo_reads_the_history_and_speaks_first_without_any_audio(mode, monkeypatch):
    options = ModelOptions(str(TINY), "cpu", max_calls=1, speech=False)
    engine = await MiniCPMOEngine.load(options)
    read, encode = [], Vocabulary.encode
    monkeypatch.setattr(Vocabulary, "encode", lambda self, text: read.append(text) or encode(self, text))
    caller = await call(engine, mode, history=HISTORY, config={"seed": 0, "max_turn_tokens": 8})
    await caller.wait(3)
    assert caller.replies == []
    caller.send("response.create", instructions="Greet her.")
    await caller.wait(10)
    await caller.hang_up()
    await engine.close()
    assert [bool(reply.strip()) for reply in caller.replies] == [True]
    assert caller.of("session.warning") == []
    places = ["".join(read).index(text) for text in (*(message["content"] for message in HISTORY), "Greet her.")]
    assert places == sorted(places)


@simulated
async def test_a_late_transcript_names_the_reply_and_the_text_that_followed_it():
    engine = FakeEngine()
    engine.info = replace(engine.info, transcripts=False)
    extensions = {"transcripts": True}
    caller = await call(
        engine, recogniser=ScriptedRecogniser("words"), extensions=extensions, config={"barge_in": False}
    )
    caller.type("earlier")
    await caller.stay(2, say("one", 0.5))
    caller.type("later")
    await caller.stay(4)
    await caller.hang_up()
    session_id = caller.of("session.created")[0]["session_id"]
    (transcript,) = caller.of("input.transcript")
    assert transcript["before"] == {"reply": 2, "response_id": f"{session_id}-2", "text": 2}
