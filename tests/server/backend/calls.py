"""Calls in simulated time that have a backend: a token, an agent or a sideband. Words are as in the history's tests."""

import asyncio
import json
from contextlib import asynccontextmanager

import numpy as np

from duplex_server.agents.catalogue import Agents
from duplex_server.agents.file import Agent
from duplex_server.auth.keys import ANYONE
from duplex_server.protocols.live.protocol import LiveProtocol
from duplex_server.protocols.openai.protocol import OpenAIProtocol
from duplex_server.protocols.openai.session import preset_of
from duplex_server.protocols.openbmb.protocol import OpenBMBProtocol
from duplex_server.session.manager import Attach
from tests.server.client import b64 as floats
from tests.server.history import calls
from tests.server.history.calls import Client, tone
from tests.server.phone import Wire
from tests.server.protocols.live.record import LiveRecord
from tests.server.protocols.openai.record import b64, pcm

SECRET = "The password is swordfish."
PROTOCOLS = ["openbmb", "openai", "live"]


def claims(session=None, *, lock=False, agent="", metadata=None):
    return json.dumps({"session": session or {}, "lock": lock, "agent": agent, "metadata": metadata or {}}).encode()


class Peer:
    """What the three kinds of caller share."""

    rate = 24_000

    def send(self, kind, **fields):
        self.wire.put(json.dumps({"type": kind} | fields))

    async def play(self, samples):
        for start in range(0, len(samples), self.rate // 10):
            self.append(samples[start : start + self.rate // 10])
            await asyncio.sleep(0.1)

    async def say(self, number, then_s=0.0):
        await self.play(np.pad(tone(number, rate=self.rate), (0, round(self.rate * then_s))))

    async def stay(self, seconds):
        await self.play(np.zeros(round(self.rate * seconds), np.float32))

    @property
    def seen(self):
        return json.dumps(self.events)


class Realtime(Peer, Client):
    protocol = OpenAIProtocol

    def append(self, samples):
        self.send("input_audio_buffer.append", audio=b64(pcm(samples)))

    def start(self, prompt=None, tools=None):
        self.send("session.update", session={"instructions": prompt, "tools": tools})

    @property
    def said(self):
        return "".join(event["delta"] for event in self.of("response.output_audio_transcript.delta"))


class Live(Peer, LiveRecord):
    protocol = LiveProtocol

    def __init__(self, server):
        super().__init__()
        self.wire = Wire(self.add, 0.01)

    def append(self, samples):
        self.send("session.input_audio.append", audio=b64(pcm(samples)))

    def start(self, prompt=None, tools=None, **session):
        delegation = {"delegation": {"type": "responses", "responses": {"model": "m", "tools": tools}}} if tools else {}
        self.send("session.start", session={"model": "any", "instructions": prompt} | delegation | session)

    @property
    def said(self):
        return self.words("output")


class Native(Peer):
    rate = 16_000

    def __init__(self, server):
        self.events = []
        self.wire = Wire(lambda text: self.events.append(json.loads(text)), 0.01)

    @staticmethod
    def protocol(query):
        return OpenBMBProtocol({"mode": "audio"} | query)

    def of(self, kind):
        return [event for event in self.events if event["type"] == kind]

    def append(self, samples):
        self.send("input.append", input={"audio": floats(samples)})

    def start(self, prompt=None, tools=None, **payload):
        self.send(
            "session.init",
            payload={"system_prompt": prompt, "tools": tools, "extensions": {"playback": True}} | payload,
        )

    @property
    def warnings(self):
        return [event["code"] for event in self.of("session.warning")]

    @property
    def said(self):
        return "".join(event.get("text", "") for event in self.of("response.output.delta"))


class Tools:
    """Stands in for the operator's HTTP server."""

    def __init__(self):
        self.requests, self.delay_s, self.answer = [], 0.2, b"result1"

    async def post(self, url, message_id, body, timeout_s, most_bytes=0):
        self.requests.append((url, json.loads(body)))
        await asyncio.sleep(self.delay_s)
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer


class Site:
    def __init__(self, server, agents):
        self.server, self.model, self.sessions = server, server.model, server.sessions
        self.coordinator, self.tools, self.tasks = server.in_process.coordinator, Tools(), []
        context = self.sessions.context
        context.agents = Agents({name: Agent.model_validate(table) for name, table in agents.items()})
        context.agents_client = self.tools

    async def dial(self, kind, token=b"", owner=ANYONE, **query):
        caller = {"openbmb": Native, "openai": Realtime, "live": Live}[kind](self.server)
        preset = preset_of(token)
        self.sessions.context.agents.choose(preset, query.get("agent", ""), query.get("model", ""))
        caller.call = self._run(
            caller, self.sessions.connect(caller.wire, caller.protocol(query), owner, preset=preset)
        )
        await asyncio.sleep(0.05)
        caller.id = list(self.sessions._sessions)[-1]
        return caller

    async def call(self, kind, *arguments, **options):
        """One that has started."""
        caller = await self.dial(kind, *arguments, **options)
        caller.start()
        await caller.stay(0.2)
        return caller

    async def attach(self, caller, kind="openai", owner=ANYONE):
        backend = (Realtime if kind == "openai" else Live)(self.server)
        backend.call = self._run(backend, self.sessions.attach(backend.wire, Attach(caller.id, kind), owner))
        await asyncio.sleep(0.05)
        return backend

    async def transcript(self, caller, owner=""):
        return json.loads(await self.coordinator.transcript(owner, caller.id))

    @property
    def prompt(self):
        return self.model.requests[-1][0].text

    @property
    def tool_names(self):
        return [tool.name for tool in self.model.options[-1].tools]

    def _run(self, peer, work):
        self.tasks.append((peer, task := asyncio.create_task(work)))
        return task


@asynccontextmanager
async def site(**agents):
    async with calls.serve() as server:
        yield (opened := Site(server, agents))
        for peer, task in opened.tasks:
            peer.wire.reset()
            await asyncio.wait([task])
