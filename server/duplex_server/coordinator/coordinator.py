"""The one place for what calls share, whichever front end carries them.

The main process has the `Coordinator`. A front end in another process reaches it through a `RemoteCoordinator`, which
has the same methods.
"""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, TypeVar, cast

from duplex_model.engine import INPUT_RATE, EngineInfo, Recognised, Samples
from duplex_model.fairness import FairQueue
from duplex_model.isolation import Bounds
from duplex_model.speech.partial_transcript import PartialTranscript
from duplex_server import limits
from duplex_server.auth.keys import Owner
from duplex_server.coordinator.admission import Admission, OnQueued
from duplex_server.coordinator.calls import CallDirectory
from duplex_server.coordinator.overload import OverloadControl
from duplex_server.coordinator.recognisers import RecogniserPool
from duplex_server.coordinator.stream_tokens import StreamTokens
from duplex_server.coordinator.turn_models import TurnModelPool
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.ipc.pool import WorkerPool
from duplex_server.ipc.rpc import Peer
from duplex_server.ipc.worker import vitals_of
from duplex_server.telemetry.latency import Timing
from duplex_server.telemetry.metrics import CounterName, Metrics, Status
from duplex_server.telemetry.playout import RecentLags, ServerLags

_STAGGER_S = 0.04
_MEDIA_WORKERS = 2
_SHORT_SPEECH_SAMPLES = 8 * INPUT_RATE
_SPEECH_BOUNDS = Bounds("The speech", cpu_seconds=300, memory_bytes=None, urgent=False)  # its length bounds it

T = TypeVar("T")


