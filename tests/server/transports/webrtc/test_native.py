"""The native protocol over WebRTC: its bridge alone, and calls to the real program on the fake engine."""

import asyncio
import base64
import itertools
import json
from contextlib import AsyncExitStack, asynccontextmanager

import numpy as np
import psutil
import pytest
from aiortc import VideoStreamTrack
from aiortc.rtp import is_rtcp
from hypothesis import given
from hypothesis import strategies as st

from duplex_server import limits
from duplex_server.api.errors import api_error
from duplex_server.errors import EndOfCallError
from duplex_server.media.audio_codecs import encode_pcm16
from duplex_server.protocols.openbmb.media import HEADER, PCM16
from duplex_server.transports.webrtc import pieces
from duplex_server.transports.webrtc.audio import Player
from duplex_server.transports.webrtc.call import NativeCall, _running
from duplex_server.transports.webrtc.ice import UdpAddress
from duplex_server.transports.webrtc.native import NativeBridge
from duplex_server.transports.webrtc.peer import Offer
from tests.server import fakes
from tests.server.clips import tone
from tests.server.transports.webrtc.caller import caller_with, post_offer
from tests.serving import readings, serve, until


class Ends:
    def __init__(self):
        self.player, self.server, self.caller = Player(), [], []
        self.bridge = NativeBridge(self.player, self.server.append, self.caller.append)
        self.event("session.created", engine={"playback_buffer_ms": 100}, extensions={})

    def event(self, kind, /, **fields):
        self.bridge.from_server({"type": kind, **fields})

    def speak(self, reply, seconds, *, last=True):
        self.bridge.from_server_binary(
            HEADER.pack(PCM16, 0, reply, 0) + encode_pcm16(np.full(int(seconds * 24e3), 0.5))
        )
        self.event("response.output.delta", reply=reply, kind="listen" if last else "text", end_of_turn=last)

    def play(self, seconds):
        return np.concatenate([self.player.next_frame() for _ in range(round(50 * seconds))])

    @property
    def progress(self):
        told = [event for event in self.caller if event["type"] == "playback.progress"]
        assert [(ack["reply"], ack["played_ms"]) for ack in self.server] == [(e["reply"], e["played_ms"]) for e in told]
        return [(event["reply"], event["played_ms"], event["playing"]) for event in told]


def test_a_reply_starts_after_the_lead_and_both_sides_learn_its_position_without_its_gaps():
    ends = Ends()
    ends.speak(1, 0.3, last=False)
    assert np.array_equal(ends.play(1).nonzero()[0], np.arange(2400, 9600))
    ends.speak(1, 0.3), ends.speak(2, 0.1)
    assert ends.play(1).sum() == 0.5 * 9600
    assert ends.progress == [
        *[(1, 0, True), (1, 250, True), (1, 500, True), (1, 600, False)],
        *[(2, 0, True), (2, 100, False)],
    ]
    assert [event["audio_ms"] for event in ends.caller if event["type"] == "playback.buffered"] == [300, 600, 100]


@pytest.mark.parametrize("by_caller", [False, True])
def test_a_duck_softens_and_a_flush_fades_out_and_drops_what_still_comes(by_caller):
    ends = Ends()
    ends.speak(1, 2, last=False)
    ends.play(0.2)
    ends.event("playback.duck", reply=1)
    assert ends.play(0.1)[-1] == pytest.approx(0.1)
    if by_caller:
        assert ends.bridge.from_caller('{"type": "input.append", "input": {"force_listen": true}}')
    else:
        ends.event("playback.flush", reply=1)
    ends.speak(1, 1)
    after = ends.play(0.5)
    assert (after[0], after[480:].any(), ends.progress[-1]) == (pytest.approx(0.1), False, (1, 200, False))
    ends.speak(2, 1)
    assert ends.play(0.2)[-1] == 0.5


def test_a_pause_holds_the_speech_and_loses_none():
    ends = Ends()
    ends.speak(1, 1)
    ends.play(0.3)
    ends.event("session.paused")
    assert not ends.play(2)[480:].any()
    ends.event("session.unpaused")
    assert (np.count_nonzero(ends.play(1)), ends.progress[-1]) == (0.78 * 24_000 - 1, (1, 1000, False))


def test_an_outage_discards_the_turn_and_warns_unless_the_call_is_paused():
    ends = Ends()
    ends.bridge.on_outage(2)
    ends.event("session.paused")
    ends.bridge.on_outage(3)
    assert ends.server == [{"type": "input.lost"}]
    assert (ends.caller[-1]["code"], "lost 2.0 s" in ends.caller[-1]["message"]) == ("audio_lost", True)


@given(st.text(max_size=4), st.integers(0, 20_000))
def test_pieces_fit_a_data_channel_and_join_to_the_event(word, count):
    text, joiner = json.dumps({"text": word * count}, ensure_ascii=False), pieces.Joiner()
    messages = pieces.split(text)
    assert max(len(message.encode()) for message in messages) <= 2**16
    assert [joiner.add(message) for message in messages] == [None] * (len(messages) - 1) + [text]


def test_pieces_without_an_end_are_refused_at_the_limit():
    joiner = pieces.Joiner()
    assert joiner.add("+" + "x" * limits.WEBRTC_EVENT_BYTES) is None
    with pytest.raises(EndOfCallError, match="Use the WebSocket"):
        joiner.add("+x")


