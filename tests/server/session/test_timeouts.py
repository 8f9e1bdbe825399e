"""What keeps a call from being idle: real speech and noises, and the real voice detector, in simulated time."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import soxr

from duplex_bench.suites.turns import sounds
from duplex_model.engine import INPUT_RATE, Audio, UnitResult
from duplex_server.media.audio_codecs import MU_LAW
from duplex_server.options import ServerOptions
from duplex_server.protocols.openai.protocol import OpenAIProtocol
from duplex_server.session.timeouts import TimeLimits
from duplex_server.turn_taking.audio_input import AudioModels
from tests.clock import simulated
from tests.server.fakes import FakeEngine
from tests.server.in_process import InProcess, SpeechModels
from tests.server.phone import QUESTION, Phone, storyteller
from tests.server.protocols.openai.record import audio_input, b64, pcm
from tests.server.protocols.openai.test_calls import Caller

IDLE_S = 6
SOFT = QUESTION * np.float32(0.015 / np.abs(QUESTION).max())


def noisy_room(seconds):
    """A hiss at -34 dB, and one loud noise after another. The chair is left out: the detector takes it for a voice."""
    rng = np.random.default_rng(0)
    noises = [sounds.in_a_room(rng, make(rng)) for name, make in sounds.NOISES.items() if "chair" not in name]
    loud = np.resize(np.concatenate([0.3 * each / np.abs(each).max() for each in noises]), seconds * INPUT_RATE)
    return (loud + rng.normal(0, 0.02, len(loud))).astype(np.float32)


async def native_call(engine, idle_s=IDLE_S):
    phone = Phone(engine or FakeEngine(), SpeechModels(None))
    phone.server.context.options = replace(phone.server.context.options, idle_seconds=idle_s)
    await phone.dial()
    if not engine:
        phone.server.context.engine.conversations[0]._answer = lambda *_: UnitResult(0, True)
    return phone


def warnings(phone):
    return [event["code"] for event in phone.of("session.warning")]


def finds_no_words():
    engine, _ = storyteller()
    engine._parts = replace(engine._parts, transcribe=lambda *_: "")
    return engine


@pytest.mark.parametrize("engine", [lambda: None, finds_no_words], ids=["full duplex", "turn by turn"])
@simulated
async def test_a_forgotten_call_in_a_noisy_room_ends(engine):
    phone = await native_call(engine(), idle_s=14)
    await phone.stay(14.2, noisy_room(15))
    assert warnings(phone) == ["idle_ending"]
    assert (phone.of("error")[0]["error"]["code"], phone.times("error")) == ("idle_timeout", [pytest.approx(14)])


@simulated
async def test_soft_speech_that_gets_no_reply_lifts_the_warning_at_once_and_the_time_starts_again():
    phone = await native_call(None)
    await phone.stay(4)
    began = await phone.stay(8, SOFT)
    assert warnings(phone) == ["idle_ending", "idle_lifted", "idle_ending"]
    assert 0 < phone.times("session.warning")[1] - began < 0.6
    assert phone.times("error") == [pytest.approx(began + len(SOFT) / INPUT_RATE + IDLE_S, abs=0.5)]


@pytest.mark.parametrize(
    ("sound", "audio_format", "rate", "encode", "errors"),
    [
        (np.resize(QUESTION, 8 * INPUT_RATE), "audio/pcm", 24_000, pcm, []),
        (np.resize(QUESTION, 8 * INPUT_RATE), "audio/pcmu", 8000, MU_LAW.encode, []),
        (noisy_room(8), "audio/pcm", 24_000, pcm, ["idle_timeout"]),
    ],
    ids=["speech", "telephone speech", "noise"],
)
@simulated
async def test_push_to_talk_speech_counts_before_it_is_committed(sound, audio_format, rate, encode, errors):
    caller, server = Caller(), InProcess(storyteller()[0], SpeechModels(None), idle_seconds=IDLE_S)
    serving = asyncio.create_task(server.sessions.connect(caller.wire, OpenAIProtocol({"model": "any"})))
    caller.send("session.update", session=audio_input(turn_detection=None, format={"type": audio_format}))
    data = encode(soxr.resample(sound, INPUT_RATE, rate).clip(-1, 1))
    for start in range(0, len(data), size := len(data) // 80 + 1):  # odd, so that messages split samples
        caller.send("input_audio_buffer.append", audio=b64(data[start : start + size]))
        await asyncio.sleep(0.1)
    caller.wire.reset()
    await serving
    assert (caller.errors, caller.warnings) == (errors, ["idle_ending"] * len(errors))


@simulated
async def test_a_flood_of_noise_costs_no_more_than_a_few_seconds_of_it():
    frames = []
    models = AudioModels(lambda: lambda frame: frames.append(frame) or 0.0)
    time_limits = TimeLimits(ServerOptions(), models, print, asyncio.create_task)
    noise = np.random.default_rng(0).normal(0, 0.1, 100 * INPUT_RATE).astype(np.float32)
    time_limits.on_request(Audio(noise))
    assert not frames  # the call has only just been active
    await asyncio.sleep(100)
    for piece in (noise, *np.split(noise, 1000)):
        time_limits.on_request(Audio(piece))
    assert 1 < sum(map(len, frames)) / INPUT_RATE < 5
