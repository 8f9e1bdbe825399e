"""WebRTC calls to the real program on the fake engine."""

import asyncio
import re
import socket

import numpy as np
import openai
import psutil
import pytest
from aiortc import VideoStreamTrack

from tests.server import fakes
from tests.server.clips import tone
from tests.server.protocols.live.record import LiveRecord
from tests.server.protocols.openai.record import Record
from tests.server.transports.webrtc.caller import caller_with, post_offer
from tests.serving import TINY_FLAGS, readings, serve, until

KEY = "the-key-0123456789abcdef"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def server():
    with serve("--max-calls", 200, "--front-ends", 1, env={"DUPLEX_API_KEY": KEY}, program=fakes.PROGRAM) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
async def sdk(server):
    async with openai.AsyncOpenAI(api_key=KEY, base_url=f"{server.url}/v1", max_retries=0) as sdk:
        yield sdk


@pytest.fixture
async def offer():
    async with caller_with(Record()) as caller:
        return await caller.offer()


def udp_ports(server):
    family = [main := psutil.Process(server.process.pid), *main.children(recursive=True)]
    return [each.laddr for process in family for each in process.net_connections("udp")]


async def test_the_sdk_places_a_call_with_its_session_and_hangs_up(server, sdk):
    async with caller_with(Record()) as caller:
        session = {"type": "realtime", "instructions": "Hi.", "audio": {"output": {"format": {"type": "audio/pcmu"}}}}
        answer = await sdk.realtime.calls.create(sdp=await caller.offer(), session=session)
        await caller.accept(answer.text)
        assert (await caller.until("session.updated"))["session"]["instructions"] == "Hi."
        caller.microphone.add(tone(2, 24_000))
        await caller.until("output_audio_buffer.started")
        await until(lambda: max(caller.heard, default=0) > 0.3)
        assert [address.ip for address in udp_ports(server)] == ["127.0.0.1"]
        await sdk.realtime.calls.hangup(answer.response.headers["Location"].removeprefix("/v1/realtime/calls/"))
        await until(lambda: caller.channel.readyState == "closed" and not udp_ports(server))
    assert not caller.record.of("response.output_audio.delta")


async def test_live_starts_from_the_request(sdk):
    async with caller_with(LiveRecord()) as caller:
        transport = {"type": "webrtc", "sdp": await caller.offer()}
        created = await sdk.live.create(session={"model": "gpt-live-1"}, transport=transport)
        await caller.accept(created.transport.sdp)
        assert (await caller.until("session.started"))["session"]["id"] == created.session.id
        caller.microphone.add(tone(2, 24_000))
        await caller.until("session.output_transcript.delta")
        await until(lambda: max(caller.heard, default=0) > 0.3)
        caller.send("session.close")
        await caller.until("session.closed")


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("(?s).*", "", "one audio section"),
        ("m=audio \\d+", "m=audio", "not SDP"),
        ("opus", "speex", "no Opus"),
        ("a=group.*\n", "", "BUNDLE"),
        ("a=ice-pwd.*\n", "", "ICE"),
        ("a=setup.*\n", "", "cannot be answered"),
    ],
)
async def test_a_bad_offer_is_refused_with_its_cause(server, offer, old, new, named):
    response = await post_offer(server, re.sub(old, new, offer), KEY)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


async def test_a_wrong_key_session_or_agent_is_refused_over_http(server, sdk, offer):
    assert (await post_offer(server, offer, "wrong")).status_code == 401
    assert "no agent" in (await post_offer(server, offer, KEY, "agent=nobody")).json()["error"]["message"]
    with pytest.raises(openai.BadRequestError, match=r"session\.instructions"):
        await sdk.realtime.calls.create(sdp=offer, session={"type": "realtime", "instructions": 5})


async def test_abandoned_offers_reach_no_candidate_and_leave_no_slot_port_or_task(server, offer):
    def idle():
        now = readings(server, KEY)
        return None if now["duplex_calls"] or udp_ports(server) else now['duplex_tasks{process="server"}']

    await until(idle)
    with socket.socket(type=socket.SOCK_DGRAM) as named:
        named.bind(("127.0.0.1", 0))
        named.setblocking(False)
        offer, count = re.subn(r"127\.0\.0\.1 \d+ typ", f"127.0.0.1 {named.getsockname()[1]} typ", offer)
        tasks = idle()
        answers = [await post_offer(server, offer, KEY) for _ in range(200)]
        assert (count > 0, {answer.status_code for answer in answers}, bool(udp_ports(server))) == (True, {201}, True)
        async with asyncio.timeout(120):
            await until(lambda: (idle() or np.inf) <= tasks)
        with pytest.raises(BlockingIOError):
            named.recv(1)


async def test_a_camera_reaches_minicpmo_and_the_flags_set_the_port():
    with socket.socket(type=socket.SOCK_DGRAM) as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with serve(*TINY_FLAGS, "--random-weights", "--max-calls", 2, "--webrtc-ports", port) as server:
        async with caller_with(Record(), VideoStreamTrack()) as caller:
            answer = (await post_offer(server, await caller.offer(), query="seed=5&barge_in=0")).raise_for_status().text
            assert f"127.0.0.1 {port} typ host" in answer
            await caller.accept(answer)
            while not (await caller.until("response.done"))["response"]["usage"]["input_token_details"]["image_tokens"]:
                pass
            full = await post_offer(server, caller.connection.localDescription.sdp)
            assert (full.status_code, "--webrtc-ports" in full.text) == (429, True)
