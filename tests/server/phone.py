"""A caller with a microphone, a loudspeaker and a network, on a real `Session`, in simulated time."""

import asyncio
import base64
import json
import struct
from collections import deque
from dataclasses import replace

import numpy as np
import soxr

from duplex_model.cascade.engine import CascadeEngine
from duplex_model.cascade.tts.synthesis import SpokenPiece
from duplex_model.resources import ASSETS
from duplex_model.speech.media import read_audio
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.protocols.openbmb.protocol import OpenBMBProtocol
from tests.model.cascade.stand_ins import SPOKEN_WORD_S, stand_in_engine
from tests.server.in_process import InProcess, audio_models

CHUNK = 640
STORY = "First we count a little, then we count some more, then we count again, and at last we rest."
QUESTION = read_audio(ASSETS / "check_question.wav")[-24_500:]  # 1.3 s of speech without a pause
VOICE = read_audio(ASSETS / "default_voice.wav", 24_000) / 2


def storyteller(voice=VOICE):
    """The CPU engine, which hears any speech as "speech" and tells `STORY` in a real voice. Returns its chat too."""
    engine, chat, _ = stand_in_engine(STORY)
    spoken = 0

    def speak(text):
        nonlocal spoken
        spoken += (samples := round(24_000 * SPOKEN_WORD_S * len(text.split())))
        yield SpokenPiece(text, voice.take(range(spoken - samples, spoken), mode="wrap"))

    parts = replace(
        engine._parts,
        activity=audio_models().new_detector,
        transcribe=lambda sound: "speech" * bool(sound.any()),
        speak=speak,
    )
    return CascadeEngine(parts, 2, embedded=False, details={}), chat


class Wire:
    """One connection, as the server sees it. While `dead` it loses everything, and neither end is told."""

    def __init__(self, on_message, latency_s):
        self._on_message, self._latency_s = on_message, latency_s
        self._up, self._in_flight = asyncio.Queue(), deque()
        self.dead = False
        self.close_code = None

    def _carry(self, deliver, message):
        if not self.dead:
            self._in_flight.append((deliver, message))  # in order, which timers that are due together are not
            asyncio.get_running_loop().call_later(self._latency_s, self._arrive)

    def _arrive(self):
        deliver, message = self._in_flight.popleft()
        if not self.dead:
            deliver(message)

    def put(self, message):
        self._carry(self._up.put_nowait, message)

    def reset(self):
        self.dead = True
        self._up.put_nowait(None)

    async def receive(self):
        if (message := await self._up.get()) is None:
            raise EndOfCallError(Cause.DISCONNECTED)
        return message

    async def send(self, message):
        self._carry(self._on_message, message)

    async def close(self, code):
        self.close_code = code


