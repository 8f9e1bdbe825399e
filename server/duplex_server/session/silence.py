"""Speaks up when the caller has been silent for a while after a reply."""

import asyncio
import math

from duplex_model.engine import Calls, NoReply, Note, Respond, Text, Transcript
from duplex_model.history import History
from duplex_server.events import Answer, Event, IdleTimeout, Request, Silence
from duplex_server.session.control import CallControl

_ASK = Respond("The user has been silent for a while. In one short sentence, ask whether they are still there.")
_CHECK_S = 0.1
_THINKING_S = 20.0  # after speech or a request, in which a reply may yet come
_CALLING_S = 120.0  # the same, after a tool call


class SilenceWatch:
    """An `Observer`."""

    def __init__(self, call: CallControl, history: History) -> None:
        self._call, self._history, self._clock = call, history, asyncio.get_running_loop().time
        self._wait_s, self._reminder, self._most = math.inf, _ASK, math.inf
        self._reminders = 0  # since the caller's latest words
        self._expects_until = 0.0  # a reply
        self._default_wait_s, self._running = math.inf, False

    def remind(self, wait_s: float, reminder: Respond, most: int) -> None:
        """An agent's reminder, said `most` times in a row. An `IdleTimeout` changes only the wait."""
        self._default_wait_s, self._reminder, self._most = wait_s, reminder, most
        self._start(wait_s)

    def _start(self, wait_s: float) -> None:
        self._wait_s = wait_s
        if not self._running:
            self._running = True
            self._call.spawn(self._run())

    def on_request(self, request: Request) -> None:
        match request:
            case IdleTimeout(seconds):
                self._start(seconds or self._default_wait_s)
            case Text() | Note("user"):
                self._reminders, self._expects_until = 0, self._clock() + _THINKING_S * isinstance(request, Text)
            case Respond() | Note("tool"):
                self._expects_until = self._clock() + _THINKING_S

    def on_event(self, event: Event) -> None:
        match event:
            case Transcript(text) if text:
                self._reminders = 0
                if not self._call.is_playing:
                    self._expects_until = max(self._expects_until, self._clock() + _THINKING_S)
            case Calls():
                self._expects_until = self._clock() + _CALLING_S
            case Answer(chunk=chunk) if chunk and self._expects_until <= self._clock() + _THINKING_S:
                self._expects_until = 0
            case NoReply() if self._expects_until <= self._clock() + _THINKING_S:
                self._expects_until = 0

    async def _run(self) -> None:
        quiet_at, began_s = self._clock(), self._history.now_s
        while True:
            await asyncio.sleep(_CHECK_S)
            is_quiet, now = self._call.is_quiet, self._clock()
            if not is_quiet or now < self._expects_until or self._wait_s == math.inf:
                quiet_at, began_s = now, self._history.now_s
            elif now - quiet_at >= self._wait_s and self._reminders < self._most:
                self._reminders += 1
                await self._call.send(Silence(began_s, self._history.now_s))
                await self._call.request(self._reminder)
