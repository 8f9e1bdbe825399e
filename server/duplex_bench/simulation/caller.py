"""Callers that stream a microphone's audio in real time and log the answers."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from duplex_bench.client.connection import Connection, Traffic
from duplex_bench.client.events import IMAGE, OPUS, Audio
from duplex_bench.client.opus import PACKET_MS, TRACK_PACKET_MS, MicrophoneEncoder
from duplex_bench.errors import CallFailedError
from duplex_bench.simulation.call_log import CallLog
from duplex_bench.simulation.clips import SILENT_UNIT, UNIT_SAMPLES, EncodedClip, append_message
from duplex_bench.simulation.conversation import Conversation
from duplex_bench.simulation.plan import Plan
from duplex_bench.simulation.player import Room
from duplex_bench.simulation.track_player import TrackPlayer
from duplex_model.engine import INPUT_RATE

if TYPE_CHECKING:
    from duplex_bench.client.webrtc import WebRtcConnection

ANSWER_TIMEOUT_S = 10.0  # how long answers may still come after the last unit was due to be sent
BROWSER_EXTENSIONS = {
    "audio": {"input": "opus", "output": "opus", "frame_ms": PACKET_MS},
    "playback": True,
    "transcripts": True,
    "pause": True,
    "resume": True,
}
_MOST_AHEAD_MS = 200  # more would hold up the other calls' sends

Clock = Callable[[], float]


@dataclass
class Caller:
    """A plain caller, which sends float32 audio in JSON and uses no extension."""

    connection: Connection
    source: EncodedClip | Conversation
    plan: Plan
    log: CallLog
    clock: Clock

    async def run(self, start_s: float, *, goodbye: bool = True) -> None:
        """Runs the call to its end, and logs any failure. Without `goodbye`, the socket is dropped in mid-unit."""
        opens_s, units = start_s + self.log.opens_s(self.plan), self.log.units_due(self.plan)
        sending = asyncio.create_task(self._send(start_s, opens_s, units))
        try:
            async with asyncio.timeout(opens_s + units + ANSWER_TIMEOUT_S - self.clock()):
                await self._receive(start_s, units)
                if not goodbye:
                    await self.connection.send(SILENT_UNIT)
                    await self.connection.close(goodbye=False)
        except TimeoutError:
            self.log.fail(CallFailedError(f"units were unanswered {ANSWER_TIMEOUT_S:g} s after the last was due"))
        except CallFailedError as error:
            self.log.fail(error)
        finally:
            sending.cancel()
            # A send fails only on a closed connection, and the receiver has the server's own reason for that.
            with suppress(asyncio.CancelledError, CallFailedError):
                await sending
            await self.connection.close()

    async def _send(self, start_s: float, opens_s: float, units: int) -> None:
        """A chunk is due when a microphone would have filled it. Times are absolute: delays never add up."""
        log, traffic, sent_samples = self.log, self.connection.traffic, 0
        before = replace(traffic)
        while len(log.units) < units:
            message = self._message(sent_samples, opens_s - start_s + sent_samples / INPUT_RATE)
            sent_samples += self.plan.chunk_samples
            due_s = opens_s + sent_samples / INPUT_RATE
            await asyncio.sleep(max(0.0, due_s - self.clock()))
            now_s = self.clock()
            # Lag runs from the audio clock, so a blocked or late send counts. A timer can also fire a little early.
            captured_s = min(due_s, now_s) - start_s
            if sent_samples // UNIT_SAMPLES > len(log.units):
                log.unit_sent(captured_s)
            if self.plan.half_duplex:
                log.chunks_sent_s.append(captured_s)
            measured = sent_samples > self.plan.warmup_s * UNIT_SAMPLES
            if measured:
                log.send_delays_ms.append(1000 * max(0.0, now_s - due_s))
            await self._write(message, now_s - start_s)
            if measured:
                log.longest_write_ms = max(log.longest_write_ms, 1000 * (self.clock() - now_s))
                log.traffic = Traffic(traffic.up - before.up, traffic.down - before.down)
            else:
                before = replace(traffic)

    def _message(self, first: int, from_s: float) -> bytes:
        """The chunk that begins at sample `first` of the call, which is `from_s` after the run's start."""
        if isinstance(self.source, Conversation):
            return append_message(self.source.read(first, self.plan.chunk_samples))
        return self.source.message(first // self.plan.chunk_samples)

    async def _write(self, message: bytes, at_s: float) -> None:
        await self.connection.send(message)

    async def _receive(self, start_s: float, units: int) -> None:
        cancelled = 0
        while self.log.answered < units:
            event = await self.connection.receive()
            self.log.add(event, start_s)
            if self.plan.half_duplex and isinstance(event, Audio) and len(self.log.reply_starts) > cancelled:
                cancelled = len(self.log.reply_starts)
                await self.connection.send(b'{"type":"response.cancel"}')  # or the next turn would wait for this reply
            if len(self.log.units) >= self.plan.warmup_s:
                self.log.events[type(event).__name__] += 1


@dataclass
class BrowserCaller(Caller):
    """Does what the web page does: sends Opus, reports its playback, and has that playback in its microphone."""

    source: Conversation
    frame: bytes | None = None  # a JPEG to send with each unit
    # Encoding is most of the load generator's work. A lower complexity nearly halves it, at the same bit rate.
    _encoder: MicrophoneEncoder = field(default_factory=partial(MicrophoneEncoder, complexity=1))
    _packets: list[bytes] = field(default_factory=list)
    _frames_sent: int = 0

    def _message(self, first: int, from_s: float) -> bytes:
        """The echo is known as far ahead as its delay, and packets cost less when several are encoded together."""
        if not self._packets:
            room, packet_ms = self._room(), self.plan.chunk_ms
            assert room
            count = self.plan.chunk_samples * max(1, min(room.delay_ms, _MOST_AHEAD_MS) // packet_ms)
            self._packets = self._encoder.encode(
                (self.source.read(first, count) + room.echo(from_s, count)).clip(-1, 1)
            )
        return self._packets.pop(0)

    def _room(self) -> Room | None:
        return self.log.player.room

    async def _write(self, message: bytes, at_s: float) -> None:
        await self.connection.send_frame(OPUS, message)
        if self.frame and self._frames_sent <= len(self.log.units):
            self._frames_sent += 1
            await self.connection.send_frame(IMAGE, self.frame)
        if progress := self.log.player.due_ack(at_s):
            await self.connection.send(b'{"type":"playback.ack","reply":%d,"played_ms":%d}' % progress)


@dataclass
class WebRtcCaller(BrowserCaller):
    """A browser whose audio is on tracks. The server is its player, so it reports no playback."""

    connection: "WebRtcConnection"
    _encoder: MicrophoneEncoder = field(default_factory=partial(MicrophoneEncoder, 1, TRACK_PACKET_MS))

    async def run(self, start_s: float, *, goodbye: bool = True) -> None:
        player = self._player()
        self.connection.on_sound = lambda samples: player.on_track(self.clock() - start_s, samples)
        await super().run(start_s, goodbye=goodbye)

    def _player(self) -> TrackPlayer:
        assert isinstance(self.log.player, TrackPlayer)
        return self.log.player

    def _room(self) -> Room | None:
        return self._player().track_room

    async def _write(self, message: bytes, at_s: float) -> None:
        self.connection.send_packet(message)
