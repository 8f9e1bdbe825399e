"""One caller's call from admission to goodbye, whatever the protocol or the engine."""

import asyncio
import logging
import secrets
from collections.abc import Coroutine
from typing import Any

from duplex_model.engine import Audio, Frames, Hold, Interrupt, Notice, Text, Usage
from duplex_model.errors import BadInputError, EngineFaultError, EngineFullError
from duplex_server import limits
from duplex_server.admission import Admission
from duplex_server.chats import Chats
from duplex_server.events import (
    Acknowledge,
    Acknowledged,
    Adapter,
    Admitted,
    Ask,
    Cause,
    Ended,
    EndOfCallError,
    HangUp,
    Owed,
    Pause,
    Played,
    Request,
    Resume,
    Socket,
    Start,
    Started,
)
from duplex_server.exchange import Exchange
from duplex_server.line import Line
from duplex_server.media import Media
from duplex_server.services import Services
from duplex_server.turn_taking.floor import Floor
from duplex_server.voices import Voices

log = logging.getLogger(__name__)

_ACKNOWLEDGE_S = 1.0
_PAUSE_WARNING_S = 30.0
_NOT_IN_A_PAUSE = (Audio, Frames, Interrupt, Played)


class Call:
    """One task reads the line and one the engine. The first `end` stops every task."""

    def __init__(self, socket: Socket, adapter: Adapter, owner: str = "") -> None:
        self.id, self.owner = secrets.token_hex(8), owner
        self._adapter = adapter
        self._line = Line(socket, adapter, lambda: self._spawn(self._hold_if_absent()))
        self._ending: asyncio.Future[tuple[Cause, str]] = asyncio.get_running_loop().create_future()
        self._tasks: set[asyncio.Task[None]] = set()
        self._body: Exchange | Chats | None = None
        self._floor: Floor | None = None
        self._pause: asyncio.Task[None] | None = None
        self._held = False

    async def run(self, admission: Admission, media: Media, voices: Voices) -> None:
        if not self._ending.done():
            try:
                with admission.slot() as engine:
                    await self._converse(
                        Services(engine, admission.ears, media, voices, self.owner, self._line.send, self._spawn)
                    )
            except EndOfCallError as refusal:
                self.end(refusal.cause, str(refusal))
        # The slot is free by now, so a caller who redials on hearing the goodbye gets it.
        cause, message = self._ending.result()
        log.info("Call %s ended: %s", self.id, cause.name.lower())
        await self._line.close(Ended(cause, message, self._body.usage if self._body else Usage()), cause)

    def end(self, cause: Cause, message: str = "") -> None:
        if not self._ending.done():
            self._ending.set_result((cause, message))

    async def resume(self, socket: Socket, request: Resume) -> bool:
        """False if the token is refused. Otherwise this returns when the call has done with `socket`."""
        if self._ending.done() or not self._floor or not self._line.redeem(request.token):
            return False
        log.info("Call %s resumed", self.id)
        playback = self._floor.playback

        def on_back(repeated_s: float) -> None:
            playback.repeat(repeated_s)
            self._spawn(self._hold_if_absent())

        try:
            await self._line.take_over(socket, request.last_seq, on_back)
        except EndOfCallError as error:
            self.end(error.cause, str(error))
        await self._line.done_with(socket)
        return True

    async def _converse(self, services: Services) -> None:
        self._spawn(self._read_caller(services))
        try:
            await self._ending
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            if self._body:
                await self._body.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._end_on_error)
        self._tasks.add(task)
        if self._ending.done():
            task.cancel()
        return task

    def _end_on_error(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        match None if task.cancelled() else task.exception():
            case EndOfCallError() as error:
                self.end(error.cause, str(error))
            case BadInputError() as error:
                self.end(Cause.BAD_REQUEST, str(error))
            case EngineFullError() as error:
                self.end(Cause.FULL, str(error))
            case EngineFaultError() as error:
                self.end(Cause.FAULT, str(error))
            case BaseException() as error:
                log.error("Call %s failed", self.id, exc_info=error)
                self.end(Cause.FAULT, f"The server failed. Its log has the cause under call {self.id}.")

    async def _read_caller(self, services: Services) -> None:
        await self._line.send(Admitted(services.ears.describe(services.engine.info)))
        deadline = asyncio.get_running_loop().call_later(
            limits.START_TIMEOUT_S,
            self.end,
            Cause.NEVER_STARTED,
            f"The call was not started within the limit of {limits.START_TIMEOUT_S:g} s.",
        )
        if not self._adapter.starts_promptly:
            deadline.cancel()
        try:
            while True:
                message = await self._line.receive()
                if self._held:
                    await self._hold_if_absent()
                for request in self._adapter.decode(message):
                    if isinstance(request, HangUp):
                        self.end(Cause.HUNG_UP, request.reason)
                        return
                    if isinstance(request, Start):
                        deadline.cancel()
                        await self._start(services, request)
                    else:
                        await self._take(request)
        finally:
            deadline.cancel()

    async def _take(self, request: Request) -> None:
        assert not isinstance(request, Start | HangUp)
        if isinstance(request, Notice | Owed):
            await self._line.send(request)
        elif isinstance(request, Resume):
            await self._line.send(
                Notice("unknown_event", "A request to resume belongs on a connection opened for that.")
            )
        elif self._body is None:
            await self._line.send(Notice("not_started", "Input before the call's start is ignored."))
        elif isinstance(self._body, Chats):
            await self._body.take(request)
        elif isinstance(request, Acknowledged):
            self._line.acknowledge(request.seq)
        elif isinstance(request, Pause):
            await self._set_pause(self._body.floor, request.paused)
        elif not (isinstance(request, Ask) or (self._pause and isinstance(request, _NOT_IN_A_PAUSE))):
            await self._body.take(request)
            if self._pause and isinstance(request, Text):
                await self._set_pause(self._body.floor, False)

    async def _start(self, services: Services, start: Start) -> None:
        if self._body:
            await self._line.send(Notice("already_started", "The call has started, and keeps its first options."))
            return
        body = self._body = (Chats if start.chats else Exchange)(services, start)
        notices = await body.open()
        log.info("Call %s started", self.id)
        if isinstance(body, Exchange):
            self._floor = body.floor
        await self._line.send(Started(self.id, body.info, body.usage, self._line.keep() if start.resumable else None))
        for notice in notices:
            await self._line.send(notice)
        if isinstance(body, Exchange):
            self._spawn(body.run())
        if start.resumable:
            self._spawn(self._keep_in_touch())

    async def _keep_in_touch(self) -> None:
        sending = None  # apart, since a send can be stuck for as long as the caller is away
        while self._line.silent_s <= limits.RESUME_TIMEOUT_S:
            await self._hold_if_absent()
            await asyncio.sleep(_ACKNOWLEDGE_S)
            if sending is None or sending.done():
                sending = self._spawn(self._line.send(Acknowledge()))
        self.end(Cause.DISCONNECTED)

    async def _set_pause(self, floor: Floor, paused: bool) -> None:
        if paused and not self._pause:
            self._pause = self._spawn(self._limit_pause())
        elif self._pause and not paused:
            self._pause.cancel()
            self._pause = None
        floor.playback.hold(paused)
        await self._line.send(Pause(paused))
        await self._hold_if_absent()

    async def _limit_pause(self) -> None:
        await asyncio.sleep(limits.PAUSE_TIMEOUT_S - _PAUSE_WARNING_S)
        warning = Notice("pause_ending", f"The call ends in {_PAUSE_WARNING_S:g} s unless it goes on.")
        self._spawn(self._line.send(warning))  # apart, since this task may be cancelled in mid-send
        await asyncio.sleep(_PAUSE_WARNING_S)
        self.end(Cause.PAUSED_TOO_LONG, f"The pause went over the limit of {limits.PAUSE_TIMEOUT_S:g} s.")

    async def _hold_if_absent(self) -> None:
        """Keeps the reply from going on while nobody hears it, and lets it go on afterwards."""
        held = self._pause is not None or self._line.away
        if self._floor and held != self._held:
            self._held = held
            await self._floor.take(Hold(held))
            if held:
                self._floor.break_off()
