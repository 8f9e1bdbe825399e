"""Interrupts a story in a Live call, and times the silence at a player that plays whatever it is sent."""

import asyncio
import base64
import itertools
from dataclasses import dataclass

import numpy as np
import soxr
from websockets.asyncio.client import ClientConnection

from duplex_bench.client.address import Address
from duplex_bench.client.connection import open_socket
from duplex_bench.suites.agent.events import receive, send
from duplex_bench.suites.turns.clips import Clip
from duplex_model.engine import INPUT_RATE, OUTPUT_RATE, Samples
from duplex_server.media.audio_codecs import decode_pcm16, encode_pcm16
from duplex_server.protocols.wire_json import base64_text

STORY = "Tell me a long story about the sea."
_CHUNK = OUTPUT_RATE // 25
_SILENCE_S = 0.6  # longer than a pause between sentences
_INTO_REPLY_S, _WATCHED_S, _PATIENCE_S = 1.0, 3.0, 60


@dataclass(frozen=True)
class LiveTrial:
    words: str
    silent_ms: float | None  # from the onset. None: the reply went on, or had ended before


class Player:
    """Each piece plays when it arrives, or when the one before it ends."""

    def __init__(self) -> None:
        self.sounds: list[tuple[float, float]] = []  # of each piece, from its first sample that is not zero to its last
        self._free_at = 0.0

    def add(self, samples: Samples, now: float) -> None:
        start = max(now, self._free_at)
        self._free_at = start + len(samples) / OUTPUT_RATE
        if len(sounding := np.flatnonzero(samples)):
            self.sounds.append((start + sounding[0] / OUTPUT_RATE, start + (sounding[-1] + 1) / OUTPUT_RATE))

    def silent_from(self, onset: float) -> float | None:
        """When the sound that was under way at `onset` gave way to a long silence."""
        starts = [start for start, _ in self.sounds[1:]] + [self._free_at]
        ends = (end for (_, end), start in zip(self.sounds, starts, strict=False) if start - end >= _SILENCE_S)
        return end if (end := next(ends, onset)) > onset else None


async def interrupt(address: Address, request: Samples, clip: Clip) -> LiveTrial:
    player, clock = Player(), asyncio.get_running_loop().time
    async with open_socket(address, address.socket_url("/v1/live/sessions")) as socket:
        session = {"model": "any", "instructions": "Do as you are asked."}
        await send(socket, "session.start", session=session)
        while (await receive(socket))["type"] != "session.started":
            pass
        listening = asyncio.create_task(_listen(socket, player))
        try:
            unsent, onset, began = request, None, clock()
            for chunk in itertools.count():
                captured_at = began + chunk * _CHUNK / OUTPUT_RATE
                if onset is None and player.sounds and captured_at >= player.sounds[0][0] + _INTO_REPLY_S:
                    unsent = soxr.resample(clip.samples, INPUT_RATE, OUTPUT_RATE)
                    onset = captured_at + clip.audible[0] / INPUT_RATE
                if listening.done() or captured_at > (onset + _WATCHED_S if onset else began + _PATIENCE_S):
                    break
                await asyncio.sleep(captured_at + _CHUNK / OUTPUT_RATE - clock())
                piece, unsent = unsent[:_CHUNK], unsent[_CHUNK:]
                audio = base64_text(encode_pcm16(np.pad(piece, (0, _CHUNK - len(piece)))))
                await send(socket, "session.input_audio.append", audio=audio)
            if listening.done():
                listening.result()
        finally:
            listening.cancel()
    silent_at = player.silent_from(onset) if onset else None
    return LiveTrial(clip.words, round(1000 * (silent_at - onset)) if onset and silent_at else None)


async def _listen(socket: ClientConnection, player: Player) -> None:
    while True:
        if (event := await receive(socket))["type"] == "session.output_audio.delta":
            player.add(decode_pcm16(base64.b64decode(event["delta"])), asyncio.get_running_loop().time())
