"""Holds a conversation while its caller has paused it or cannot be reached."""

import asyncio

from duplex_model.engine import Audio, Frames, Hold, Interrupt, Notice, Text
from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import (
    Acknowledge,
    Acknowledged,
    Ask,
    HangUp,
    Pause,
    Played,
    ProtocolOutput,
    Request,
    Resume,
    Start,
)
from duplex_server.session.context import Services
from duplex_server.session.spoken_call import SpokenCall
from duplex_server.transports.resumable import ResumableConnection

_ACKNOWLEDGE_S = 1.0
_PAUSE_WARNING_S = 30.0


class Presence:
    def __init__(self, services: Services, line: ResumableConnection, spoken: SpokenCall) -> None:
        self._tell, self._spawn, self._line, self._spoken = services.tell, services.spawn, line, spoken
        self._floor = spoken.floor
        self._pause: asyncio.Task[None] | None = None
        self.held = False

    def ignores(self, request: Request) -> bool:
        return self._pause is not None and isinstance(request, Audio | Frames | Interrupt | Played)

    async def take(self, request: Request) -> None:
        assert not isinstance(request, Start | HangUp | Ask | Resume | ProtocolOutput | Notice)
        if isinstance(request, Acknowledged):
            self._line.acknowledge(request.seq)
        elif isinstance(request, Pause):
            await self._set_pause(request.paused)
        else:
            await self._spoken.take(request)
            if self._pause and isinstance(request, Text):
                await self._set_pause(False)

    def check(self) -> None:
        self._spawn(self.hold_if_absent())

    def come_back(self, repeated_s: float) -> None:
        self._floor.playback.repeat(repeated_s)
        self.check()

    async def keep_in_touch(self) -> None:
        sending = None  # apart, since a send can be stuck for as long as the caller is away
        while self._line.silent_s <= limits.RESUME_TIMEOUT_S:
            await self.hold_if_absent()
            await asyncio.sleep(_ACKNOWLEDGE_S)
            if sending is None or sending.done():
                sending = self._spawn(self._tell(Acknowledge()))
        raise EndOfCallError(Cause.DISCONNECTED)

    async def hold_if_absent(self) -> None:
        """Keeps the reply from going on while nobody hears it, and lets it go on afterwards."""
        held = self._pause is not None or self._line.away
        if held != self.held:
            self.held = held
            await self._floor.take(Hold(held))
            if held:
                self._floor.break_off()

    async def _set_pause(self, paused: bool) -> None:
        if paused and not self._pause:
            self._pause = self._spawn(self._limit_pause())
        elif self._pause and not paused:
            self._pause.cancel()
            self._pause = None
        self._floor.playback.hold(paused)
        await self._tell(Pause(paused))
        await self.hold_if_absent()

    async def _limit_pause(self) -> None:
        await asyncio.sleep(limits.PAUSE_TIMEOUT_S - _PAUSE_WARNING_S)
        warning = Notice("pause_ending", f"The call ends in {_PAUSE_WARNING_S:g} s unless it goes on.")
        self._spawn(self._tell(warning))  # apart, since this task may be cancelled in mid-send
        await asyncio.sleep(_PAUSE_WARNING_S)
        raise EndOfCallError(Cause.PAUSED_TOO_LONG, f"The pause went over the limit of {limits.PAUSE_TIMEOUT_S:g} s.")
