"""Runs a scripted client against the server in simulated time, and returns a trace of what the server sent.

Nothing here depends on the CPU. Speech is a triangle wave whose level stands for its words, the voice detector is an
energy threshold, and echo cancellation is off.
"""

import asyncio
import base64
import hashlib
import json
import re
import struct
import zlib
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from duplex_model.cascade.engine import CascadeEngine
from duplex_model.cascade.tts.synthesis import SpokenPiece
from duplex_model.speech.partial_transcript import PartialTranscript, words_of
from duplex_server.app import create_app
from duplex_server.auth.access import Access
from duplex_server.errors import Cause
from duplex_server.turn_taking.audio_input import AudioModels
from tests.model.cascade.stand_ins import stand_in_engine
from tests.server.in_process import InProcess, SpeechModels

LEVELS = {"mm-hmm": 0.125, "hello there": 0.25, "wait stop": 0.375, "two": 0.5, "": 0.625}
STORY = "You said {}, so we count a little, then some more, and rest."
RECOGNITION_S = 0.107
PACKET_S = 0.04
PACKET_INTERVAL_S = 0.040013  # the client's clock drifts, so that no packet ties with one of the server's timers

_RANDOM_ID = re.compile(r"\b([a-z]+_)?[0-9a-f]{16}(?:[0-9a-f]{4})?(?![0-9a-f])")
_HEADER = struct.Struct("<BBHI")


def start_server(engine, recogniser, options):
    """The harness's only contact with the server's internals. `engine` is None for a server that is still loading."""
    models = SpeechModels(recogniser, RECOGNITION_S, AudioModels(lambda: detect_voice))
    server = InProcess(engine, models, **options)

    async def drain(within_s):
        server._options = replace(server._options, drain_seconds=within_s)
        await server.drain()

    app = create_app(server.sessions, Access(server.context.options))
    return SimpleNamespace(app=app, drain=drain, stop=lambda: server.end_calls(Cause.SHUTDOWN))


def detect_voice(frame):
    return float(np.abs(frame).mean() > 0.02)


def words_in(samples, language=None):
    peak = np.abs(samples).max(initial=0)
    return min(LEVELS, key=lambda words: abs(LEVELS[words] - peak)) if peak > 0.05 else ""


class LevelRecogniser:
    def transcribe_partial(self, samples, language):
        words = words_of([(words_in(samples), 0.9)])
        return PartialTranscript(words, words[:1])

    def transcribe(self, samples, language):
        return words_in(samples)


def cpu_engine(max_calls=2):
    """The real CPU engine on stand-in models. It speaks each word for 0.3 s, at a level that depends on the word."""

    def speak(text):
        levels = [(1 + zlib.crc32(word.encode()) % 15) / 32 for word in text.split()]
        yield SpokenPiece(text, np.repeat(np.array(levels, np.float32), 7200))

    engine, _, _ = stand_in_engine(STORY, word_s=0.0217)
    parts = replace(engine._parts, activity=lambda: detect_voice, transcribe=words_in, speak=speak)
    return CascadeEngine(parts, max_calls, embedded=False, details={})


