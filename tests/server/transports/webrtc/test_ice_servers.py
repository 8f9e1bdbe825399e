"""STUN and TURN against the real coturn."""

import asyncio
import logging
import re
import socket
from contextlib import asynccontextmanager

import httpx
import psutil
import pytest
from aiortc import RTCBundlePolicy, RTCConfiguration, RTCIceServer, RTCPeerConnection, RTCSessionDescription
from aiortc.rtcconfiguration import RTCIceTransportPolicy

from duplex_server import limits
from duplex_server.options import ServerOptions
from duplex_server.options.ice_url import IceUrl
from duplex_server.transports.webrtc import ice, ice_servers
from duplex_server.transports.webrtc.audio import Player
from duplex_server.transports.webrtc.peer import Offer, Peer
from tests.coturn import RELAY_IP, SECRET, coturn
from tests.server import fakes
from tests.server.protocols.openai.record import Record
from tests.server.transports.webrtc.caller import caller_with, post_offer
from tests.serving import serve, until

KEY = "the-key-0123456789abcdef"
PATIENT = "from duplex_server import limits; limits.ICE_SERVER_SECONDS = limits.WEBRTC_CONNECT_SECONDS = 60"


@pytest.fixture(scope="module")
def turn():
    with coturn() as address:
        yield address


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(limits, "ICE_SERVER_SECONDS", 60)


@pytest.fixture
def silent(monkeypatch):
    """The address of a server that never answers."""
    monkeypatch.setattr(limits, "ICE_SERVER_SECONDS", 0.1)
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{udp.getsockname()[1]}"


@pytest.fixture(scope="module")
def server(turn):
    flags = "--turn-server", f"turn:{turn}?transport=tcp,turn:{turn}", "--webrtc-relay", "--front-ends", 1
    env = {"DUPLEX_API_KEY": KEY, "DUPLEX_TURN_SECRET": SECRET}
    program = (
        fakes.PROGRAM[0],
        "-c",
        f"{PATIENT}; import runpy; runpy.run_module('{fakes.PROGRAM[2]}', {{}}, '__main__', True)",
    )
    with serve(*flags, env=env, program=program) as server:
        yield server
        assert not re.search(f"Traceback|WARNING.*(turn:|relay)|{SECRET}|:duplex", server.log())


def ask(server, path, key=KEY):
    return httpx.get(f"{server.url}{path}", headers={"Authorization": f"Bearer {key}"}, trust_env=False, timeout=60)


@asynccontextmanager
async def relayed_caller(servers):
    """It has no port of its own, and reaches the TURN server by TCP."""
    servers = [RTCIceServer(**each) for each in servers]
    connection = RTCPeerConnection(
        RTCConfiguration(
            servers, bundlePolicy=RTCBundlePolicy.MAX_BUNDLE, iceTransportPolicy=RTCIceTransportPolicy.RELAY
        )
    )
    try:
        connection.addTrack(Player())
        texts = asyncio.Queue()
        connection.createDataChannel("oai-events").on("message", texts.put_nowait)
        await connection.setLocalDescription()
        yield connection, texts
    finally:
        await connection.close()


@pytest.mark.parametrize(("kept", "unreachable"), [("host", "relay"), ("relay", "host")])
async def test_a_caller_without_udp_reaches_either_address_through_turn(server, kept, unreachable):
    def connections_to_turn():
        return [each for each in psutil.Process(server.process.pid).net_connections() if each.raddr[1:] == (port,)]

    servers = ask(server, "/v1/realtime/ice_servers").json()["ice_servers"]
    port = IceUrl.parse(servers[0]["urls"][0], "turn").port
    async with relayed_caller(servers) as (connection, texts), asyncio.timeout(120):
        answer = (await post_offer(server, connection.localDescription.sdp, KEY)).raise_for_status().text
        assert re.search(rf"{RELAY_IP} \d+ typ relay", answer)
        answer = re.sub(f"a=candidate.* typ {unreachable}.*\n", "", answer)
        assert re.findall(r"typ (\w+)", answer)[0] == kept
        await connection.setRemoteDescription(RTCSessionDescription(answer, "answer"))
        assert "session.created" in await texts.get()
        assert connections_to_turn()
    async with asyncio.timeout(120):
        await until(lambda: not connections_to_turn())


