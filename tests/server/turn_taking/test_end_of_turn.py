"""The end of a turn, as a caller meets it: real speech and detector, a scripted turn model, and simulated time."""

import asyncio
import base64
from dataclasses import replace

import numpy as np
import pytest

from duplex_model.cascade.engine import CascadeEngine
from duplex_model.engine import Audio, Recognised
from duplex_server.coordinator.turn_models import TurnModelPool
from duplex_server.protocols.openai.protocol import OpenAIProtocol
from tests.clock import simulated
from tests.model.cascade.stand_ins import as_recognised
from tests.server.in_process import InProcess, ScriptedRecogniser, SpeechModels
from tests.server.phone import QUESTION, Phone, storyteller
from tests.server.protocols.openai.record import audio_input
from tests.server.protocols.openai.test_calls import Caller
from tests.server.turn_taking.test_controller import unit_engine

SPEECH = QUESTION[: np.flatnonzero(np.abs(QUESTION) > 0.02)[-1]]
SPEECH_S = len(SPEECH) / 16_000
TWO_PARTS = np.concatenate([SPEECH, np.zeros(14_000, np.float32), SPEECH])
SLACK_S = 0.25  # the detector's lag, a frame and a message


class Scripted:
    """A turn model and a recogniser. It gives each of `answers` in turn, and then keeps to the last."""

    def __init__(self, *answers):
        self.answers, self.runs = answers, 0

    def probability(self, *_, **__):
        self.runs += 1
        return self.answers[min(self.runs, len(self.answers)) - 1]

    transcribe = probability


def use_turn_model(server, model, delay_s=0.05):
    server.context.turn_model = "scripted"
    server.coordinator.turn_models = TurnModelPool([SpeechModels(model, delay_s)], "scripted")


def engine_that_hears(*words):
    engine, _ = storyteller()
    return CascadeEngine(replace(engine._parts, transcribe=Scripted(*words).transcribe), 2, embedded=False, details={})


async def dial(model, engine, recogniser=None, delay_s=0.05, **config):
    caller = Phone(engine, SpeechModels(recogniser))
    if model:
        use_turn_model(caller.server, model, delay_s)
    await caller.dial({"transcripts": True}, **config)
    await caller.stay(0.4)
    return caller


def transcripts(caller):
    return [(at, event["text"]) for at, event in caller.events if "transcript" in event["type"]]


@pytest.mark.parametrize(
    ("probability", "words", "config", "wait_s"),
    [
        (0.9, "Hello.", {}, 0.35),
        (0.1, "Hello.", {}, 1.2),
        (0.9, "A coffee with a.", {}, 2),
        (0.9, Recognised("Can I get it?", doubtful_end=True), {}, 1.2),
        (None, "Hello.", {}, 0.6),
        (0.9, "Hello.", {"speculate": False}, 0.35),
        (0.9, "Hello.", {"eagerness": "low"}, 2),
        (0.1, "Hello.", {"eagerness": "high"}, 0.6),
        (0.9, "A coffee with a.", {"end_of_turn_ms": 900}, 0.9),
        (0.9, "Hello.", {"end_of_turn_ms": 600}, 0.6),
        ("no model", "A coffee with a.", {}, 0.6),
        ("no model", "Hello.", {"eagerness": "low"}, 2),
    ],
)
@simulated
async def test_the_wait_follows_the_sound_the_words_and_the_settings(probability, words, config, wait_s):
    model = None if probability == "no model" else Scripted(probability)
    caller = await dial(model, engine_that_hears(words), **config)
    ended = await caller.stay(5, SPEECH) + SPEECH_S
    ((at, text),) = transcripts(caller)
    assert (text, len(caller.replies)) == (as_recognised(words).text, 1)
    assert wait_s - 0.05 <= at - ended <= wait_s + SLACK_S
    await caller.hang_up()


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize(
    ("first", "words", "turns"), [(0.1, "One.", ["Two."]), (0.9, "One and.", ["Two."]), (0.9, "One.", ["One.", "Two."])]
)
@simulated
async def test_a_pause_divides_the_same_turns_in_live_audio_and_in_an_upload(at_once, first, words, turns):
    caller = await dial(Scripted(first, 0.9), engine_that_hears(words, "Two."), barge_in=False, max_turn_tokens=1)
    if at_once:
        sound = np.pad(TWO_PARTS, (0, 16_000)).astype("<f4")
        caller.send("input.append", input={"audio": base64.b64encode(sound.tobytes()).decode()})
    await caller.stay(7, None if at_once else TWO_PARTS)
    assert [text for _, text in transcripts(caller)] == turns
    await caller.hang_up()