def speech(words, seconds, rate=16_000):
    """PCM16 samples of a 250 Hz triangle wave. `words` is None for silence."""
    period = rate // 250
    wave = np.abs(4 * (np.arange(round(seconds * rate)) % period) - 2 * period) - period
    return (wave * round(2**15 * LEVELS.get(words, 0)) // period).astype("<i2")


def b64(data):
    return base64.b64encode(bytes(data)).decode()


class Scene:
    """One server, its clients and their trace."""

    def __init__(self, data_dir):
        self.lines, self.clients = [], []
        self._data_dir = data_dir
        self._ids, self._id_counts, self._previous = {}, Counter(), {}

    def serve(self, engine, *, recognises=True, **options):
        recogniser = LevelRecogniser() if recognises else None
        self.server = start_server(engine, recogniser, {"data_dir": self._data_dir, **options})

    async def connect(self, query, **options):
        self.clients.append(client := Client(self, len(self.clients) + 1, query, **options))
        await asyncio.sleep(0.0031)
        return client

    async def finish(self):
        await asyncio.sleep(0.01)
        for client in self.clients:
            client.disconnect()
        await asyncio.gather(*(client.task for client in self.clients))
        return self.lines

    def log(self, client, direction, value):
        """A line is the time in ms, the connection's number, `>` for the client or `<` for the server, and a value."""
        text = value if isinstance(value, str) else json.dumps(self._shortened(value), separators=(",", ":"))
        text = _RANDOM_ID.sub(lambda match: self._label(match[0], match[1] or "id_"), text)
        for token in re.findall(r'"resume_token": ?"([\w-]{32})"', text):
            text = text.replace(token, self._label(token, "token_"))
        text = text if direction == "<" or len(text) <= 200 else f"{text[:200]}..."
        self.lines.append(f"{1000 * asyncio.get_running_loop().time():.1f} {client.number}{direction} {text}")

    def _label(self, value, kind):
        if value not in self._ids:
            self._id_counts[kind] += 1
            self._ids[value] = f"{kind}#{self._id_counts[kind]}"
        return self._ids[value]

    def _shortened(self, event):
        """Sorts the fields. An object that equals the last one of its name becomes "=", which keeps traces small."""
        event = json.loads(json.dumps(event, sort_keys=True))
        for name, value in event.items():
            if isinstance(value, dict):
                text, before = json.dumps(value), self._previous.get(name)
                event[name], self._previous[name] = "=" if text == before else value, text
        return {"type": event["type"]} | event


class Client:
    """A WebSocket client, connected to the ASGI app without a network. Its timing never depends on the server.

    `encode_audio` turns one packet of PCM16 samples at `rate` into a message. With `exact=False`, the server's audio
    has been through a floating-point filter, so the trace keeps its median level in place of a hash.
    """

    def __init__(self, scene, number, query, *, subprotocols=(), headers=None, exact=True):
        self.number, self.events, self.last_seq = number, [], 0
        self.rate, self.encode_audio, self.exact = 16_000, None, exact
        self.offline = False  # the network loses everything, and neither end notices
        self._scene, self._inbox, self._connected = scene, asyncio.Queue(), True
        scope = {
            "type": "websocket",
            "path": "/v1/realtime",
            "query_string": query.encode(),
            "headers": [(name.encode(), value.encode()) for name, value in (headers or {}).items()],
            "subprotocols": list(subprotocols),
        }
        scene.log(self, ">", f"connect {query[:100]} {' '.join(subprotocols)}".strip())
        self._inbox.put_nowait({"type": "websocket.connect"})
        self.task = asyncio.create_task(scene.server.app(scope, self._inbox.get, self._on_server_message))

    async def send(self, message, *, wait_s=0.0053):
        """`message` is an event, or a text or binary frame as it is."""
        message = json.dumps(message) if isinstance(message, dict) else message
        self._scene.log(
            self, ">", ascii(message)[1:-1] if isinstance(message, str) else f"binary {message[:12].hex('.')}"
        )
        self._transmit(message)
        await asyncio.sleep(wait_s)

    async def say(self, words, seconds):
        """In real time. `words` is None for silence."""
        self._scene.log(self, ">", f"audio {words!r} for {seconds} s")
        for packet in speech(words, seconds, self.rate).reshape(-1, round(self.rate * PACKET_S)):
            await asyncio.sleep(PACKET_INTERVAL_S)
            message = self.encode_audio(packet)
            self._transmit(json.dumps(message) if isinstance(message, dict) else message)
        await asyncio.sleep(0.0007)

    async def silence(self, seconds):
        await self.say(None, seconds)

    def disconnect(self):
        if self._connected:
            self._connected = False
            self._scene.log(self, ">", "disconnect")
            self._inbox.put_nowait({"type": "websocket.disconnect", "code": 1006})

    def latest(self, kind):
        return next(event for event in reversed(self.events) if event["type"] == kind)

    def _transmit(self, message):
        if not self.offline:
            self._inbox.put_nowait(
                {"type": "websocket.receive", "text" if isinstance(message, str) else "bytes": message}
            )

    async def _on_server_message(self, message):
        if not self._connected:
            raise OSError("The client has disconnected.")
        if message["type"] == "websocket.accept":
            shown = f"accept {message.get('subprotocol')}"
        elif message["type"] == "websocket.close":
            shown, self._connected = f"close {message['code']}", False
            self._inbox.put_nowait({"type": "websocket.disconnect", "code": message["code"]})
        elif message.get("text") is None:
            shown = self._on_binary(message["bytes"])
        else:
            shown = self._on_event(json.loads(message["text"]))
        self._scene.log(self, "<", shown)

    def _on_binary(self, frame):
        (kind, flags, reply, seq), body = _HEADER.unpack_from(frame), frame[_HEADER.size :]
        self.last_seq = self.last_seq if self.offline else seq
        audio = f"{_opus_ms(body):g} ms" if kind == 2 else self._summary(body)
        return f"binary kind={kind} flags={flags} reply={reply} seq={seq} {audio}"

    def _on_event(self, event):
        if not self.offline:
            self.events.append(event)
            self.last_seq = self.last_seq if event["type"] == "session.ack" else event.get("seq", self.last_seq)
        shown = dict(event)
        for name in ("delta",) if event["type"] == "response.output_audio.delta" else event.keys() & {"audio"}:
            shown[name] = self._summary(base64.b64decode(event[name], validate=True))
        if "server_send_ts" in event:
            shown["server_send_ts"] = type(event["server_send_ts"]).__name__
        if "metrics" in event:
            metrics = event["metrics"].items()
            shown["metrics"] = {
                name: type(value).__name__ if name.endswith("_ms") else value for name, value in metrics
            }
        if "pid" in event.get("engine", {}).get("details", {}):
            shown["engine"] = event["engine"] | {"details": event["engine"]["details"] | {"pid": "int"}}
        return shown

    def _summary(self, audio):
        level = f"median {sorted(audio[1::2])[len(audio) // 4]}"
        return f"{len(audio)} bytes, {hashlib.sha256(audio).hexdigest()[:8] if self.exact else level}"


def _opus_ms(packet):
    """A packet's duration, from its table of contents (RFC 6716, section 3.1)."""
    config, code = packet[0] >> 3, packet[0] & 3
    sizes = (10, 20, 40, 60) if config < 12 else (10, 20, 10, 20) if config < 16 else (2.5, 5, 10, 20)
    return sizes[config % 4] * (packet[1] & 63 if code == 3 else 2 if code else 1)
