"""The booking example: its own two files, the real recogniser and voice, and a chat server that follows a script."""

import asyncio
import base64
import json
import re
import subprocess
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import soxr
import websockets

from duplex_model.cascade.tts.normalisation import spoken_form
from duplex_model.cascade.tts.synthesis import Synthesiser
from duplex_model.speech.recognition import Recogniser
from tests.server.protocols.openai.record import Record, b64, pcm, words_of
from tests.serving import ROOT, environment, serve

EXAMPLE = ROOT / "examples/booking"
SECRET = {"DUPLEX_WEBHOOK_SECRET": "a secret of both"}
BOOKING = {"day": "Friday", "time": "seven", "guests": 4}


class ChatServer(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(json.dumps({"data": [{"id": "mock"}]}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        last = (request.get("messages") or [{}])[-1]
        delta, words = {"content": last.get("content") if last.get("role") == "tool" else "Yes."}, str(last).lower()
        for cue, name, arguments in (("friday", "book_table", BOOKING), ("bye", "hang_up", {})):
            if last.get("role") == "user" and cue in words:
                function = {"name": name, "arguments": json.dumps(arguments)}
                delta = {"tool_calls": [{"index": 0, "id": name, "type": "function", "function": function}]}
        chunk = {"choices": [{"delta": delta, "finish_reason": "stop"}]}
        self.answer(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")

    def answer(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body.encode())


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


async def test_a_caller_is_greeted_books_hears_the_code_and_is_hung_up_on_after_the_goodbye(tmp_path):
    voice, recogniser = Synthesiser.load("en_US-ljspeech-medium", 1), Recogniser.load("openai/whisper-base", "en", 1)
    lines = [pcm(voice.speak(text)) for text in ("A table for four on Friday at seven.", "That is all, goodbye.")]
    with ExitStack() as stack:
        chat = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), ChatServer))
        threading.Thread(target=chat.serve_forever, daemon=True).start()
        stack.callback(chat.shutdown)
        command = [sys.executable, EXAMPLE / "backend.py", "0"]
        backend = stack.enter_context(subprocess.Popen(command, env=environment(SECRET), stdout=-1, text=True))  # noqa: ASYNC220
        stack.callback(backend.kill)
        agents = (EXAMPLE / "agents.toml").read_text()
        (file := tmp_path / "agents.toml").write_text(
            agents.replace("http://127.0.0.1:8001", backend.stdout.readline().split()[-1])
        )
        flags = "--engine", "cascade", "--llm-url", f"http://127.0.0.1:{chat.server_port}/v1", "--agents", file
        with serve(*flags, env=SECRET) as server:
            record, close_code, unplayed_s = await call(server.realtime_url("model=booking"), lines)
            assert "webhook" not in server.log()
        backend.terminate()
        printed = backend.stdout.read()

    greeting, confirmation, goodbye = record.responses
    code, booking = re.match(r"Booked (\d{4}): (.*)", printed).groups()
    assert json.loads(booking) == BOOKING
    assert words_of(greeting).startswith("Good evening, this is the Blue Door.")
    assert re.findall(r"\w+", spoken_form(words_of(confirmation)))[-4:] == list(code)
    sound = np.frombuffer(record.sound(confirmation), "<i2") / np.float32(2**15)
    assert "confirmation code" in recogniser.transcribe(soxr.resample(sound, 24_000, 16_000)).lower()
    assert (words_of(goodbye), record.errors, close_code) == ("Thank you for calling. Goodbye.", [], 1000)
    assert unplayed_s <= 0
    assert printed.count(" has ended.") == 1
    assert re.search(rf"(?s)assistant: Good evening.*user: .*Friday.*{code}.*user: .*bye.*assistant: Thank", printed)
    assert not re.search("take table bookings|book_table|hang_up", json.dumps(record.events))