class Phone:
    """Sends its microphone every 40 ms. `echo` is a delay in seconds and a room's response."""

    def __init__(self, engine, models, *, echo=None, reports=True, latency_s=0.0, buffer_s=0.04, noise=3e-4):
        self.server = InProcess(engine, models)
        self.sessions = self.server.sessions
        self.echo, self.reports, self.latency_s, self.buffer_s = echo, reports, latency_s, buffer_s
        self.events, self.speech, self.said, self.tasks = [], [], [], []
        self.sent = self.last_seq = self.flushed = self.repeats = 0
        self.paused = False
        self.loudspeaker = np.zeros(24_000 * 2, np.float32)
        self._queue, self._gain, self._played, self._reply = deque(), 1.0, {}, 0
        self._microphone = np.zeros(0, np.float32)
        self._noise, self._noise_level = np.random.default_rng(0), noise
        self._ticks = 0

    async def dial(self, extensions=None, **config):
        self.wire = Wire(self._on_message, self.latency_s)
        self._run(self.sessions.connect(self.wire, OpenBMBProtocol({"mode": "audio"})))
        payload = {"system_prompt": "Be brief.", "config": config}
        self.send("session.init", payload=payload | ({} if extensions is None else {"extensions": extensions}))
        await asyncio.sleep(0.1 + 2 * self.latency_s)
        self.extensions = extensions or {}
        return self

    async def redial(self, **fields):
        """Returns what the new connection was told. It becomes the phone's own if the call was resumed."""
        told, created = [], self.of("session.created")[0]
        token = [event["resume_token"] for _, event in self.events if "resume_token" in event][-1]

        def on_resume_message(message):
            told.append(json.loads(message) if isinstance(message, str) else message)
            if told[0]["type"] == "session.resumed":
                self.wire = wire
                self._on_message(message)

        async def serve():
            adapter = OpenBMBProtocol({"resume": "1"})
            try:
                await self.sessions.resume(wire, adapter)
            except EndOfCallError as refusal:
                told.append({"type": "refused", "cause": refusal.cause})

        wire = Wire(on_resume_message, self.latency_s)
        self._run(serve())
        asked = {"session_id": created["session_id"], "resume_token": token, "last_seq": self.last_seq}
        wire.put(json.dumps({"type": "session.resume"} | asked | fields))
        await asyncio.sleep(0.01 + 2 * self.latency_s)
        return told

    async def hang_up(self):
        self.send("session.close")
        await asyncio.gather(*self.tasks)
        await asyncio.sleep(self.latency_s + 0.01)

    def send(self, kind, **fields):
        self.sent += kind != "session.ack"
        self.wire.put(json.dumps({"type": kind, "seq": self.sent} | fields))

    def type(self, text):
        self.send("input.standalone", contents=[{"kind": "text", "text": text}])

    def of(self, kind):
        return [event for _, event in self.events if event["type"] == kind]

    def times(self, kind):
        return [at for at, event in self.events if event["type"] == kind]

    @property
    def steering(self):
        return [event["type"].removeprefix("playback.") for _, event in self.events if "playback." in event["type"]]

    @property
    def replies(self):
        texts = {}
        for delta in self.of("response.output.delta"):
            if delta["response_id"]:
                texts[delta["response_id"]] = texts.get(delta["response_id"], "") + delta.get("text", "")
        return list(texts.values())

    def played_ms(self, reply):
        return self._played[reply] / 24

    async def wait(self, seconds):
        """With the microphone off."""
        await asyncio.sleep(seconds)

    async def stay(self, seconds, saying=None):
        """Returns the time at which it began."""
        began = asyncio.get_running_loop().time()
        if saying is not None:
            self._microphone = saying
        for _ in range(round(seconds / 0.04)):
            await asyncio.sleep(0.04)
            self._tick()
        return began

    def _run(self, work):
        self.tasks.append(asyncio.create_task(work))

    def _tick(self):
        self._ticks += 1
        played = np.zeros(960, np.float32) if self.paused else self._play(960)
        said, self._microphone = self._microphone[:CHUNK], self._microphone[CHUNK:]
        sound = np.pad(said, (0, CHUNK - len(said))) + self._noise.normal(0, self._noise_level, CHUNK)
        if self.echo:
            sound += self._echo(played)
        self.said.append(sound.astype("<f4"))
        self.send("input.append", input={"audio": base64.b64encode(self.said[-1].tobytes()).decode()})
        if self.extensions.get("playback") and self.reports and self._ticks % 6 == 0 and self._reply and played.any():
            self.send("playback.ack", reply=self._reply, played_ms=self.played_ms(self._reply))
        if self.extensions.get("resume") and self._ticks % 25 == 0:
            self.send("session.ack", seq=self.last_seq)

    def _echo(self, played):
        delay_s, response = self.echo
        self.loudspeaker = np.concatenate([self.loudspeaker[len(played) :], played])
        end = len(self.loudspeaker) - round(delay_s * 8000) * 3 + 240  # beyond the resampler's edge
        late = soxr.resample(self.loudspeaker[end - 7200 : end], 24_000, 16_000)[:-160]
        return np.convolve(late[-CHUNK - len(response) + 1 :], response, "valid")

    def _play(self, count):
        sound, filled = np.zeros(count, np.float32), 0
        while self._queue and filled < count:
            reply, samples = self._queue.popleft()
            taken = samples[: count - filled]
            sound[filled : filled + len(taken)] = taken
            filled += len(taken)
            if reply:
                self._reply, self._played[reply] = reply, self._played.get(reply, 0) + len(taken)
            if len(samples) > len(taken):
                self._queue.appendleft((reply, samples[len(taken) :]))
        ducked = self.steering[-1:] == ["duck"]
        gains = np.interp(range(count), [0, 480], [self._gain, 0.2 if ducked else 1]).astype(np.float32)
        self._gain = gains[-1]
        return sound * gains

    def _on_message(self, message):
        if isinstance(message, bytes):
            _, _, reply, seq = struct.unpack_from("<BBHI", message)
            if self._is_new(seq):
                self._take_speech(reply, np.frombuffer(message[8:], "<i2").astype(np.float32) / 2**15)
            return
        event = json.loads(message)
        if "seq" in event and event["type"] != "session.ack" and not self._is_new(event["seq"]):
            return
        self.events.append((asyncio.get_running_loop().time(), event))
        if event["type"] == "playback.flush":
            self.flushed = event["reply"]
            self._queue.clear()
        elif event.get("kind") == "audio":
            reply = int(event["response_id"].rpartition("-")[2])
            self._take_speech(reply, np.frombuffer(base64.b64decode(event["audio"]), "<f4"))

    def _is_new(self, seq):
        new, self.last_seq = seq > self.last_seq, max(seq, self.last_seq)
        self.repeats += not new
        return new

    def _take_speech(self, reply, samples):
        if not self.speech or self.speech[-1][0] != reply:  # a player's buffer is never quite what the server thinks
            self._queue.append((0, np.zeros(round(24_000 * self.buffer_s) + self._noise.integers(720), np.float32)))
        self.speech.append((reply, samples))
        if reply > self.flushed:
            self._queue.append((reply, samples))
