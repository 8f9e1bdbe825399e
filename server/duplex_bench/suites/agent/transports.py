"""Asks the same spoken questions in a Realtime call by WebSocket and by WebRTC, and times what a player gets."""

import asyncio
import base64
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import orjson

from duplex_bench.client.address import Address
from duplex_bench.client.connection import open_socket
from duplex_bench.client.webrtc import PeerCall
from duplex_bench.simulation.player import AUDIBLE_LEVEL
from duplex_bench.simulation.track_player import JITTER_BUFFER_S
from duplex_bench.suites.agent.events import send
from duplex_bench.suites.agent.lossy_link import FAR, NEAR, LinkTrial
from duplex_model.engine import OUTPUT_RATE, Samples
from duplex_server.media.audio_codecs import decode_pcm16, encode_pcm16
from duplex_server.protocols.wire_json import base64_text
from duplex_server.transports.webrtc.audio import Player

QUESTIONS = {  # each with a word of its answer
    "What is the capital of France?": "paris",
    "What is the capital of Japan?": "tokyo",
    "What is the capital of Germany?": "berlin",
    "What color is grass?": "green",
    "What color is snow?": "white",
    "Which animal says meow?": "cat",
    "What do bees make?": "honey",
    "Which day comes after Monday?": "tuesday",
    "Which month comes after March?": "april",
    "What language is spoken in Brazil?": "portuguese",
    "Which planet is the largest?": "jupiter",
    "What is frozen water called?": "ice",
}
_QUERY = "model=any&max_turn_tokens=16"  # so that no answer runs into the next question
_FRAME_S, _PATIENCE_S, _QUIET_S = 0.02, 15, 1.0


def played(pieces: Sequence[tuple[float, Samples]]) -> tuple[float, float, int] | None:
    """When a reply's sound begins and ends at a player that buffers `JITTER_BUFFER_S`, and how often that runs dry."""
    audible = [at for at, (_, samples) in enumerate(pieces) if np.abs(samples).max(initial=0) >= AUDIBLE_LEVEL]
    if not audible:
        return None
    arrival, first = pieces[audible[0]]
    free_at, gaps = arrival + JITTER_BUFFER_S, 0
    began = free_at + int(np.argmax(np.abs(first) >= AUDIBLE_LEVEL)) / OUTPUT_RATE
    for arrival, samples in pieces[audible[0] : audible[-1] + 1]:
        gaps, free_at = gaps + (arrival > free_at), max(free_at, arrival) + len(samples) / OUTPUT_RATE
    return began, free_at, gaps


class _Call:
    def __init__(self) -> None:
        self.microphone, self.clock = Player(), asyncio.get_running_loop().time
        self.pieces: list[tuple[float, Samples]] = []
        self.events: list[dict[str, Any]] = []

    def on_sound(self, samples: Samples) -> None:
        self.pieces.append((self.clock(), samples))

    def on_text(self, text: str | bytes) -> None:
        self.events.append(event := orjson.loads(text))
        if event["type"] == "response.output_audio.delta":
            self.on_sound(decode_pcm16(base64.b64decode(event["delta"])))

    async def ask(self, question: Samples) -> tuple[str, int | None, int]:
        """The answer's text, its latency and its gaps."""
        self.pieces, self.events = [], []
        self.microphone.add(question)
        ended = self.clock() + np.flatnonzero(np.abs(question) >= AUDIBLE_LEVEL)[-1] / OUTPUT_RATE
        while True:
            await asyncio.sleep(_QUIET_S / 2)
            sound, is_done = played(self.pieces), any(event["type"] == "response.done" for event in self.events)
            if self.clock() > (sound[1] + _QUIET_S if sound and is_done else ended + _PATIENCE_S):
                break
        text = "".join(event["delta"] for event in self.events if event["type"].endswith("audio_transcript.delta"))
        return text, round(1000 * (sound[0] - ended)) if sound else None, sound[2] if sound else 0


@asynccontextmanager
async def _by_websocket(address: Address, call: _Call) -> AsyncIterator[None]:
    async def speak() -> None:
        due_at = call.clock()
        while True:
            await asyncio.sleep((due_at := due_at + _FRAME_S) - call.clock())
            audio = base64_text(encode_pcm16(call.microphone.next_frame()))
            await send(socket, "input_audio_buffer.append", audio=audio)

    async def listen() -> None:
        async for text in socket:
            call.on_text(text)

    async with open_socket(address, address.socket_url(f"/v1/realtime?{_QUERY}")) as socket:
        tasks = [asyncio.create_task(speak()), asyncio.create_task(listen())]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()


@asynccontextmanager
async def _by_webrtc(address: Address, call: _Call) -> AsyncIterator[None]:
    peer = PeerCall(call.microphone, NEAR, call.on_sound)
    try:
        peer.channel.on("message", call.on_text)
        await peer.accept((await peer.offer(address, _QUERY)).replace("127.0.0.1", FAR))
        yield
    finally:
        await peer.connection.close()


async def converse(server: Address, transport: str, loss: float, speech: Sequence[Samples]) -> AsyncIterator[LinkTrial]:
    call, address = _Call(), replace(server, root=server.root.replace("127.0.0.1", FAR))
    async with (_by_webrtc if transport == "webrtc" else _by_websocket)(address, call):
        async with asyncio.timeout(_PATIENCE_S):
            while not call.events:  # noqa: ASYNC110
                await asyncio.sleep(_FRAME_S)
        await asyncio.sleep(2 * _QUIET_S)  # the call starts with its first audio
        for (question, word), samples in zip(QUESTIONS.items(), speech, strict=True):
            text, latency_ms, gaps = await call.ask(samples)
            right = latency_ms is not None and re.search(rf"\b{word}", text.lower()) is not None
            yield LinkTrial(transport, loss, question, text, right, latency_ms, gaps)