def test_credentials_go_only_to_a_key_or_a_token(server):
    headers = {"Authorization": f"Bearer {KEY}"}
    token = httpx.post(f"{server.url}/v1/realtime/client_secrets", headers=headers, trust_env=False, timeout=60)
    given = ask(server, "/v1/realtime/ice_servers", token.json()["value"])
    assert (given.headers["Cache-Control"], len(given.json()["ice_servers"][0]["urls"])) == ("no-store", 2)
    assert ask(server, "/v1/realtime/ice_servers", "wrong").status_code == 401
    assert SECRET not in given.text + ask(server, "/readyz").text + ask(server, "/metrics").text


async def test_by_default_nobody_is_asked_or_named(monkeypatch):
    monkeypatch.setattr(ice_servers, "_asking", None)
    assert await ice_servers.checked(ServerOptions()) == ServerOptions()
    assert ice_servers.for_caller(ServerOptions(turn_secret=SECRET)) == []


async def test_stun_gives_the_address(turn, caplog):
    options = ServerOptions(stun_server=turn, webrtc_address="127.0.0.9", turn_server=(turn,), turn_secret=SECRET)
    assert (await ice_servers.checked(options)).webrtc_address == "127.0.0.1"
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


async def test_silent_servers_are_named_and_the_flag_stays(silent, caplog):
    options = ServerOptions(stun_server=silent, webrtc_address="127.0.0.9", turn_server=(silent,), turn_secret=SECRET)
    assert await ice_servers.checked(options) == options
    assert f"stun:{silent} did not answer" in caplog.text
    assert f"turn:{silent}?transport=udp did not answer" in caplog.text


@pytest.mark.parametrize(("secret", "lifetime_s"), [("another", 60), (SECRET, -60)])
async def test_a_wrong_secret_or_expired_credentials_are_refused(turn, caplog, monkeypatch, secret, lifetime_s):
    monkeypatch.setattr(limits, "TURN_CREDENTIAL_SECONDS", lifetime_s)
    await ice_servers.checked(ServerOptions(turn_server=(turn,), turn_secret=secret))
    assert "refused the credentials. Check DUPLEX_TURN_SECRET" in caplog.text
    assert secret not in caplog.text


async def test_a_call_goes_on_without_a_silent_relay(silent, caplog):
    async with caller_with(Record()) as caller:
        peer = Peer(Offer.parse(await caller.offer()))
        peer.on_audio = peer.on_outage = peer.on_text = peer.on_key_frame = lambda _: None
        peer.on_stall = lambda: None
        try:
            relay = ice_servers.TurnServer(IceUrl.parse(silent, "turn"), SECRET)
            await caller.accept(await peer.answer(ice.UdpAddress("127.0.0.1", "127.0.0.1", relay=relay)))
            await until(lambda: caller.channel.readyState == "open")
        finally:
            await peer.close()
    assert "cannot use its relay" in caplog.text


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("a.example", "turn:a.example:3478?transport=udp"),
        (" TURN:a.example:80?transport=TCP\n", "turn:a.example:80?transport=tcp"),
        ("turns://a.example", "turns:a.example:5349?transport=tcp"),
        ("turn:[::1]", "turn:[::1]:3478?transport=udp"),
    ],
)
def test_a_url_is_given_to_browsers_in_full(text, url):
    assert str(IceUrl.parse(text, "turn")) == url
    assert IceUrl.parse(url, "turn") == IceUrl.parse(text, "turn")


@pytest.mark.parametrize(
    "text", ["", "stun:a", "turn:me:pass@a", "turn:a:0", "turn:a:65536", "turns:a?transport=udp", "https://a", "a..b"]
)
def test_a_bad_url_is_refused(text):
    with pytest.raises(ValueError):  # noqa: PT011
        IceUrl.parse(text, "turn")
