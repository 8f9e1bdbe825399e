"""A WebRTC caller on aiortc, with a port on loopback and no STUN server."""

import asyncio
import json
from contextlib import asynccontextmanager

import httpx
import numpy as np
from aiortc import RTCBundlePolicy, RTCConfiguration, RTCPeerConnection, RTCSessionDescription
from aiortc.mediastreams import MediaStreamError

from duplex_server.transports.webrtc import ice
from duplex_server.transports.webrtc.audio import Player


class Caller:
    def __init__(self, record, camera=None):
        self.connection = RTCPeerConnection(RTCConfiguration([], bundlePolicy=RTCBundlePolicy.MAX_BUNDLE))
        self.record, self.microphone, self.heard = record, Player(), []
        sender = self.connection.addTrack(self.microphone)
        ice.listen_at(sender.transport.transport._connection, ice.UdpAddress("127.0.0.1", "127.0.0.1"))
        if camera:
            self.connection.addTrack(camera)
        self.channel, self._texts, self._read = self.connection.createDataChannel("oai-events"), asyncio.Queue(), 0
        self.channel.on("message", self._texts.put_nowait)
        self.connection.on("track", self._listen)

    async def offer(self):
        await self.connection.setLocalDescription()
        return self.connection.localDescription.sdp

    async def accept(self, answer):
        await self.connection.setRemoteDescription(RTCSessionDescription(answer, "answer"))

    def send(self, kind, **fields):
        self.channel.send(json.dumps({"type": kind, **fields}))

    async def until(self, kind):
        async with asyncio.timeout(60):
            while (event := self.record.add(await self._texts.get()))["type"] != kind:
                assert event["type"] != "error", event
        return event

    async def _listen(self, track):
        try:
            while True:
                self.heard.append(np.abs((await track.recv()).to_ndarray() / 2**15).max())
        except MediaStreamError:
            pass


@asynccontextmanager
async def caller_with(record, camera=None):
    caller = Caller(record, camera)
    try:
        yield caller
    finally:
        await caller.connection.close()


async def post_offer(server, sdp, key="unused", query=""):
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/sdp"}
    async with httpx.AsyncClient(trust_env=False, timeout=120) as http:
        return await http.post(f"{server.url}/v1/realtime/calls?{query}", content=sdp, headers=headers)
