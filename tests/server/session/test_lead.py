"""Each protocol's player follows the lead, with an engine whose units lag as the test says, in simulated time."""

import asyncio
import base64
import json
from dataclasses import replace

import numpy as np
import pytest

from duplex_server.media.audio_codecs import MU_LAW, decode_pcm16, encode_pcm16
from duplex_server.protocols.live.protocol import LiveProtocol
from duplex_server.protocols.openai.protocol import OpenAIProtocol
from duplex_server.protocols.openbmb.protocol import OpenBMBProtocol
from duplex_server.protocols.telephone.protocol import TelephoneProtocol
from duplex_server.transports.webrtc.audio import Player
from duplex_server.transports.webrtc.bridges import RealtimeBridge
from duplex_server.transports.webrtc.native import NativeBridge
from tests.clock import simulated
from tests.server.fakes import FakeEngine
from tests.server.in_process import InProcess
from tests.server.phone import Wire

SPEAKS = [0, 1, 1, 1, 0] * 4  # the fake engine answers each second of sound with one of speech
STEADY = [0.07] * 5
UNEVEN = [0.02, 0.1, 0.3, 0.34, 0.02]


class LaggingEngine(FakeEngine):
    def __init__(self, lags_s):
        super().__init__()
        self.info, self.lags_s = replace(self.info, whole_units=True), lags_s

    async def open(self, options):
        conversation = await super().open(options)
        outputs = conversation.outputs

        async def late_outputs():
            async for unit in outputs():
                await asyncio.sleep(self.lags_s[unit.index % len(self.lags_s)])
                yield unit

        conversation.outputs = late_outputs
        return conversation


