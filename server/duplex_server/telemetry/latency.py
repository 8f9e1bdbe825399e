"""Times a call's answers against the caller's audio clock, so that audio which waited in a socket counts as late."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from duplex_model.engine import INPUT_RATE, Audio, Note, UnitResult
from duplex_server.events import Answer, Event, Request

_LEAST_GAP_S = 0.5  # a second of audio that comes sooner after the last was held up by the network
_MOST_AHEAD_S = 2.0  # audio that is further ahead of its clock is a recording
_HISTORY_S = 30  # of audio, which may be late because the engine first read an earlier conversation
_DRAINED_S = 0.015  # a wait this long shows that nothing was left in the socket


class Timing(NamedTuple):
    call_id: str
    kind: Literal["listen", "speak", "reply"]  # a unit, or the start of a turn-based reply
    lag_s: float | None  # None for audio that is not live
    stages_ms: Mapping[str, float]
    key: str = ""  # its name


class AudioClock:
    """Estimates how long the audio that is being read has waited for the server.

    Audio is due at the pace of its samples. It can be later than that for reasons of the caller's own, such as a muted
    microphone or a slow network. So only time in which the server was not waiting for a message counts.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.behind_s = self.ahead_s = 0.0
        self.held = self.was_held = False  # by a pause or an outage, which says nothing about the server's load
        self._clock = clock
        self._audio_at: float | None = None
        self._read_at = clock()
        self._server_delay_s = 0.0  # an upper bound for the next message

    def hold(self, held: bool) -> None:
        self.held, self.was_held = held, True

    def on_message(self, waited_s: float, stalled_s: float) -> None:
        """The server waited so long for this message, and its event loop was stalled at the end of that time."""
        now, idle_s = self._clock(), max(0, waited_s - stalled_s)
        busy_s, self._read_at = now - waited_s - self._read_at, now
        self._server_delay_s = max(0, self._server_delay_s + busy_s - idle_s) + waited_s - idle_s
        self.ahead_s *= idle_s < _DRAINED_S

    def on_audio(self, duration_s: float) -> float:
        """Returns when this audio reached the server."""
        before, self._audio_at = self._audio_at, self._read_at
        late_s = 0 if before is None else self.behind_s - self.ahead_s + self._read_at - before - duration_s
        self.ahead_s = max(0, -late_s)
        self.behind_s = self._server_delay_s = max(0, min(late_s, self._server_delay_s))
        return self._read_at - self.behind_s


class LatencyObserver:
    def __init__(self, call_id: str, audio_clock: AudioClock, report: Callable[[Timing], None], key: str = "") -> None:
        self._call_id, self._audio_clock, self._report, self._key = call_id, audio_clock, report, key
        self._clock = asyncio.get_running_loop().time
        self._samples = 0
        self._second_at = -_LEAST_GAP_S
        self._arrivals: deque[tuple[int, float]] = deque(maxlen=64)  # of live seconds: the number, and the time
        self._unit_lag_s = 0.0
        self._reply = 0
        self._behind_history = False

    def on_request(self, request: Request) -> None:
        if isinstance(request, Note) and not self._samples:
            self._behind_history = self._audio_clock.was_held = True
        elif isinstance(request, Audio):
            arrived_at = self._audio_clock.on_audio(len(request.samples) / INPUT_RATE)
            before, self._samples = self._samples // INPUT_RATE, self._samples + len(request.samples)
            if seconds := self._samples // INPUT_RATE - before:
                is_live = self._audio_clock.ahead_s < _MOST_AHEAD_S and arrived_at - self._second_at >= _LEAST_GAP_S
                if seconds == 1 and is_live and not self._audio_clock.held:
                    self._arrivals.append((before + 1, arrived_at))
                self._second_at = arrived_at

    def on_event(self, event: Event) -> None:
        if not isinstance(event, Answer):
            return
        if unit := event.unit:
            kind: Literal["listen", "speak"] = "listen" if unit.listening else "speak"
            self._report(Timing(self._call_id, kind, self._lag_of(unit), unit.timings_ms, self._key))
        elif event.chunk and event.chunk.reply != self._reply:  # each chunk of a reply has the same timings
            self._reply, stages_ms = event.chunk.reply, dict(event.chunk.timings_ms)
            in_engine_ms = stages_ms.pop("after_turn", None)
            waited, self._audio_clock.was_held = self._audio_clock.was_held, False
            lag_s = None if in_engine_ms is None or waited else in_engine_ms / 1000 + self._unit_lag_s
            self._report(Timing(self._call_id, "reply", lag_s, stages_ms, self._key))

    def arrival_of(self, unit: UnitResult) -> float | None:
        """When a live unit's last sample reached the server. Ask before its answer is observed."""
        return None if self._behind_history else next((at for n, at in self._arrivals if n == unit.heard_s), None)

    def _lag_of(self, unit: UnitResult) -> float | None:
        lag_s = None
        while self._arrivals and self._arrivals[0][0] <= unit.heard_s:
            second, arrived_at = self._arrivals.popleft()
            lag_s = self._clock() - arrived_at if second == unit.heard_s else None
        if lag_s is not None:
            self._behind_history &= lag_s > _LEAST_GAP_S and unit.heard_s < _HISTORY_S
        lag_s = None if self._behind_history else lag_s
        self._unit_lag_s = lag_s or 0  # the engine has heard the end of a turn this late
        return lag_s
