"""Whole calls on the CPU engine in simulated time, in which every word is unique and can be traced.

A spoken word is a tone, whose pitch is its number. The chat model numbers its own words, and keeps its requests.
"""

import asyncio
import json
import math
import re
import tempfile
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from duplex_bench.client.events import Parser
from duplex_bench.client.history import CallHistory
from duplex_model.cascade.engine import CascadeEngine
from duplex_model.cascade.llm import ChatError
from duplex_model.engine import ToolCall
from duplex_model.speech.partial_transcript import PartialTranscript, words_of
from duplex_server.protocols.openai.protocol import OpenAIProtocol
from duplex_server.protocols.openbmb.protocol import OpenBMBProtocol
from duplex_server.recording.export import Timeline
from duplex_server.recording.reader import Recording
from duplex_server.turn_taking.audio_input import AudioModels
from tests.model.cascade.stand_ins import StandInChat, stand_in_engine
from tests.server.in_process import InProcess, SpeechModels
from tests.server.phone import Wire
from tests.server.protocols.openai.record import Record, audio_input, b64, message, pcm

TOOLS = [{"type": "function", "name": "look"}, {"type": "function", "name": "book"}]
WORD = re.compile(r"\b(?:spoken|typed|rule|result|reply|call)\d+[a-z]?\b")


def tone(number, seconds=0.5, rate=16_000):
    """The word `spoken{number}`."""
    return (0.3 * np.sin(2 * np.pi * (250 + 62.5 * number) * np.arange(round(seconds * rate)) / rate)).astype("f4")


def loud(frame):
    return float(frame.std() > 0.05)


