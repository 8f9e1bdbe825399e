"""One caller's call from the queue to the goodbye, whatever the protocol or the engine."""

import asyncio
import logging
import secrets
from contextlib import AsyncExitStack

from duplex_model.engine import INPUT_RATE, Audio, Notice, Usage
from duplex_model.errors import BadInputError, EngineFaultError, EngineFullError, EngineLostError
from duplex_server import limits
from duplex_server.auth.keys import ANYONE, Owner
from duplex_server.errors import RESTART_RETRY_S, Cause, EndOfCallError
from duplex_server.events import (
    Admitted,
    Ended,
    Event,
    HangUp,
    Observer,
    ProtocolOutput,
    Queued,
    Request,
    Resume,
    Socket,
    Start,
    Started,
    WireProtocol,
)
from duplex_server.session.chat_mode import Chats
from duplex_server.session.context import Facilities, Services
from duplex_server.session.presence import Presence
from duplex_server.session.spoken_call import SpokenCall
from duplex_server.session.task_scope import TaskScope
from duplex_server.session.timeouts import TimeLimits
from duplex_server.telemetry import logs
from duplex_server.telemetry.metrics import CallMetrics
from duplex_server.transports.early_messages import EarlyMessages
from duplex_server.transports.rate_limiter import RateLimiter
from duplex_server.transports.resumable import ResumableConnection

log = logging.getLogger(__name__)

_LEAST_SOUND_SAMPLES = INPUT_RATE // 500  # a message with less counts as any other event
_LEAST_SOUND_BYTES = 100


