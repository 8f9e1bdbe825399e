"""Twilio's side of a call. Its requests are signed by Twilio's own library."""

import asyncio
import base64
import json
import secrets
from collections import deque
from xml.etree import ElementTree

import httpx
import numpy as np
from twilio.request_validator import RequestValidator

from duplex_server.media.audio_codecs import MU_LAW

AUTH_TOKEN, STREAM = "0123456789abcdef0123456789abcdef", "MZ0123"
_FRAME = 160


async def ring(root, agent, *, call=None, secret=AUTH_TOKEN, sent=None, algorithm=None, public=None, headers=None):
    """`sent` changes the form after it is signed. `public` is the root that Twilio knows."""
    form = {"CallSid": call or f"CA{secrets.token_hex(16)}", "From": "+14155550123", "To": "+14155550199"}
    form |= {"CallerCity": "SAN JOSÉ", "CallerName": ""}
    path = f"/v1/telephony/twilio/{agent}?shop=a%20b"
    signed = {
        "X-Twilio-Signature": RequestValidator(secret).compute_signature((public or root) + path, form, algorithm)
    }
    signed |= {"X-Twilio-Webhooks-Signature-Settings": f"key=k,algorithm={algorithm}"} if algorithm else {}
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        return await http.post(root + path, data=form | (sent or {}), headers=signed | (headers or {}))


def stream_url(response):
    return ElementTree.fromstring(response.raise_for_status().text).find("Connect/Stream").get("url")


class TwilioLine:
    """Plays what it is sent in real time. A mark comes back when it is reached, or cleared."""

    def __init__(self, send):
        self._send, self._waiting, self._played = send, deque(), b""
        self._quiet_frames = self.clears = 0
        self.sent, self.received = [], []

    @property
    def played(self):
        return MU_LAW.decode(self._played)

    @property
    def unplayed_s(self):
        return sum(len(each) for each in self._waiting if isinstance(each, bytes)) / 8000

    def receive(self, text):
        self.received.append(message := json.loads(text))
        assert message["streamSid"] == STREAM
        if message["event"] == "clear":
            self._waiting, self.clears = deque(each for each in self._waiting if isinstance(each, str)), self.clears + 1
        else:
            is_mark = message["event"] == "mark"
            self._waiting.append(message["mark"]["name"] if is_mark else base64.b64decode(message["media"]["payload"]))

    async def send(self, kind, **fields):
        self.sent.append(text := json.dumps({"event": kind, "streamSid": STREAM, kind: fields}))
        await self._send(text)

    async def start(self):
        await self._send(json.dumps({"event": "connected", "protocol": "Call", "version": "1.0.0"}))
        await self.send("start", streamSid=STREAM, mediaFormat={"encoding": "audio/x-mulaw", "sampleRate": 8000})

    async def say(self, samples):
        clock = asyncio.get_running_loop().time
        data, began = MU_LAW.encode(np.pad(samples, (0, -len(samples) % _FRAME))), clock()
        for start in range(0, len(data), _FRAME):
            await asyncio.sleep(began + (start + _FRAME) / 8000 - clock())
            await self.send("media", track="inbound", payload=base64.b64encode(data[start : start + _FRAME]).decode())
            await self._play_frame()

    async def stay(self, seconds):
        await self.say(np.zeros(round(8000 * seconds), np.float32))

    async def converse(self, lines):
        """Says each line a second after it has heard a reply out, and then stays on the line."""
        await self.start()
        for line in lines:
            before = len(self._played)
            while len(self._played) == before or self._quiet_frames < 50:
                await self.stay(0.2)
            await self.say(line)
        await self.stay(600)

    async def _play_frame(self):
        room = _FRAME
        while self._waiting and (room or isinstance(self._waiting[0], str)):
            if isinstance(piece := self._waiting.popleft(), str):
                await self.send("mark", name=piece)
            else:
                self._waiting.extendleft([piece[room:]] * (len(piece) > room))
                self._played, room = self._played + piece[:room], max(0, room - len(piece))
        self._quiet_frames = self._quiet_frames + 1 if room == _FRAME else 0
