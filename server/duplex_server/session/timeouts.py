"""Ends a call that never starts, or that is idle, paused or open for too long. The last three get a warning first."""

import asyncio
import math
from collections.abc import Callable

import numpy as np

from duplex_model.engine import Audio, Frames, Note, Notice, Respond, Text
from duplex_model.messages import Piece
from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import Answer, ChatInput, Event, Pause, Request

_WARNING_S = 30.0
_QUIET_PEAK = 0.02  # -34 dB: above a quiet room, and below soft speech


class TimeLimits:
    """An `Observer`. A pause is not idle, and has a limit of its own."""

    def __init__(self, idle_s: float, longest_s: float) -> None:
        """0 is no limit."""
        self._idle_s, self._longest_s = idle_s or math.inf, longest_s or math.inf
        self._clock = asyncio.get_running_loop().time
        self._active_at = self._clock()
        self._paused = False

    def on_request(self, request: Request) -> None:
        audible = isinstance(request, Audio) and len(request.samples) and np.ptp(request.samples) > 2 * _QUIET_PEAK
        if audible or isinstance(request, Frames | Text | Note | Respond | ChatInput | Pause):
            self._active_at = self._clock()

    def on_event(self, event: Event) -> None:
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


async def limit_start(has_started: Callable[[], bool]) -> None:
    await asyncio.sleep(limits.START_TIMEOUT_S)
    if not has_started():
        reason = f"The call was not started within the limit of {limits.START_TIMEOUT_S:g} s."
        raise EndOfCallError(Cause.NEVER_STARTED, reason)


async def limit_pause(warn: Callable[[Notice], object]) -> None:
    await asyncio.sleep(limits.PAUSE_TIMEOUT_S - _WARNING_S)
    warn(Notice("pause_ending", f"The call ends in {_WARNING_S:g} s unless it goes on."))
    await asyncio.sleep(_WARNING_S)
    raise EndOfCallError(Cause.PAUSED_TOO_LONG, f"The pause went over the limit of {limits.PAUSE_TIMEOUT_S:g} s.")
