"""The caller's end of a WebRTC call, on aiortc. It uses no STUN or TURN server."""

import asyncio
from collections.abc import Callable, Mapping
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, cast
from urllib.parse import urlsplit

import av
import httpx
import orjson
from aiortc import MediaStreamTrack, RTCBundlePolicy, RTCConfiguration, RTCPeerConnection, RTCSessionDescription
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from duplex_bench.client.address import Address
from duplex_bench.client.connection import OPEN_TIMEOUT_S, Connection
from duplex_bench.client.events import Queued
from duplex_bench.client.opus import TRACK_PACKET_MS
from duplex_bench.errors import CallFailedError, CallRefusedError
from duplex_model.engine import Samples
from duplex_server import limits
from duplex_server.transports.webrtc import ice, pieces
from duplex_server.transports.webrtc.peer import take_audio


class PeerCall:
    """An audio track each way and a data channel, for any protocol. Always close its `connection`."""

    def __init__(self, microphone: MediaStreamTrack, local_ip: str, on_sound: Callable[[Samples], None]) -> None:
        self.connection = RTCPeerConnection(RTCConfiguration([], bundlePolicy=RTCBundlePolicy.MAX_BUNDLE))
        self.ice = self.connection.addTrack(microphone).transport.transport._connection
        ice.listen_at(self.ice, ice.UdpAddress(local_ip, local_ip))
        take_audio(self.connection.getReceivers()[0], on_sound)
        self.channel = self.connection.createDataChannel("oai-events")

    async def offer(self, address: Address, query: str) -> str:
        """Returns the SDP answer. Raises `CallFailedError`."""
        await self.connection.setLocalDescription()
        url, sdp = f"{address.http_url}/v1/realtime/calls?{query}", self.connection.localDescription.sdp
        try:  # loading certificates would hold up the other calls, so it is done only for HTTPS
            async with httpx.AsyncClient(trust_env=not address.loopback, verify=address.secure) as http:
                answer = await http.post(url, content=sdp, headers=address.headers, timeout=OPEN_TIMEOUT_S)
        except httpx.HTTPError as error:
            raise CallFailedError(f"could not connect: {error!r}") from error
        if answer.status_code != httpx.codes.CREATED:
            kind = CallRefusedError if answer.status_code == httpx.codes.TOO_MANY_REQUESTS else CallFailedError
            raise kind(f"the offer got HTTP {answer.status_code}: {answer.text[:200]}")
        return answer.text

    async def accept(self, answer: str) -> None:
        await self.connection.setRemoteDescription(RTCSessionDescription(answer, "answer"))


class _PacketTrack(MediaStreamTrack):
    """Sends each Opus packet when it is given, so that the caller keeps the time."""

    kind = "audio"

    def __init__(self) -> None:
        super().__init__()
        self.packets, self._sent = asyncio.Queue[bytes](), 0

    async def recv(self) -> "av.Packet[Any]":
        packet = av.Packet(await self.packets.get())
        packet.pts, packet.time_base, self._sent = self._sent, Fraction(TRACK_PACKET_MS, 1000), self._sent + 1
        return packet


class _ChannelSocket:
    """The part of a WebSocket that a `Connection` uses, on a data channel."""

    def __init__(self, call: PeerCall) -> None:
        self._call, self._joiner = call, pieces.Joiner()
        self._messages = asyncio.Queue[str | None]()  # None: it has closed
        self.transport = SimpleNamespace(abort=lambda: self._messages.put_nowait(None))
        call.channel.on("message", self._messages.put_nowait)
        call.channel.on("close", self.transport.abort)

    async def send(self, data: bytes, text: bool) -> None:
        if self._call.channel.readyState != "open":
            raise ConnectionClosed(None, None)
        for piece in pieces.split(data.decode()):
            self._call.channel.send(piece)

    async def recv(self) -> str:
        while (message := await self._messages.get()) is not None:
            if (whole := self._joiner.add(message)) is not None:
                return whole
        self.transport.abort()  # for the next reader
        raise ConnectionClosed(None, None)

    async def close(self) -> None:
        await self._call.connection.close()


class WebRtcConnection(Connection):
    """A native call by WebRTC. Its `Audio` events have a length and no samples, which come to `on_sound`."""

    def __init__(self, address: Address) -> None:
        self.on_sound: Callable[[Samples], None] = lambda _: None
        self._address, self._microphone = address, _PacketTrack()
        loopback, anywhere = ("::1", "::") if address.root.startswith("[") else ("127.0.0.1", "0.0.0.0")
        local_ip = loopback if address.loopback else anywhere
        self._call = PeerCall(self._microphone, local_ip, lambda samples: self.on_sound(samples))
        super().__init__(cast(ClientConnection, _ChannelSocket(self._call)), None)

    async def start(self, payload: Mapping[str, object], on_queued: Callable[[Queued], object]) -> None:
        """Raises `CallFailedError`."""
        call, opened = self._call, asyncio.Event()
        call.channel.on("open", opened.set)
        try:
            await call.accept(await call.offer(self._address, urlsplit(self._address.realtime_url(False)).query))
            try:
                await asyncio.wait_for(opened.wait(), limits.WEBRTC_CONNECT_SECONDS)
            except TimeoutError:
                raise CallFailedError("UDP did not reach the server. See its --webrtc-address") from None
            call.channel.send('{"type":"session.join"}')
            await self._handshake(orjson.dumps({"type": "session.init", "payload": payload}), on_queued)
        except BaseException:
            await self.close(goodbye=False)
            raise

    def send_packet(self, packet: bytes) -> None:
        """Also sets `traffic` to the bytes of the call's UDP payloads."""
        if self._end:
            raise self._end
        self._microphone.packets.put_nowait(packet)
        for pair in self._call.ice._nominated.values():
            self.traffic.up, self.traffic.down = pair.stats.bytes_sent, pair.stats.bytes_received

    async def close(self, *, goodbye: bool = True) -> None:
        try:
            await super().close(goodbye=goodbye)
        finally:
            await self._call.connection.close()