class Coordinator:
    def __init__(self, max_queue: int) -> None:
        self.metrics = Metrics()
        self.admission = Admission(max_queue, self.metrics.queue_wait.observe)
        self.recognisers = RecogniserPool()  # replaced once the engine has loaded
        self.turn_models = TurnModelPool()  # likewise
        self.media = WorkerPool(_MEDIA_WORKERS)
        self.front_end_of: dict[str, int] = {}  # each call's, from the queue on; 0 is the main process
        self.calls = CallDirectory(self.front_end_of)
        self.vitals: dict[str, Mapping[str, float]] = {}  # by process
        self.publish_lags: Callable[[RecentLags], None] = lambda lags: None  # to the front ends
        self._lags = ServerLags()
        self._stream_tokens = StreamTokens()
        self._overload: OverloadControl | None = None
        self._slots = 0
        self._last_start_s = -math.inf
        self._tool_passes = FairQueue(limits.TOOL_PASSES, keeps_one_free=True)

    def open(self, engine: EngineInfo) -> None:
        self._overload, self._slots = OverloadControl(engine), engine.max_calls
        self._apply_limit(engine, self._overload)

    def close(self, refusal: EndOfCallError) -> None:
        self._overload, self._slots = None, 0 if refusal.cause is Cause.ENGINE_LOST else self._slots
        self.admission.close(refusal)

    async def keep_limit_updated(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.vitals["media"] = vitals_of("media_workers", self.media.workers)
            self.vitals["recognisers"] = self.recognisers.vitals()
            self.vitals["turn_models"] = self.turn_models.vitals()
            self.publish_lags(self._lags.update(self.admission.calls))
            if (control := self._overload) and (engine := self.admission.engine):
                control.update(self.admission.calls, self._all_vitals(), self.recognisers.wait_s)
                self._apply_limit(engine, control)

    def _apply_limit(self, engine: EngineInfo, control: OverloadControl) -> None:
        self.admission.open(engine, control.limit, overloaded=control.overloaded)

    # What follows is for front ends.

    @asynccontextmanager
    async def slot(
        self, owner: Owner, call_id: str, front_end: int = 0, on_queued: OnQueued | None = None
    ) -> AsyncIterator[None]:
        """Raises `EndOfCallError`."""
        self.front_end_of[call_id] = front_end
        try:
            async with self.admission.slot(owner, on_queued):
                yield
        finally:
            del self.front_end_of[call_id]

    async def stagger(self) -> None:
        """Spaces out calls that arrive together. Otherwise their units would always be due at the same moment."""
        now = asyncio.get_running_loop().time()
        self._last_start_s = now + max(0, self._last_start_s + _STAGGER_S - now) % 1
        await asyncio.sleep(self._last_start_s - now)

    def tool_pass_slot(self) -> AbstractAsyncContextManager[object]:
        """Tool passes compete with live calls for the model, so only a few run at once."""
        return self._tool_passes.place()

    async def run_media(self, work: Callable[[], T], bounds: Bounds) -> T:
        return await self.media.run(work, bounds)

    async def transcribe_partial(self, samples: Samples, language: str | None) -> PartialTranscript | None:
        return await self.recognisers.transcribe_partial(samples, language)

    async def recognise(self, samples: Samples, language: str | None, awaited: bool) -> Recognised | None:
        return await self.recognisers.recognise(samples, language, awaited)

    async def transcribe_upload(self, samples: Samples, language: str | None) -> str | None:
        """Long speech would keep a recogniser from live calls for seconds, so it goes to a worker of low priority."""
        if (apart := self.recognisers.apart) and len(samples) > _SHORT_SPEECH_SAMPLES:
            return (await self.media.run(partial(apart, samples, language), _SPEECH_BOUNDS)).text
        words = await self.recognise(samples, language, True)
        return words.text if words else None

    async def end_of_turn_probability(self, samples: Samples) -> float | None:
        return await self.turn_models.probability(samples)

    async def live_calls(self, owner: str) -> list[dict[str, Any]]:
        return await self.calls.live(owner)

    async def transcript(self, owner: str, call_id: str) -> bytes:
        return await self.calls.transcript(owner, call_id)

    async def hang_up(self, owner: str, call_id: str) -> None:
        await self.calls.hang_up(owner, call_id)

    def on_call_ended(self, owner: str, call_id: str, transcript: bytes, webhook: str | None) -> None:
        self.calls.on_ended(owner, call_id, transcript, webhook)

    async def issue_stream_token(self, call_id: str, claims: bytes) -> str | None:
        return self._stream_tokens.issue(call_id, claims, self.admission.free_slots)

    async def redeem_stream_token(self, token: str) -> bytes:
        return self._stream_tokens.redeem(token)

    async def ready_engine(self) -> EngineInfo:
        """Raises `EndOfCallError` while no calls are admitted."""
        return self.admission.ready_engine()

    async def status(self) -> Status:
        admission, control = self.admission, self._overload
        return Status(
            engine=admission.engine,
            why_closed=admission.why_closed,
            calls=admission.calls,
            slots=self._slots,
            limit=control.limit if control else admission.limit,
            waiting=admission.waiting,
            overloaded=control.overloaded if control else admission.overloaded,
            load_ratios=control.ratios if control else {},
            vitals=self._all_vitals(),
            recognisers=self.recognisers.ready,
            turn_models=self.turn_models.ready,
        )

    async def metrics_text(self) -> bytes:
        return self.metrics.text(await self.status())

    def count(self, name: CounterName, *labels: str) -> None:
        self.metrics.count(name, *labels)

    def on_timing(self, timing: Timing) -> None:
        self.metrics.on_timing(timing)
        self._lags.on_timing(timing)
        if self._overload:
            self._overload.on_timing(timing)

    def on_vitals(self, process: str, vitals: Mapping[str, float]) -> None:
        self.vitals[process] = vitals

    def _all_vitals(self) -> dict[str, float]:
        return {name: value for each in self.vitals.values() for name, value in each.items()}


class RemoteCoordinator:
    def __init__(self, peer: Peer) -> None:
        self._peer = peer

    def slot(
        self, owner: Owner, call_id: str, front_end: int, on_queued: OnQueued | None = None
    ) -> AbstractAsyncContextManager[None]:
        return self._peer.enter("slot", owner, call_id, front_end, on_progress=on_queued)

    async def stagger(self) -> None:
        await self._peer.call("stagger")

    def tool_pass_slot(self) -> AbstractAsyncContextManager[object]:
        return self._peer.enter("tool_pass_slot")

    async def run_media(self, work: Callable[[], T], bounds: Bounds) -> T:
        return cast(T, await self._peer.call("run_media", work, bounds))

    async def transcribe_partial(self, samples: Samples, language: str | None) -> PartialTranscript | None:
        return cast(PartialTranscript | None, await self._peer.call("transcribe_partial", samples, language))

    async def recognise(self, samples: Samples, language: str | None, awaited: bool) -> Recognised | None:
        return cast(Recognised | None, await self._peer.call("recognise", samples, language, awaited))

    async def transcribe_upload(self, samples: Samples, language: str | None) -> str | None:
        return cast(str | None, await self._peer.call("transcribe_upload", samples, language))

    async def end_of_turn_probability(self, samples: Samples) -> float | None:
        return cast(float | None, await self._peer.call("end_of_turn_probability", samples))

    async def live_calls(self, owner: str) -> list[dict[str, Any]]:
        return cast(list[dict[str, Any]], await self._peer.call("live_calls", owner))

    async def transcript(self, owner: str, call_id: str) -> bytes:
        return cast(bytes, await self._peer.call("transcript", owner, call_id))

    async def hang_up(self, owner: str, call_id: str) -> None:
        await self._peer.call("hang_up", owner, call_id)

    def on_call_ended(self, owner: str, call_id: str, transcript: bytes, webhook: str | None) -> None:
        self._peer.notify("on_call_ended", owner, call_id, transcript, webhook)

    async def issue_stream_token(self, call_id: str, claims: bytes) -> str | None:
        return cast(str | None, await self._peer.call("issue_stream_token", call_id, claims))

    async def redeem_stream_token(self, token: str) -> bytes:
        return cast(bytes, await self._peer.call("redeem_stream_token", token))

    async def ready_engine(self) -> EngineInfo:
        return cast(EngineInfo, await self._peer.call("ready_engine"))

    async def status(self) -> Status:
        return cast(Status, await self._peer.call("status"))

    async def metrics_text(self) -> bytes:
        return cast(bytes, await self._peer.call("metrics_text"))

    def count(self, name: CounterName, *labels: str) -> None:
        self._peer.notify("count", name, *labels)

    def on_timing(self, timing: Timing) -> None:
        self._peer.notify("on_timing", timing)

    def on_vitals(self, process: str, vitals: Mapping[str, float]) -> None:
        self._peer.notify("on_vitals", process, vitals)