@simulated
async def test_a_model_that_is_stuck_delays_no_audio_and_leaves_it_to_the_timer(monkeypatch):
    caller = await dial(Scripted(0.9), engine := engine_that_hears("Hello."), delay_s=100)
    (conversation,) = engine._conversations
    arrivals, send, clock = [], conversation.send, asyncio.get_running_loop().time

    async def note(item):
        arrivals.extend([clock()] * isinstance(item, Audio))
        await send(item)

    monkeypatch.setattr(conversation, "send", note)
    ended = await caller.stay(4, SPEECH) + SPEECH_S
    assert np.diff(arrivals) == pytest.approx(0.04)
    assert 0.55 <= transcripts(caller)[0][0] - ended <= 0.6 + SLACK_S
    await caller.hang_up()


@pytest.mark.parametrize("probability", [0.1, 0.9])
@simulated
async def test_a_full_duplex_transcript_waits_for_a_whole_number_and_is_recognised_once_at_its_end(probability):
    recogniser = Scripted("My number is 415.", "My number is 415-268-9372.")
    caller = await dial(Scripted(probability), unit_engine(), recogniser, barge_in=False)
    await caller.stay(7, np.concatenate([SPEECH, np.zeros(24_000, np.float32), SPEECH]))
    assert ([text for _, text in transcripts(caller)], recogniser.runs) == (["My number is 415-268-9372."], 2)
    await caller.hang_up()


@pytest.mark.parametrize(("doubtful", "turns"), [(True, 1), (False, 2)])
@simulated
async def test_a_full_duplex_transcript_outlasts_a_pause_after_a_doubtful_word(doubtful, turns):
    recogniser = Scripted(Recognised("Can I get it?", doubtful), "Can I get a latte?")
    caller = await dial(Scripted(0.9), unit_engine(), recogniser, barge_in=False)
    await caller.stay(7, TWO_PARTS)
    assert [text for _, text in transcripts(caller)] == ["Can I get it?", "Can I get a latte?"][-turns:]
    await caller.hang_up()


@simulated
async def test_a_full_duplex_call_without_transcripts_runs_no_model():
    caller = Phone(unit_engine(), SpeechModels(ScriptedRecogniser("yeah")))
    use_turn_model(caller.server, model := Scripted(0.9))
    await caller.dial()
    await caller.stay(6, TWO_PARTS)
    assert model.runs == 0
    await caller.hang_up()


@simulated
async def test_openais_turn_detection_maps_onto_the_model_and_a_silence_keeps_its_timer():
    server, caller = InProcess(engine_that_hears("Hello."), SpeechModels(None)), Caller()
    use_turn_model(server, Scripted(0.9))
    serving = asyncio.create_task(server.sessions.connect(caller.wire, OpenAIProtocol({"model": "any"})))
    waits = [
        ({}, 0.35),
        ({"type": "semantic_vad", "eagerness": "low"}, 2),
        ({"type": "server_vad"}, 0.35),
        ({"type": "server_vad", "silence_duration_ms": 900}, 0.9),
        ({"interrupt_response": False}, 0.9),
        ({"type": "semantic_vad"}, 0.35),
    ]
    for turn, (detection, wait_s) in enumerate(waits):
        caller.send("session.update", session=audio_input(turn_detection=detection | {"create_response": False}))
        await caller.stay(5, SPEECH)
        stopped_s = caller.of("input_audio_buffer.speech_stopped")[turn]["audio_end_ms"] / 1000
        assert wait_s - 0.15 <= stopped_s - 5 * turn - SPEECH_S <= wait_s + SLACK_S, detection
    caller.wire.reset()
    await serving
    assert (caller.errors, caller.warnings) == ([], [])


@simulated
async def test_a_caller_is_not_quiet_in_a_long_wait_but_is_once_their_audio_has_stopped_there():
    caller = await dial(Scripted(0.1), engine_that_hears(""), eagerness="low")
    (session,) = caller.sessions._sessions.values()
    await caller.stay(SPEECH_S + 2.6, SPEECH)
    assert not session.is_quiet
    await caller.wait(6)
    assert session.is_quiet
    await caller.hang_up()