async def call(server, protocol, on_message, first, send, on_tick=lambda: None, speaks=SPEAKS):
    """Every 20 ms, `send` gets the wire and the microphone's level."""
    wire, clock = Wire(on_message, 0), asyncio.get_running_loop().time
    protocol.check_url()
    running = asyncio.create_task(server.sessions.connect(wire, protocol))
    wire.put(json.dumps(first))
    await asyncio.sleep(0.2)
    began = clock()
    for tick in range(50 * len(speaks) + 50):
        await asyncio.sleep(began + 0.02 * tick - clock())
        send(wire, 0.3 * (5 < tick % 50 < 45 and [*speaks, 0][tick // 50]))
        on_tick()
    wire.reset()
    await running


def pcm(level, samples):
    return base64.b64encode(encode_pcm16(np.full(samples, level))).decode()


def stretches_s(sound, rate):
    """The length of each unbroken stretch of sound."""
    edges = np.flatnonzero(np.diff(np.abs(sound) > 0.1, prepend=False, append=False))
    return [round((end - start) / rate, 1) for start, end in edges.reshape(-1, 2)]


async def native_events(server, extensions, speaks=SPEAKS, after=lambda wire, events: None, mode="audio"):
    events = []

    def send(wire, level):
        audio = base64.b64encode(np.full(320, level, "<f4")).decode()
        wire.put(json.dumps({"type": "input.append", "input": {"audio": audio}}))
        after(wire, events)

    init = {"type": "session.init", "payload": {"extensions": extensions}}
    await call(
        server, OpenBMBProtocol({"mode": mode}), lambda m: events.append(json.loads(m)), init, send, speaks=speaks
    )
    return events


def leads_ms(events):
    return [event["lead_ms"] for event in events if event["type"] == "playback.lead"]


@simulated
async def test_the_lead_comes_before_each_reply_and_only_to_a_full_duplex_client_that_asks():
    server = InProcess(LaggingEngine(STEADY))
    events = await native_events(server, {"lead": True})
    assert leads_ms(events) == [250, 62, 36, 30]
    assert events[1]["extensions"]["lead"] is True
    order = [event.get("kind", "lead") for event in events if "lead_ms" in event or "audio" in event]
    assert order == ["lead", "audio", "audio", "audio"] * 4
    assert not leads_ms(await native_events(server, {"playback": True}, SPEAKS[:5]))
    assert not leads_ms(await native_events(server, {"lead": True}, SPEAKS[:5], mode="half_duplex"))


@simulated
async def test_a_new_call_gets_the_lead_that_the_other_calls_needed():
    server = InProcess(LaggingEngine([0.02, 0.3, 0.3, 0.6, 0.02]))
    updating = asyncio.create_task(server.coordinator.keep_limit_updated())
    await asyncio.gather(*(native_events(server, {}, SPEAKS[:5]) for _ in range(2)))
    (lead_ms,) = leads_ms(await native_events(server, {"lead": True}, SPEAKS[:5]))
    updating.cancel()
    assert 330 <= lead_ms <= 340


@simulated
async def test_the_servers_estimate_of_the_player_follows_the_lead():
    engine, clock, began = LaggingEngine(STEADY), asyncio.get_running_loop().time, []

    def cancel_the_last_reply(wire, events):
        if len(leads_ms(events)) == 4:
            began.append(clock())
            if len(began) == 26:
                wire.put(json.dumps({"type": "response.cancel"}))

    await native_events(InProcess(engine), {"lead": True, "playback": True}, after=cancel_the_last_reply)
    (played_s,) = (item.played_s for item in engine.conversations[0].received if getattr(item, "played_s", None))
    assert played_s == pytest.approx(0.5 + 0.01 - 0.03, abs=0.002)  # since its first audio, less the lead


async def by_telephone(server):
    waiting, played = bytearray(), bytearray()

    def receive(text):
        if media := json.loads(text).get("media"):
            waiting.extend(base64.b64decode(media["payload"]))

    def send(wire, level):
        media = {"track": "inbound", "payload": base64.b64encode(MU_LAW.encode(np.full(160, level))).decode()}
        wire.put(json.dumps({"event": "media", "streamSid": "MZ1", "media": media}))
        played.extend(waiting[:160].ljust(160, b"\xff"))
        del waiting[:160]

    start = {"streamSid": "MZ1", "mediaFormat": {"encoding": "audio/x-mulaw", "sampleRate": 8000}}
    await call(server, TelephoneProtocol("twilio"), receive, {"event": "start", "start": start}, send)
    return MU_LAW.decode(bytes(played)), 8000


async def by_live(server):
    frames = []

    def receive(text):
        if (event := json.loads(text))["type"] == "session.output_audio.delta":
            frames.append(decode_pcm16(base64.b64decode(event["delta"])))

    def send(wire, level):
        wire.put(json.dumps({"type": "session.input_audio.append", "audio": pcm(level, 480)}))

    await call(server, LiveProtocol({}), receive, {"type": "session.start", "session": {"model": "any"}}, send)
    return np.concatenate(frames), 24_000


async def by_bridge(server, new_bridge, protocol, first):
    player, outgoing, told, frames = Player(), [], [], []
    bridge = new_bridge(player, outgoing.append, told.append)

    def receive(message):
        if isinstance(message, bytes):
            bridge.from_server_binary(message)
        elif bridge.from_server(event := json.loads(message)):
            told.append(event)

    def send(wire, level):
        bridge.from_microphone(np.full(480, level, np.float32))
        for message in outgoing:
            wire.put(message if isinstance(message, bytes) else json.dumps(message))
        outgoing.clear()

    first = json.loads(bridge.from_caller(json.dumps(first)))
    await call(server, protocol, receive, first, send, lambda: frames.append(player.next_frame()))
    assert not [event for event in told if "lead_ms" in event or "lead" in event.get("extensions", ())]
    return np.concatenate(frames), 24_000


async def by_native_webrtc(server):
    return await by_bridge(server, NativeBridge, OpenBMBProtocol({"mode": "audio"}), {"type": "session.init"})


async def by_realtime_webrtc(server):
    update = {"type": "session.update", "session": {"type": "realtime"}}
    return await by_bridge(server, RealtimeBridge, OpenAIProtocol({"lead": "1"}), update)


@pytest.mark.parametrize("listen", [by_telephone, by_live, by_native_webrtc])
@simulated
async def test_a_player_on_the_server_has_no_gap_once_it_has_seen_lags_beyond_the_fixed_buffer(listen):
    lags_s = [0.02, 0.02, 0.3, 0.4, 0.02]
    heard = stretches_s(*await listen(InProcess(LaggingEngine(lags_s))))
    assert heard[0] < 3
    assert heard[-3:] == [3, 3, 3]


@simulated
async def test_realtimes_player_on_the_server_holds_a_reply_too():
    sound, rate = await by_realtime_webrtc(InProcess(LaggingEngine(UNEVEN)))
    assert len(stretches_s(sound, rate)) == 4
