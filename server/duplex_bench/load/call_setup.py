"""Opens the calls of a run, and takes them to the point at which they start to stream."""

import asyncio
import random
import time
from base64 import b64encode
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, cast

import orjson

from duplex_bench.client.address import Address, ask_status
from duplex_bench.client.connection import OPEN_TIMEOUT_S, Connection, leave_queue
from duplex_bench.client.events import Event, Notice, Queued, TurnEnd, UnitDone
from duplex_bench.errors import BenchError, CallFailedError, CallRefusedError
from duplex_bench.simulation.call_log import CallLog
from duplex_bench.simulation.caller import BROWSER_EXTENSIONS, BrowserCaller, Caller, WebRtcCaller
from duplex_bench.simulation.clips import SILENT_UNIT, EncodedClip, camera_frame
from duplex_bench.simulation.conversation import Conversation, Speech
from duplex_bench.simulation.plan import FILL_UNITS, Plan
from duplex_bench.simulation.player import Player, Room
from duplex_bench.simulation.track_player import TrackPlayer
from duplex_model.resources import ASSETS
from duplex_model.speech.media import read_audio

if TYPE_CHECKING:
    from duplex_bench.client.webrtc import WebRtcConnection

NOT_GRANTED = "not granted"
RETRY_S = 1.0
_ADMISSION_S = 300.0  # for a server that raises its limit step by step
_NOT_ON_WEBRTC = ("audio", "resume")
_MOST_WORDS = 1000  # within the server's limits on a text

clock = time.perf_counter  # the same in every process, and finer than the event loop's
_read_once = cache(read_audio)

Sources = Sequence[EncodedClip] | Speech


def new_voice(number: int, samples: int | None = None) -> str:
    """The shipped voice at a loudness of its own, which a server must treat as a voice that it has not met."""
    voice = _read_once(ASSETS / "default_voice.wav")[:samples]
    return b64encode((voice * (1 - (number + 1) / 2**18)).astype("<f4").tobytes()).decode()


