"""Ends a call that never starts, or that is idle, paused or open for too long. The last three get a warning first."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import numpy as np

from duplex_model.engine import INPUT_RATE, Audio, Calls, Frames, Note, Notice, Respond, Samples, Text, Transcript
from duplex_model.messages import Piece
from duplex_model.speech.activity import Detector, whole_frames
from duplex_model.speech.offset import ac_power
from duplex_model.speech.turns import SilenceTimeout, TurnDetector
from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import Answer, BufferedAudio, ChatInput, Event, Pause, Request, Silence
from duplex_server.media.audio_codecs import Resampler
from duplex_server.options import ServerOptions
from duplex_server.turn_taking.audio_input import QUIET_POWER, AudioModels

_WARNING_S = 30.0
_UNEXAMINED_SHARE = 0.01  # of the idle limit, after any activity. So a busy call pays for no second voice detector
_LEAST_SPEECH_MS = 192  # a short word. Knocks and clicks can pass for less
_LOUD_PEAK = 0.02  # -34 dB, which stands for speech if there is no detector
_EXAMINED_SPEED, _EXAMINED_BURST_S = 2, 4.0  # seconds of audio: for each second of the clock, and at once
_LIFTED = Notice("idle_lifted", "The call is no longer idle.")

Warn = Callable[[Notice], object]
Spawn = Callable[[Coroutine[Any, Any, None]], object]


class TimeLimits:
    """An `Observer`. A call is idle without speech, text, frames or a reply. A pause has a limit of its own."""

    def __init__(self, options: ServerOptions, models: AudioModels, warn: Warn, spawn: Spawn) -> None:
        self._idle_s, self._longest_s = options.idle_seconds or math.inf, options.max_call_seconds or math.inf
        self._clock, self._warn = asyncio.get_running_loop().time, warn
        self._speech = _SpeechCheck(models.new_detector, self._clock)
        self._active_at = self._clock()
        self._active = asyncio.Event()  # since the latest warning
        self._paused = False
        self._reminding = False  # a reply that asks whether anyone is there must not keep the call open
        if self._idle_s < math.inf:
            spawn(self._watch_idleness())
        if self._longest_s < math.inf:
            spawn(self._watch_length())

    def on_request(self, request: Request) -> None:
        if isinstance(request, Audio | BufferedAudio):
            rate = request.rate if isinstance(request, BufferedAudio) else INPUT_RATE
            is_due = self._clock() - self._active_at >= _UNEXAMINED_SHARE * self._idle_s
            if is_due and self._speech.finds_speech(request.samples, rate):
                self._on_activity()
        elif isinstance(request, Frames | Text | Note | ChatInput | Pause) or (
            isinstance(request, Respond) and not self._reminding
        ):
            self._on_activity()

    def on_event(self, event: Event) -> None:
        match event:
            case Pause(paused):
                self._paused = paused
            case Silence():
                self._reminding = True
            case Answer(reply=int()) | Piece() | Calls() if not self._reminding:
                self._on_activity()
            case Transcript(text) if text:
                self._on_activity()

    def _on_activity(self) -> None:
        self._active_at, self._reminding = self._clock(), False
        self._active.set()

    async def _watch_length(self) -> None:
        notice_s = min(_WARNING_S, self._longest_s / 2)
        await asyncio.sleep(self._longest_s - notice_s)
        self._warn(Notice("call_ending", f"The call ends in {notice_s:g} s, at this server's limit."))
        await asyncio.sleep(notice_s)
        raise EndOfCallError(Cause.TOO_LONG, f"The call reached the limit of {self._longest_s:g} s.")

    async def _watch_idleness(self) -> None:
        notice_s = min(_WARNING_S, self._idle_s / 2)
        while True:
            since = self._active_at = self._clock() if self._paused else self._active_at
            await asyncio.sleep(since + self._idle_s - notice_s - self._clock())
            if since != self._active_at or self._paused:
                continue
            self._active.clear()
            self._warn(Notice("idle_ending", f"The call is idle, and ends in {notice_s:g} s unless it goes on."))
            with suppress(TimeoutError):
                async with asyncio.timeout(notice_s):
                    await self._active.wait()
            if not self._active.is_set():
                raise EndOfCallError(Cause.IDLE, f"The call was idle for the limit of {self._idle_s:g} s.")
            self._warn(_LIFTED)


class _SpeechCheck:
    """Tells speech from a room's noise. It runs on the event loop, so it examines only a part of a flood of audio."""

    def __init__(self, new_detector: Callable[[], Detector] | None, clock: Callable[[], float]) -> None:
        self._new_detector, self._clock = new_detector, clock
        self._detector: Detector | None = None
        self._turn = TurnDetector(SilenceTimeout(0))  # separate sounds do not add up
        self._resamplers: dict[int, Resampler] = {}
        self._unframed: Samples = np.zeros(0, np.float32)
        self._spent_until = -math.inf

    def finds_speech(self, samples: Samples, rate: int) -> bool:
        now = self._clock()
        if not len(samples) or self._spent_until > now:
            return False
        if len(samples) > rate:
            samples = max(np.array_split(samples, math.ceil(len(samples) / rate)), key=ac_power)
        if not self._new_detector:
            return bool(np.ptp(samples) > 2 * _LOUD_PEAK)
        if ac_power(samples) < QUIET_POWER and not self._turn.in_turn:
            return False
        self._spent_until = max(self._spent_until, now - _EXAMINED_BURST_S / _EXAMINED_SPEED)
        self._spent_until += len(samples) / rate / _EXAMINED_SPEED
        if rate != INPUT_RATE:
            resampler = self._resamplers[rate] = self._resamplers.get(rate) or Resampler(rate, INPUT_RATE)
            samples = resampler.feed(samples)
        detector = self._detector = self._detector or self._new_detector()
        frames, self._unframed = whole_frames(self._unframed, samples)
        for frame in frames:
            self._turn.step(detector(frame))
            if self._turn.speech_ms >= _LEAST_SPEECH_MS:
                self._turn.end_turn()
                self._detector = None  # its state would carry this speech over to the next audio that is examined
                return True
        return False


async def limit_start(has_started: Callable[[], bool]) -> None:
    await asyncio.sleep(limits.START_TIMEOUT_S)
    if not has_started():
        reason = f"The call was not started within the limit of {limits.START_TIMEOUT_S:g} s."
        raise EndOfCallError(Cause.NEVER_STARTED, reason)


async def limit_pause(warn: Warn) -> None:
    await asyncio.sleep(limits.PAUSE_TIMEOUT_S - _WARNING_S)
    warn(Notice("pause_ending", f"The call ends in {_WARNING_S:g} s unless it goes on."))
    await asyncio.sleep(_WARNING_S)
    raise EndOfCallError(Cause.PAUSED_TOO_LONG, f"The pause went over the limit of {limits.PAUSE_TIMEOUT_S:g} s.")