class Events(list):
    def add(self, text):
        self.append(json.loads(text))
        return self[-1]


@pytest.fixture(scope="module")
def server():
    with serve("--max-calls", 1, "--max-queue", 1, "--front-ends", 1, program=fakes.PROGRAM) as server:
        yield server
        assert "Traceback" not in server.log()


@asynccontextmanager
async def connected(server, query="mode=audio", camera=None):
    async with caller_with(Events(), camera) as caller:
        await caller.accept((await post_offer(server, await caller.offer(), query=query)).raise_for_status().text)
        async with asyncio.timeout(60):
            await until(lambda: caller.channel.readyState == "open")
        yield caller


async def test_a_call_starts_from_a_large_init_and_has_sound_both_ways_and_a_camera(server):
    clip = base64.b64encode(tone(2, 16_000).astype("<f4").tobytes()).decode()
    payload = {"voice": {"ref_audio_base64": clip}, "extensions": {"resume": True, "pause": True}}
    async with connected(server, "mode=video&barge_in=0", VideoStreamTrack()) as caller:
        for message in pieces.split(json.dumps({"type": "session.init", "payload": payload})):
            caller.channel.send(message)
        granted = (await caller.until("session.created"))["extensions"]
        assert granted == {"playback": True, "pause": True, "resume": False, "transcripts": False}
        caller.microphone.add(tone(120, 24_000))
        async with asyncio.timeout(60):
            while "seen" not in (await caller.until("response.output.delta")).get("text", ""):
                pass
            await until(lambda: max(caller.heard, default=0) > 0.1)
        caller.send("response.cancel")
        await caller.until("playback.flush")
        caller.send("session.close")
        assert (await caller.until("session.closed"))["reason"] == "user_stop"


async def test_only_a_caller_who_joins_takes_a_slot_and_the_queue_and_refusals_are_events(server):
    async with caller_with(Events()) as abandoned:
        assert (await post_offer(server, await abandoned.offer(), query="mode=audio")).status_code == 201
    async with connected(server) as first, AsyncExitStack() as others:
        assert readings(server)["duplex_calls"] == 0
        first.send("session.join")
        await first.until("session.queue_done")
        second = await others.enter_async_context(connected(server))
        second.send("session.init", payload={"config": {"refuse": True}})
        assert (await second.until("session.queued"))["position"] == 1
        third = await others.enter_async_context(connected(server))
        third.send("session.join")
        assert (await third.until("error"))["error"]["code"] == "queue_full"
        first.send("session.close")
        assert (await second.until("error"))["error"]["message"] == "refuse must be off."


async def test_a_cut_network_warns_the_caller_when_its_packets_come_again(server):
    await until(lambda: not readings(server)["duplex_calls"])
    async with connected(server) as caller:
        caller.send("session.init", payload={})
        await caller.until("session.created")
        transport = caller.connection.getSenders()[0].transport
        send, packets = transport._send_rtp, itertools.count()

        async def lossy(data, **options):
            if is_rtcp(data) or not 5 <= next(packets) < 35:
                await send(data, **options)

        transport._send_rtp = lossy
        warning = await caller.until("session.warning")
    assert (warning["code"], "lost 0.6 s" in warning["message"]) == ("audio_lost", True)


async def test_abandoned_offers_leave_no_port(server):
    async with caller_with(Events()) as caller, asyncio.timeout(120):
        offer = await caller.offer()
        for _ in range(8):
            assert (await post_offer(server, offer, query="mode=audio")).status_code == 201
        sockets = psutil.Process(server.process.pid).net_connections
        assert sockets("udp")
        await until(lambda: not sockets("udp"))


async def test_a_key_with_too_many_abandoned_offers_is_refused_until_one_ends_and_no_other_key_is(monkeypatch):
    async def accept(key):
        call = NativeCall(offer, None)
        await call.accept(None, {}, UdpAddress("127.0.0.1", "127.0.0.1"), key)
        calls.append(call)

    monkeypatch.setattr(limits, "WEBRTC_CONNECT_SECONDS", 600)
    async with caller_with(Events()) as caller:
        offer, calls = Offer.parse(await caller.offer()), []
    try:
        for _ in range(limits.WEBRTC_UNJOINED_OFFERS):
            await accept("ours")
        with pytest.raises(EndOfCallError, match="32 WebRTC offers") as refusal:
            await asyncio.wait_for(accept("ours"), 60)
        assert api_error(refusal.value).status == 429
        await accept("theirs")
        monkeypatch.setattr(limits, "WEBRTC_OFFER_WAIT_SECONDS", 60)
        calls[0]._hang_up()
        await accept("ours")
    finally:
        for call in calls:
            call._hang_up()
        await asyncio.gather(*_running)


@pytest.mark.parametrize(
    ("query", "cut", "named"),
    [
        ("mode=chat", "m=none", "half_duplex"),
        ("mode=audio&resume=1", "m=none", "resume"),
        ("mode=audio", "m=application", "no data channel"),
    ],
)
async def test_what_webrtc_cannot_do_is_refused_over_http(server, query, cut, named):
    async with caller_with(Events()) as caller:
        response = await post_offer(server, (await caller.offer()).partition(cut)[0], query=query)
    assert (response.status_code, named in response.json()["error"]["message"]) == (400, True)
