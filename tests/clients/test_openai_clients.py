"""Unmodified clients of OpenAI's protocols, against the real program."""

import asyncio
import io
import json
import sys
from contextlib import asynccontextmanager, suppress

import numpy as np
import pytest
import soundfile
import soxr
import websockets
from openai import AsyncOpenAI

from duplex_model.speech.media import read_audio
from duplex_model.speech.recognition import Recogniser
from tests.clients.chat_server import scripted_chat
from tests.paths import DATA, VECTORS
from tests.server.protocols.live.record import LiveRecord
from tests.server.protocols.openai.record import Record, audio_input, b64, message, pcm, words_of
from tests.serving import ROOT, TINY_FLAGS, environment, serve

WEATHER = {
    "type": "function",
    "name": "weather",
    "description": "Today's weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}
# Runs a script, and stops it before it can look up or reach any address but the one in its first argument.
CONFINED = """
import os, runpy, sys
from urllib.parse import urlsplit
server = urlsplit(sys.argv[2])
def check(event, details):
    address = {"socket.connect": details[1:2], "socket.sendto": details[1:2], "socket.getaddrinfo": [details[:2]]}
    if any(each != (server.hostname, server.port) for each in address.get(event, ())):
        print("Not the server:", event, details, file=sys.stderr, flush=True)
        os._exit(3)
sys.addaudithook(check)
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Client(Record):
    def __init__(self, connection):
        super().__init__()
        self.sdk = connection
        self.to_say = b""

    async def until(self, kind):
        async with asyncio.timeout(60):
            while (event := self.add(await self.sdk.recv_bytes()))["type"] != kind:
                assert event["type"] != "error", event
        parsed = self.sdk.parse_event(json.dumps(event))
        assert parsed.type == kind
        return parsed

    async def microphone(self):
        while True:
            piece, self.to_say = self.to_say[:4800], self.to_say[4800:]
            await self.sdk.input_audio_buffer.append(audio=b64(piece.ljust(4800, b"\0")))
            await asyncio.sleep(0.1)


@asynccontextmanager
async def connect(server, session, **query):
    base_url = f"{server.url.replace('http', 'ws', 1)}/v1"
    async with (
        AsyncOpenAI(api_key="unused", base_url=f"{server.url}/v1", websocket_base_url=base_url) as sdk,
        sdk.realtime.connect(model="gpt-realtime", extra_query=query) as connection,
    ):
        await connection.session.update(session={"type": "realtime"} | session)
        yield Client(connection)


def question(name):
    return pcm(read_audio(DATA / "questions" / f"{name}.flac", 24_000))


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def server():
    with serve("--engine", "cascade") as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def transcribe():
    recogniser = Recogniser.load("openai/whisper-base", "en", 2)

    def transcribe(data):
        return recogniser.transcribe(soxr.resample(np.frombuffer(data, "<i2") / np.float32(2**15), 24_000, 16_000))

    return transcribe


async def test_the_sdk_interrupts_a_story_with_a_question_and_hears_the_answer(server, transcribe):
    session = {"instructions": "Do as you are asked."} | audio_input(transcription={})
    async with connect(server, session, seed="0") as client:
        speaking = asyncio.create_task(client.microphone())
        await client.sdk.conversation.item.create(item=message("Tell me a long story about the moon."))
        await client.sdk.response.create(response={"max_output_tokens": 20})
        story = await client.until("response.output_audio.delta")
        client.to_say = question("italy")
        await client.until("input_audio_buffer.speech_started")
        await client.sdk.conversation.item.truncate(item_id=story.item_id, content_index=0, audio_end_ms=500)
        assert (await client.until("response.done")).response.status_details.reason == "turn_detected"
        assert (await client.until("response.done")).response.status == "completed"
        await client.sdk.conversation.item.retrieve(item_id=story.item_id)
        kept = (await client.until("conversation.item.retrieved")).item.content[0].transcript
        speaking.cancel()
    cut, answer = client.responses
    assert words_of(cut).startswith(kept)
    assert len(kept.split()) <= 4 < len(words_of(cut).split())
    assert "capital of italy" in " ".join(client.transcripts).lower()
    assert "rome" in transcribe(client.sound(answer)).lower()


@asynccontextmanager
async def checking_proxy(server):
    """Yields its address, and a list that gets the events of each connection."""
    connections = []

    async def relay(client):
        connections.append(events := [])
        url, headers = server.url.replace("http", "ws", 1) + client.request.path, client.request.headers

        async def forward(source, target, kept):
            with suppress(websockets.ConnectionClosed):
                async for text in source:
                    kept.append(text)
                    await target.send(text)
            await target.close()

        given = {"additional_headers": {"Authorization": headers["Authorization"]}, "proxy": None, "max_size": None}
        async with websockets.connect(url, user_agent_header=headers.get("User-Agent"), **given) as upstream:
            await asyncio.gather(forward(client, upstream, []), forward(upstream, client, events))

    async with websockets.serve(relay, "127.0.0.1", 0, max_size=None) as proxy:
        yield f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}", connections


async def run(program, *arguments):
    """Returns what it printed."""
    start = ["node"] if program.endswith(".js") else [sys.executable, "-c", CONFINED]
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    variables = environment({"OPENAI_AGENTS_DISABLE_TRACING": "1"})
    process = await asyncio.create_subprocess_exec(*start, program, *arguments, cwd=ROOT, env=variables, **pipes)
    try:
        printed, complaints = await asyncio.wait_for(process.communicate(), 180)
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    assert (process.returncode, b"ERROR" in complaints) == (0, False), complaints.decode()
    return printed.decode().lower()


def checked(connections, record):
    (events,) = connections
    for text in events:
        record.add(text)
    return record


@pytest.mark.parametrize(
    ("program", "protocol"),
    [
        ("openai_live.py", "live"),
        ("openai_agents.py", "realtime"),
        ("openai_agents.js", "realtime"),
        ("livekit_agents.py", "realtime"),
        ("livekit_agents.py", "live"),
        ("pipecat_live.py", "live"),
    ],
)
async def test_a_client_holds_a_spoken_exchange(server, transcribe, tmp_path, program, protocol):
    asked, answer = tmp_path / "question", tmp_path / "answer"
    asked.write_bytes(question("italy"))
    async with checking_proxy(server) as (address, connections):
        printed = await run(f"tests/clients/programs/{program}", address, asked, answer, protocol)
    assert checked(connections, LiveRecord() if protocol == "live" else Record()).errors == []
    assert "what is the capital of italy" in printed
    assert "rome" in printed
    assert "rome" in transcribe(answer.read_bytes()).lower()


async def test_the_sdk_has_a_text_spoken_and_the_speech_transcribed(server):
    async with AsyncOpenAI(api_key="unused", base_url=f"{server.url}/v1") as sdk:
        speech = await sdk.audio.speech.create(model="tts-1", voice="alloy", input="The garden is full of flowers.")
        file = "speech.mp3", io.BytesIO(speech.content)
        heard = await sdk.audio.transcriptions.create(model="whisper-1", file=file)
    assert "garden is full of flowers" in heard.text.lower()


async def test_the_pipecat_example_gets_a_spoken_answer(server, transcribe, tmp_path):
    asked, answer = tmp_path / "question.wav", tmp_path / "answer.wav"
    soundfile.write(asked, read_audio(DATA / "questions/england.flac"), 16_000)
    async with checking_proxy(server) as (address, connections):
        url = f"{address.replace('http', 'ws', 1)}/v1/realtime"
        printed = await run("examples/pipecat_call.py", url, asked, answer)
    assert checked(connections, Record()).errors == []
    assert "user: what is the capital of england" in printed
    assert "london" in transcribe(soundfile.read(answer, dtype="int16")[0].tobytes()).lower()


async def test_the_sdk_runs_a_function_for_a_spoken_question_and_hears_its_result(transcribe):
    with (
        scripted_chat({"italy": ("weather", {"city": "Rome"})}) as (url, requests),
        serve("--engine", "cascade", "--llm-url", url) as server,
    ):
        async with connect(server, {"tools": [WEATHER]} | audio_input(turn_detection=None)) as client:
            await client.sdk.input_audio_buffer.append(audio=b64(question("italy")))
            await client.sdk.input_audio_buffer.commit()
            await client.sdk.response.create()
            (call,) = (await client.until("response.done")).response.output
            assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "weather", {"city": "Rome"})
            result = {"type": "function_call_output", "call_id": call.call_id, "output": "It is raining in Rome."}
            await client.sdk.conversation.item.create(item=result)
            await client.sdk.response.create()
            await client.until("response.done")
    assert client.warnings == []
    assert "raining" in transcribe(client.sound(client.responses[1])).lower()
    asked, answered = requests[-1]["messages"][-2:]
    assert asked["tool_calls"][0]["id"] == answered["tool_call_id"]
    assert requests[-1]["tools"][0]["function"]["parameters"] == WEATHER["parameters"]


async def test_the_sdk_holds_manual_and_detected_turns_with_minicpmo():
    picture = b64((VECTORS / "inputs/small.png").read_bytes())
    with serve(*TINY_FLAGS, "--random-weights", "--max-calls", 1) as server:
        async with connect(server, audio_input(turn_detection=None), seed="0", force_listen_count="0") as client:
            image = {"type": "input_image", "image_url": f"data:image/png;base64,{picture}"}
            await client.sdk.conversation.item.create(item=message("") | {"content": [image]})
            await client.sdk.input_audio_buffer.append(audio=b64(question("italy")))
            await client.sdk.input_audio_buffer.commit()
            await client.sdk.response.create()
            asked = (await client.until("response.done")).response
            await client.sdk.session.update(
                session={"type": "realtime"} | audio_input(turn_detection={"type": "server_vad"})
            )
            speaking = asyncio.create_task(client.microphone())
            await client.until("response.output_audio_transcript.delta")
            await client.sdk.response.cancel()
            unasked = (await client.until("response.done")).response
            speaking.cancel()
    assert (asked.status, unasked.status, client.warnings) == ("completed", "cancelled", [])
    assert set(words_of(client.responses[0]).split()) == {"bla"}
    assert asked.usage.input_token_details.image_tokens > 0
