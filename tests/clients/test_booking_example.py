"""The booking example: its own two files, the real recogniser and voice, and a chat server that follows a script."""

import asyncio
import base64
import json
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import soxr
import websockets

from duplex_model.cascade.tts.normalisation import spoken_form
from duplex_model.cascade.tts.synthesis import Synthesiser
from duplex_model.speech.recognition import Recogniser
from tests.clients.chat_server import scripted_chat
from tests.server.protocols.openai.record import Record, b64, pcm, words_of
from tests.server.protocols.telephone.line import AUTH_TOKEN, TwilioLine, ring, stream_url
from tests.serving import ROOT, environment, serve

EXAMPLE = ROOT / "examples/booking"
SECRETS = {"DUPLEX_WEBHOOK_SECRET": "a secret of both", "DUPLEX_TWILIO_AUTH_TOKEN": AUTH_TOKEN}
BOOKING = {"day": "Friday", "time": "seven", "guests": 4}


async def call(url, lines):
    """Says a line whenever it has heard a reply out. Returns the record, and how long the last reply had to play."""
    record, clock, to_say, heard_at = Record(), asyncio.get_running_loop().time, b"", 0.0

    async def microphone():
        nonlocal to_say
        for said in range(len(lines) + 1):
            while to_say or len(record.responses) <= said or clock() < heard_at + 0.5 or said == len(lines):
                piece, to_say = to_say[:4800].ljust(4800, b"\0"), to_say[4800:]
                await socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": b64(piece)}))
                await asyncio.sleep(0.1)
            to_say = lines[said]

    async with websockets.connect(url, proxy=None) as socket, asyncio.timeout(180):
        speaking = asyncio.create_task(microphone())
        async for text in socket:
            if (event := record.add(text))["type"] == "response.output_audio.delta":
                heard_at = max(heard_at, clock()) + len(base64.b64decode(event["delta"])) / 48_000
        speaking.cancel()
    return record, socket.close_code, heard_at - clock()


@pytest.fixture(scope="module")
def lines():
    voice = Synthesiser.load("en_US-ljspeech-medium", 1)
    return [voice.speak(text) for text in ("A table for four on Friday at seven.", "That is all, goodbye.")]


def transcribed(samples, rate):
    return Recogniser.load("openai/whisper-base", "en", 1).transcribe(soxr.resample(samples, rate, 16_000)).lower()


@contextmanager
def restaurant(folder):
    """Yields the server, and a list that gets the booked code at the end. Checks what the backend has printed."""
    with ExitStack() as stack:
        chat_url, _ = stack.enter_context(scripted_chat({"friday": ("book_table", BOOKING), "bye": ("hang_up", {})}))
        command = [sys.executable, EXAMPLE / "backend.py", "0"]
        backend = subprocess.Popen(command, env=environment(SECRETS), stdout=subprocess.PIPE, text=True)
        stack.callback(stack.enter_context(backend).kill)
        agents, address = (EXAMPLE / "agents.toml").read_text(), backend.stdout.readline().split()[-1]
        (folder / "agents.toml").write_text(agents.replace("http://127.0.0.1:8001", address))
        flags = "--llm-url", chat_url, "--agents", folder / "agents.toml"
        with serve("--engine", "cascade", *flags, env=SECRETS) as server:
            yield server, (codes := [])
        backend.terminate()
        printed = backend.stdout.read()
    code, booking = re.match(r"Booked (\d{4}): (.*)", printed).groups()
    assert (json.loads(booking), printed.count(" has ended.")) == (BOOKING, 1)
    assert re.search(rf"(?s)assistant: Good evening.*user: .*Friday.*{code}.*user: .*bye.*assistant: Thank", printed)
    codes.append(code)


async def test_a_caller_is_greeted_books_hears_the_code_and_is_hung_up_on_after_the_goodbye(lines, tmp_path):
    with restaurant(tmp_path) as (server, codes):
        record, close_code, unplayed_s = await call(server.realtime_url("model=booking"), list(map(pcm, lines)))
    greeting, confirmation, goodbye = record.responses
    assert words_of(greeting).startswith("Good evening, this is the Blue Door.")
    assert re.findall(r"\w+", spoken_form(words_of(confirmation)))[-4:] == list(codes[0])
    sound = np.frombuffer(record.sound(confirmation), "<i2") / np.float32(2**15)
    assert "confirmation code" in transcribed(sound, 24_000)
    assert (words_of(goodbye), record.errors, close_code) == ("Thank you for calling. Goodbye.", [], 1000)
    assert unplayed_s <= 0
    assert not re.search("take table bookings|book_table|hang_up", json.dumps(record.events))


async def test_a_telephone_caller_does_the_same_at_8_khz(lines, tmp_path):
    with restaurant(tmp_path) as (server, _):
        url = stream_url(await ring(server.url, "booking"))
        async with websockets.connect(url, proxy=None) as socket, asyncio.timeout(180):
            line = TwilioLine(socket.send)
            talking = asyncio.create_task(line.converse([soxr.resample(each, 24_000, 8000) for each in lines]))
            async for text in socket:
                line.receive(text)
            talking.cancel()
    assert (socket.close_code, line.unplayed_s) == (1000, 0)
    assert re.search("good evening.*confirmation code.*thank you for calling", transcribed(line.played, 8000))