def transcribe(samples, language=None):
    frames = samples[: len(samples) // 512 * 512].reshape(-1, 512)
    pitches = np.abs(np.fft.rfft(frames)).argmax(axis=1) * (frames.std(axis=1) > 0.15)
    runs = [pitch for pitch, run in groupby(pitches.tolist()) if pitch and len(list(run)) >= 4]
    return " ".join(f"spoken{(pitch - 8) // 2}{'' if language is None else f'-{language}'}" for pitch in runs)


class Recogniser:
    """For the server, to which all speech over a reply is an interruption."""

    transcribe = staticmethod(transcribe)

    def transcribe_partial(self, samples, language):
        words = words_of([("Wait, stop.", 0.9)])
        return PartialTranscript(words, words[:1])


class Model(StandInChat):
    """`plan` says what its next replies do, until one has been heard of: speak, call, speak_and_call, fail or break."""

    def __init__(self):
        super().__init__("", 0.02)
        self.plan, self.delay_s, self.options, self.hit_limit = "speak", 0.1, [], False

    def open(self):
        return self

    async def prepare(self, messages, tools=()):
        pass

    async def reply(self, messages, options):
        self.requests.append(list(messages))
        self.options.append(options)
        number, plan = len(self.requests), self.plan
        if "call" in plan and (not options.tools or messages[-1].role == "tool"):
            plan = "speak"
        await asyncio.sleep(self.delay_s)
        words = [f" reply{number}{letter}{'.' * (letter in 'cf')}" for letter in "abcdef"]
        for word in words[: {"call": 0, "fail": 0, "break": 4}.get(plan, 6)][: options.max_tokens]:
            yield word
        self.hit_limit = options.max_tokens < 6
        if plan in ("fail", "break"):
            raise ChatError("The chat server answered with HTTP 503.")
        for tool, letter in zip(options.tools if "call" in plan else (), "ab", strict=False):
            yield ToolCall(f"id{number}{letter}", tool.name, json.dumps({"q": f"call{number}{letter}"}))

    def close(self):
        return asyncio.ensure_future(asyncio.sleep(0))


class Server:
    def __init__(self, folder, window_tokens):
        self.model = Model()
        self.model.window_tokens = window_tokens
        parts = replace(stand_in_engine()[0]._parts, chat=self.model, activity=lambda: loud, transcribe=transcribe)
        self.engine = CascadeEngine(parts, 2, embedded=False, details={})
        self.models = SpeechModels(Recogniser(), audio=AudioModels(lambda: loud))
        self.in_process = InProcess(self.engine, self.models, data_dir=Path(folder), record=True)
        self.sessions = self.in_process.sessions

    def recorded(self):
        """The lines of the recording's transcript, once the call has ended, with only what was heard of a reply."""
        store = self.in_process.context.recordings
        (name,) = store._recorders
        store._write(name)
        lines = Timeline(Recording(store.root / name)).transcript().splitlines()[1:]
        return [re.sub(r'(?<=Assistant: ).*\[cut off after "(.*)"\]', r"\1", line[10:]) for line in lines]


class Client(Record):
    """A client of OpenAI's protocol, which keeps its list of items as the events say."""

    def __init__(self, server):
        super().__init__()
        self.server, self.model, self.wire = server, server.model, Wire(self.add, 0.01)
        self.items = []

    def add(self, text):
        event = super().add(text)
        if event["type"] == "conversation.item.added":
            previous = event["previous_item_id"]
            self.items.insert(self.items.index(previous) + 1 if previous else 0, event["item"]["id"])
        elif event["type"] == "conversation.item.deleted":
            self.items.remove(event["item_id"])

    def send(self, kind, **fields):
        self.wire.put(json.dumps({"type": kind} | fields))

    def write(self, text, role="user", after=None, **fields):
        self.send("conversation.item.create", item=message(text, role, **fields), previous_item_id=after)

    def answer(self, call_id, output):
        self.send(
            "conversation.item.create", item={"type": "function_call_output", "call_id": call_id, "output": output}
        )

    async def play(self, samples):
        for start in range(0, len(samples), 2400):
            self.send("input_audio_buffer.append", audio=b64(pcm(samples[start : start + 2400])))
            await asyncio.sleep(0.1)

    async def say(self, number, then_s=0.0):
        await self.play(np.pad(tone(number, rate=24_000), (0, round(24_000 * then_s))))

    async def ask(self, **response):
        """Returns the model's request, without the system prompt."""
        self.send("response.create", response=response)
        await asyncio.sleep(9)
        return self.model.requests[-1][1:]

    @property
    def calls(self):
        return [event["call_id"] for event in self.of("response.function_call_arguments.done")]

    async def retrieve(self):
        earlier = len(self.of("conversation.item.retrieved"))
        for item_id in self.items:
            self.send("conversation.item.retrieve", item_id=item_id)
        await asyncio.sleep(0.1)
        return [event["item"] for event in self.of("conversation.item.retrieved")[earlier:]]

    async def texts(self):
        return [text_of(item) for item in await self.retrieve()]


class NativeClient:
    """A client of the native protocol, with the Python client's own list of messages. It resumes after a cut."""

    def __init__(self, server):
        self.server, self.model = server, server.model
        self.history, self.events, self.tasks = CallHistory(()), [], []
        self._parser, self._sent, self._last_seq = Parser({}), [], 0
        self.wire = Wire(self._on_message, 0.01)
        self.tasks.append(asyncio.create_task(server.sessions.connect(self.wire, OpenBMBProtocol({"mode": "audio"}))))

    def of(self, kind):
        return [event for event in self.events if event["type"] == kind]

    @property
    def warnings(self):
        return [event["code"] for event in self.of("session.warning")]

    @property
    def texts(self):
        return [each["content"] for each in self.history.messages()]

    def send(self, kind, **fields):
        self._sent.append(json.dumps({"type": kind, "seq": len(self._sent) + 1} | fields))
        self.wire.put(self._sent[-1])

    def type(self, text):
        self.history.add_text(text)
        self.send("input.standalone", contents=[{"kind": "text", "text": text}])

    async def play(self, samples):
        for start in range(0, len(samples), 1600):
            self.send("input.append", input={"audio": b64(samples[start : start + 1600].astype("<f4").tobytes())})
            self.wire.put(json.dumps({"type": "session.ack", "seq": self._last_seq}))
            await asyncio.sleep(0.1)

    async def reconnect(self):
        token = [event["resume_token"] for event in self.events if "resume_token" in event][-1]
        self.wire.reset()
        wire = Wire(lambda message: self._on_message(message, wire), 0.01)
        self.tasks.append(asyncio.create_task(self.server.sessions.resume(wire, OpenBMBProtocol({"resume": "1"}))))
        where = {"session_id": self.of("session.created")[0]["session_id"], "last_seq": self._last_seq}
        wire.put(json.dumps({"type": "session.resume", "resume_token": token} | where))
        await asyncio.sleep(0.03)

    def _on_message(self, text, wire=None):
        event = json.loads(text)
        if event["type"] == "session.resumed":
            self.wire = wire
            for again in self._sent[max(1, event["last_seq"]) :]:
                wire.put(again)
        elif event["type"] == "session.ack" or event.get("seq", math.inf) <= self._last_seq:
            return
        self._last_seq = event.get("seq", self._last_seq)
        self.events.append(event)
        for each in self._parser.message(event):
            self.history.on_event(each)


def text_of(item):
    parts = [part.get("text") or part.get("transcript") or "" for part in item.get("content", ())]
    return " ".join([*parts, item.get("arguments", ""), item.get("output", "")]).strip()


@asynccontextmanager
async def serve(window_tokens=1000):
    with tempfile.TemporaryDirectory() as folder:
        yield Server(folder, window_tokens)


@asynccontextmanager
async def openai_call(*, manual=False, window_tokens=1000, language=None, **session):
    """Afterwards, the client's `recorded` has the recording's transcript."""
    async with serve(window_tokens) as server:
        client = Client(server)
        serving = asyncio.create_task(server.sessions.connect(client.wire, OpenAIProtocol({"model": "any"})))
        heard = audio_input(transcription={"language": language}, **{"turn_detection": None} if manual else {})
        client.send("session.update", session={"instructions": "Be brief.", "tools": TOOLS} | heard | session)
        await asyncio.sleep(0.1)
        yield client
        assert not serving.done()
        client.wire.reset()
        await serving
        client.recorded = server.recorded() if server.in_process.context.recordings._recorders else []


@asynccontextmanager
async def native_call(*, window_tokens=1000, **config):
    async with serve(window_tokens) as server:
        client = NativeClient(server)
        extensions = {"transcripts": True, "playback": True, "resume": True}
        payload = {"system_prompt": "Be brief.", "tools": TOOLS, "extensions": extensions, "config": config}
        client.send("session.init", payload=payload)
        await asyncio.sleep(0.1)
        yield client
        assert not client.tasks[0].done()
        client.send("session.close")
        await asyncio.gather(*client.tasks)
        client.recorded = server.recorded()
