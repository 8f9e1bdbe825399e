"""Ends a call that has gone idle or lasted too long, after a warning."""

import asyncio
import math
from collections.abc import Callable

from duplex_model.engine import Audio, Frames, Note, Notice, Respond, Text
from duplex_model.messages import Piece
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import Answer, Ask, Event, Pause, Request

_WARNING_S = 30.0
_QUIET_PEAK = 0.02  # -34 dB: above a quiet room, and below soft speech


class TimeLimits:
    """A `Observer`. A pause is not idle, and has a limit of its own."""

    def __init__(self, idle_s: float, longest_s: float) -> None:
        """0 is no limit."""
        self._idle_s, self._longest_s = idle_s or math.inf, longest_s or math.inf
        self._clock = asyncio.get_running_loop().time
        self._active_at = self._clock()
        self._paused = False

    def take(self, request: Request) -> None:
        sounds = isinstance(request, Audio) and request.samples.max(initial=0) > _QUIET_PEAK
        if sounds or isinstance(request, Frames | Text | Note | Respond | Ask | Pause):
            self._active_at = self._clock()

    def pass_on(self, event: Event) -> None:
        if isinstance(event, Pause):
            self._paused = event.paused
        if isinstance(event, Piece) or (isinstance(event, Answer) and event.reply is not None):
            self._active_at = self._clock()

    async def watch_length(self, warn: Callable[[Notice], object]) -> None:
        if self._longest_s < math.inf:
            notice_s = min(_WARNING_S, self._longest_s / 2)
            await asyncio.sleep(self._longest_s - notice_s)
            warn(Notice("call_ending", f"The call ends in {notice_s:g} s, at this server's limit."))
            await asyncio.sleep(notice_s)
            raise EndOfCallError(Cause.TOO_LONG, f"The call reached the limit of {self._longest_s:g} s.")

    async def watch_idleness(self, warn: Callable[[Notice], object]) -> None:
        notice_s = min(_WARNING_S, self._idle_s / 2)
        while self._idle_s < math.inf:
            since = self._active_at = self._clock() if self._paused else self._active_at
            await asyncio.sleep(since + self._idle_s - notice_s - self._clock())
            if since == self._active_at and not self._paused:
                warn(Notice("idle_ending", f"The call is idle, and ends in {notice_s:g} s unless it goes on."))
                await asyncio.sleep(notice_s)
                if since == self._active_at:
                    raise EndOfCallError(Cause.IDLE, f"The call was idle for the limit of {self._idle_s:g} s.")
