"""Spoken conversations with the CPU engine's real models, through the server and the unmodified SDK."""

import asyncio
import json
import re
from dataclasses import dataclass

import httpx
import numpy as np
import openbmb_realtime as sdk
import pytest
import soxr

from duplex_model.cascade.prompt import local_time
from duplex_model.cascade.tts.synthesis import Synthesiser
from duplex_model.resources import ASSETS
from duplex_model.speech.media import read_audio
from duplex_model.speech.recognition import Recogniser
from tests.paths import DATA
from tests.server.client import dial
from tests.serving import serve

ANSWERS = {
    "italy": "rome",
    "bicycle": "two",
    "sky": "blue",
    "months": "twelve",
    "england": "london",
    "mexico": "spanish",
    "planet": "earth",
    "cows": "milk",
}
DIGITS = {"2": "two", "12": "twelve"}


@dataclass
class Reply:
    text: str
    heard: str


@pytest.fixture(scope="module")
def server():
    with serve("--engine", "cascade") as server:
        yield server


@pytest.fixture(scope="module")
def recogniser():
    return Recogniser.load("openai/whisper-base", "en", 2)


@pytest.fixture
def talk(server, recogniser, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    async def talk(*turns):
        """Returns the caller's transcripts and the replies. The engine skips silence, so there is plenty of it."""
        client = sdk.RealtimeClient(api_key="unused", base_url=f"{server.url}?transcripts=1")
        session = await client.audio.connect(model="any")

        async def speak():
            for turn in [*turns, read_audio(ASSETS / "check_question.wav")]:  # on France: it marks the end
                for piece in np.array_split(np.concatenate([quiet(0.5), turn, quiet(20)]), 200):
                    await session.send_audio(piece.tobytes())

        speaking = asyncio.create_task(speak())
        said, replies, text, sound = [], [], "", b""
        async for event in session:
            if isinstance(event, sdk.UserTranscript) and "France" in event.text:
                await speaking
                await session.close()
                break
            if isinstance(event, sdk.UserTranscript):
                said.append(event.text)
            elif isinstance(event, sdk.TextDelta):
                text += event.text
            elif isinstance(event, sdk.AudioDelta):
                sound += event.audio
            elif isinstance(event, sdk.TurnCompleted) and (text or sound):
                replies.append((text, soxr.resample(np.frombuffer(sound, "<f4"), 24_000, 16_000)))
                text, sound = "", b""
        assert session.state == sdk.SessionState.CLOSED
        return said, [Reply(text, recogniser.transcribe(sound)) for text, sound in replies]

    return talk


def clip(name):
    return read_audio(DATA / "questions" / f"{name}.flac")


def quiet(seconds):
    return np.random.default_rng(0).normal(0, 1e-3, round(16_000 * seconds)).astype(np.float32)


def words(text):
    return [DIGITS.get(word, word) for word in re.findall(r"[a-z0-9]+", text.lower())]


async def test_questions_of_general_knowledge_are_answered_aloud_to_the_last_word(talk):
    wrong = {}
    for name, answer in ANSWERS.items():
        said, (reply,) = await talk(clip(name))
        print(f"{name}: {said} -> {reply}")
        if answer not in words(reply.heard) or words(reply.heard)[-1] != words(reply.text)[-1]:
            wrong[name] = said, reply
    assert len(wrong) <= 1, wrong


async def test_a_call_remembers_a_name_over_three_turns(talk):
    said, replies = await talk(*(clip(f"name-{turn}") for turn in (1, 2, 3)))
    assert len(said) == len(replies) == 3
    assert "margaret" in words(replies[2].heard)


async def test_the_date_is_not_invented(talk):
    question = soxr.resample(Synthesiser.load("en_US-john-medium", 2).speak("What is today's date?"), 24_000, 16_000)
    before = local_time()
    _, (reply,) = await talk(question)
    assert any(f"{day:%B} {day.day}" in reply.text for day in (before, local_time()))


async def test_a_pause_in_mid_question_gives_one_answer_to_the_whole_question(talk):
    said, replies = await talk(np.concatenate([clip("pause-1"), quiet(0.4), clip("pause-2")]))
    assert [words(text) for text in said] == [words("What is the capital of Thailand?")]
    assert ["bangkok" in words(reply.text) for reply in replies] == [True]


async def test_a_pause_after_the_first_word_of_a_question_does_not_end_the_turn(talk):
    what = read_audio(ASSETS / "check_question.wav")[:8000]
    said, replies = await talk(np.concatenate([what, quiet(0.5), clip("pause-1"), clip("pause-2")]))
    assert len(said) == len(replies) == 1
    assert "thailand" in words(said[0])


@pytest.mark.parametrize("kind", ["white", "rumble", "hum", "clicks", "silence"])
async def test_ten_seconds_of_noise_get_no_reply(talk, kind):
    white, time = np.random.default_rng(1).normal(0, 0.1, 160_000), np.arange(160_000) / 16_000
    noise = {
        "white": white,
        "rumble": np.convolve(white, np.ones(64) / 5, "same"),
        "hum": sum(np.sin(2 * np.pi * 50 * k * time) / (6 * k) for k in (1, 2, 3, 5)),
        "clicks": 5 * white * (time % 0.37 < 0.006),
        "silence": 0 * white,
    }[kind]
    assert await talk(noise.astype(np.float32)) == ([], [])


async def test_a_row_of_interruptions_does_not_teach_it_to_break_off(server):
    async with dial(server) as caller:
        await caller.start(system_prompt="Tell stories.", extensions={"playback": True}, config={"max_turn_tokens": 16})
        for reply, topic in enumerate(["the moon", "bees", "the moon", "bees", "the sea"], 1):
            contents = [{"kind": "text", "text": f"Tell me a long story about {topic}."}]
            await caller.send(json.dumps({"type": "input.standalone", "contents": contents}))
            text, event = "", {}
            while not (event.get("end_of_turn") and event["reply"] == reply):
                event = await caller.event()
                if event.get("kind") == "text":
                    if not text and topic != "the sea":
                        await caller.send(json.dumps({"type": "response.cancel", "played_ms": 250}))
                    text += event["text"]
    assert len(words(text)) >= 8


def test_readyz_says_that_the_model_ends_turns(server):
    assert httpx.get(f"{server.url}/readyz", trust_env=False).json()["end_of_turn"] == "model"


async def test_a_telephone_number_with_pauses_is_one_turn(talk):
    (said,), _ = await talk(clip("phone_number"))
    assert re.sub(r"\D", "", said) == "4152689372"