class Call:
    """One task reads the line and one the engine. The first `end` stops every task."""

    def __init__(self, socket: Socket, adapter: WireProtocol, owner: Owner = ANYONE) -> None:
        self.id, self.owner = secrets.token_hex(8), owner
        self._adapter = adapter
        self._line = ResumableConnection(socket, adapter, lambda: self._presence.check() if self._presence else None)
        self._life = TaskScope(self._end_of)
        self._early = EarlyMessages(self._line.receive, adapter)
        self._watchers: list[Observer] = []
        self._body: SpokenCall | Chats | None = None
        self._presence: Presence | None = None

    async def run(self, facilities: Facilities) -> None:
        logs.CALL_ID.set(self.id)
        began = asyncio.get_running_loop().time()
        async with AsyncExitStack() as held:
            self._life.spawn(self._serve(facilities, held))
            try:
                await self._life.wait()
            finally:
                end = await self._life.close(EndOfCallError(Cause.SHUTDOWN))  # if this task was cancelled
                if self._body:
                    await self._body.close()
                ended = Ended(end.cause, str(end), self._body.usage if self._body else Usage(), end.retry_after_s)
                self._show(ended)
        # The slot is free by now, so a caller who redials on hearing the goodbye gets it.
        cause, seconds = end.cause.name.lower(), round(asyncio.get_running_loop().time() - began, 1)
        facilities.metrics.calls_ended.labels(cause).inc()
        logs.calls.info("Call ended", extra=logs.fields(cause=cause, seconds=seconds, key=self.owner.name))
        await self._line.close(ended, end.cause)

    def end(self, cause: Cause, message: str = "", retry_after_s: int | None = None) -> None:
        self._life.end(EndOfCallError(cause, message, retry_after_s))

    def warn(self, notice: Notice) -> None:
        """Without waiting for a caller who may not be reading."""
        if self._watchers:  # it has a slot
            self._life.spawn(self._tell(notice))

    async def resume(self, socket: Socket, request: Resume) -> bool:
        """False if the token is refused. Otherwise this returns when the call has done with `socket`."""
        if self._life.over or not self._presence or not self._line.redeem(request.token):
            return False
        logs.CALL_ID.set(self.id)
        logs.calls.info("Call resumed")
        try:
            await self._line.take_over(socket, request.last_seq, self._presence.come_back)
        except EndOfCallError as error:
            self.end(error.cause, str(error))
        await self._line.done_with(socket)
        return True

    def _end_of(self, error: BaseException) -> EndOfCallError:
        """A new error, since the traceback of a raised one holds the call's frames."""
        match error:
            case EndOfCallError():
                return EndOfCallError(error.cause, str(error), error.retry_after_s)
            case BadInputError():
                return EndOfCallError(Cause.BAD_REQUEST, str(error))
            case EngineFullError():
                return EndOfCallError(Cause.FULL, str(error), 1)
            case EngineLostError():
                return EndOfCallError(Cause.ENGINE_LOST, str(error), RESTART_RETRY_S)
            case EngineFaultError():
                return EndOfCallError(Cause.FAULT, str(error))
        log.error("Call failed", exc_info=error, extra=logs.fields(call=self.id))
        return EndOfCallError(Cause.FAULT, f"The server failed. Its log has the cause under call {self.id}.")

    def _show(self, event: Event) -> None:
        for watcher in self._watchers:
            watcher.pass_on(event)

    async def _tell(self, event: Event) -> None:
        self._show(event)
        await self._line.send(event)

    async def _serve(self, facilities: Facilities, held: AsyncExitStack) -> None:
        engine = await held.enter_async_context(facilities.admission.slot(self.owner, self._tell_place))
        await self._early.stop()
        time_limits = TimeLimits(facilities.options.idle_seconds, facilities.options.max_call_seconds)
        self._watchers = [time_limits, CallMetrics(facilities.metrics)]
        self._life.spawn(time_limits.watch_idleness(self.warn))
        self._life.spawn(time_limits.watch_length(self.warn))
        if self._adapter.starts_promptly:
            self._life.spawn(self._expect_start())
        await self._tell(Admitted(facilities.ears.describe(engine.info), facilities.recordings.on))
        await self._read_caller(Services(engine, facilities, self.owner.name, self._tell, self._life.spawn))

    async def _tell_place(self, queued: Queued) -> None:
        self._early.start(self._life.spawn)
        await self._tell(queued)

    async def _expect_start(self) -> None:
        await asyncio.sleep(limits.START_TIMEOUT_S)
        if not self._body:
            reason = f"The call was not started within the limit of {limits.START_TIMEOUT_S:g} s."
            raise EndOfCallError(Cause.NEVER_STARTED, reason)

    async def _read_caller(self, services: Services) -> None:
        meter = RateLimiter()
        while True:
            message = await self._early.receive()
            if self._presence and self._presence.held:
                await self._presence.hold_if_absent()
            requests = samples = 0
            for request in self._adapter.decode(message):
                requests, samples = requests + 1, samples + (len(request.samples) if isinstance(request, Audio) else 0)
                await self._take(services, request)
            kept_sound = not requests and len(message) >= _LEAST_SOUND_BYTES  # by the adapter, for a later commit
            await meter.take(len(message), is_sound=kept_sound or samples >= _LEAST_SOUND_SAMPLES)

    async def _take(self, services: Services, request: Request) -> None:
        if self._presence and self._presence.ignores(request):
            return
        for watcher in self._watchers:
            watcher.take(request)
        if isinstance(request, HangUp):
            raise EndOfCallError(Cause.HUNG_UP, request.reason)
        if isinstance(request, Start):
            await self._start(services, request)
        elif isinstance(request, Notice | ProtocolOutput):
            await self._tell(request)
        elif isinstance(request, Resume):
            await self._tell(Notice("unknown_event", "A request to resume belongs on a connection opened for that."))
        elif self._presence:
            await self._presence.take(request)
        elif isinstance(self._body, Chats):
            await self._body.take(request)
        else:
            await self._tell(Notice("not_started", "Input before the call's start is ignored."))

    async def _start(self, services: Services, start: Start) -> None:
        if self._body:
            await self._tell(Notice("already_started", "The call has started, and keeps its first options."))
            return
        body = self._body = (Chats if start.chats else SpokenCall)(services, start)
        notices = await body.open()
        logs.calls.info("Call started", extra=logs.fields(key=self.owner.name))
        if isinstance(body, SpokenCall):
            self._presence = Presence(services, self._line, body)
            self._watchers += body.record(self.id)
        await self._tell(Started(self.id, body.info, body.usage, self._line.keep() if start.resumable else None))
        for notice in notices:
            await self._tell(notice)
        if isinstance(body, SpokenCall):
            self._life.spawn(body.run())
        if self._presence and start.resumable:
            self._life.spawn(self._presence.keep_in_touch())