@dataclass(frozen=True)
class CallOpener:
    address: Address
    plan: Plan
    sources: Sources
    free_slots: int  # of the server, before the run
    extensions: Mapping[str, object] = field(default_factory=BROWSER_EXTENSIONS.copy)  # if the plan has them

    def new_log(self, call: int, *, own_voice: bool) -> CallLog:
        plan, delay_ms = self.plan, self.plan.echo_delay_ms(call)
        room, rng = None if delay_ms is None else Room(delay_ms), random.Random(f"{plan.seed}/{call}/jitter")
        player = Player(plan.player_buffer_ms, room=room, jitter_ms=plan.jitter_ms, rng=rng)
        if plan.webrtc:
            player = TrackPlayer(plan.player_buffer_ms, track_room=room)
        return CallLog(call, own_voice=own_voice, player=player)

    async def open(self, log: CallLog, all_open: Callable[[], Awaitable[object]] | None = None) -> Caller | None:
        """Opens a call, awaits `all_open`, and then fills the call's context. A failure goes into the log."""
        connection = None
        try:
            connection = await self._connect_while_there_is_room(log)
        except CallFailedError as error:
            log.fail(error)
        if all_open:
            await all_open()
        if connection is None:
            return None
        try:
            await self._fast_forward(connection, log)
        except CallFailedError as error:
            log.fail(error)
            await connection.close()
            return None
        return self.caller(connection, log)

    async def connect(self, log: CallLog, on_queued: Callable[[Queued], object]) -> Connection:
        """One attempt. Raises `CallFailedError`."""
        plan, clip, began_s = self.plan, self._clip(log), clock()
        payload: dict[str, object] = {"config": plan.call_config(log.call)}
        if plan.prompt is not None:
            payload["system_prompt"] = plan.prompt
        if log.own_voice:
            payload["ref_audio_base64"] = new_voice(log.call)
        asked = {name: value for name, value in self.extensions.items() if not (plan.webrtc and name in _NOT_ON_WEBRTC)}
        asked = (asked if plan.extensions else {}) | ({"lead": True} if plan.follows_lead else {})
        if asked:
            payload["extensions"] = asked
        opened = await self._open(payload, clip.has_video if clip else plan.camera, on_queued)
        log.open_ms = round(1000 * (clock() - began_s), 2)
        if asked:
            if opened.granted.get("audio") != asked.get("audio"):
                await opened.close()
                raise CallFailedError("the server did not grant Opus both ways")
            log.warnings.update(f"{NOT_GRANTED}: {name}" for name in asked if not opened.granted.get(name))
        return opened

    def caller(self, connection: Connection, log: CallLog) -> Caller:
        plan = self.plan
        if not isinstance(self.sources, Speech):
            return Caller(connection, self.sources[log.call % len(self.sources)], plan, log, clock)
        conversation = Conversation(self.sources, plan, log.call, log.units_due(plan))
        log.said = conversation.utterances
        if plan.webrtc:
            return WebRtcCaller(cast("WebRtcConnection", connection), conversation, plan, log, clock)
        if plan.extensions:
            return BrowserCaller(connection, conversation, plan, log, clock, camera_frame() if plan.camera else None)
        return Caller(connection, conversation, plan, log, clock)

    async def _open(self, payload: dict[str, object], video: bool, on_queued: Callable[[Queued], object]) -> Connection:
        if not self.plan.webrtc:
            half_duplex = self.plan.half_duplex
            return await Connection.open(self.address, video, payload, half_duplex=half_duplex, on_queued=on_queued)
        from duplex_bench.client.webrtc import WebRtcConnection

        await (connection := WebRtcConnection(self.address)).start(payload, on_queued)
        return connection

    def _clip(self, log: CallLog) -> EncodedClip | None:
        return None if isinstance(self.sources, Speech) else self.sources[log.call % len(self.sources)]

    async def _connect_while_there_is_room(self, log: CallLog) -> Connection:
        """A server may admit calls more slowly than they arrive. A call gives up only once every slot is taken."""

        def on_queued(queued: Queued) -> None:
            if not self._has_room():
                leave_queue(queued)

        deadline_s = clock() + _ADMISSION_S
        while True:
            try:
                return await self.connect(log, on_queued)
            except CallRefusedError as error:
                final = error.code in ("key_limit", "queued") or error.retry_after_s is None
                if final or clock() > deadline_s or not self._has_room():
                    raise
            await asyncio.sleep(RETRY_S)

    def _has_room(self) -> bool:
        if self.plan.calls + self.plan.visitors <= self.free_slots:
            return True
        try:
            return ask_status(self.address).free_slots > 0
        except BenchError:
            return False

    async def _fast_forward(self, connection: Connection, log: CallLog) -> None:
        """Faster than real time, audio moves the audio encoder through its cycle, and text then fills the context."""

        async def send_unit(message: bytes) -> int:
            await connection.send(message)
            done, _ = await await_unit(connection.receive, log.warnings)
            log.units_ahead += 1
            return int(done.metrics.get("kv_cache_length", 0))

        tokens, clip = 0, self._clip(log)
        for _ in range(self.plan.seconds_ahead(log.call)):
            tokens = await send_unit(clip.first_second if clip else SILENT_UNIT)
        if self.plan.start == "full":
            words, target = 1, self.plan.fill_tokens(log.call)
            for left in reversed(range(FILL_UNITS)):
                message = {"type": "input.standalone", "contents": [{"kind": "text", "text": "a " * words}]}
                before, tokens = tokens, await send_unit(orjson.dumps(message))
                # Only the server knows its tokenizer, so each text is scaled by what the last one added.
                scale = (target - tokens) / max(1, left) / (tokens - before) if tokens > before else 0
                words = min(max(1, round(words * scale)), _MOST_WORDS)


async def await_unit(receive: Callable[[], Awaitable[Event]], warnings: Counter[str]) -> tuple[UnitDone, int]:
    """Returns the next unit's result, and how many turns ended before it."""
    turns = 0
    try:
        async with asyncio.timeout(OPEN_TIMEOUT_S):
            while not isinstance(event := await receive(), UnitDone):
                turns += isinstance(event, TurnEnd)
                if isinstance(event, Notice):
                    warnings[str(event)] += 1
    except TimeoutError:
        raise CallFailedError(f"a unit was unanswered after {OPEN_TIMEOUT_S:g} s") from None
    return event, turns
