"""Sets how many calls may be live from the measured load, so that admission stops before those calls suffer.

Memory decides the engine's slots. Whether the machine can also compute that many calls shows only once they run. So the
limit follows the calls that have been live for a whole window: well above them under a light load, and below them
when a signal passes its ceiling. It reads no clock, and is updated once a second.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from statistics import fmean

from duplex_model.engine import EngineInfo
from duplex_server.telemetry.latency import Timing

UNIT_LAG_S = 0.7  # a miss begins at 1 s
REPLY_WAIT_S = 2.0  # beyond the quickest recent reply, since a remote chat model may be slow under any load
TRANSCRIPT_WAIT_S = 3.0
FRONT_END_CORES = 0.7  # it has no slack beyond about 0.8, and a call's cost doubles while a reply plays
MODELS_BUSY_RATIO = 0.8  # of the CPU engine's model thread

# A new call costs little until its first reply.
_UNITS_WINDOW_S = 8
_TURNS_WINDOW_S = 15
_MOST_GROWTH = 2
_LEAST_CALLS = 2  # so that one caller's own trouble keeps nobody out
_LIGHT_LOAD = 0.6  # below this, the engine's initial calls are admitted at once

_Call = tuple[str, str]  # its key's name and its id. Where keys have no names, each call counts as a key


class OverloadControl:
    def __init__(self, engine: EngineInfo) -> None:
        self._slots = engine.max_calls
        self._initial = self.limit = min(engine.initial_calls or self._slots, self._slots)
        self.overloaded = False
        self.ratios: dict[str, float] = {}  # each signal against its ceiling
        window_s = _TURNS_WINDOW_S if engine.turn_based else _UNITS_WINDOW_S
        self._calls: deque[int] = deque([0], maxlen=window_s + 1)
        self._seconds: deque[dict[str, dict[_Call, float]]] = deque(maxlen=window_s)
        self._worst: defaultdict[str, dict[_Call, float]] = defaultdict(dict)  # in this second, by signal
        self._busy: deque[tuple[float, float]] = deque(maxlen=window_s)
        self._reply_lags_s: deque[float] = deque(maxlen=100)

    def on_timing(self, timing: Timing) -> None:
        if timing.lag_s is None:
            return
        if timing.kind == "reply":
            self._reply_lags_s.append(timing.lag_s)
            self._note("reply_delay", timing, (timing.lag_s - min(self._reply_lags_s)) / REPLY_WAIT_S)
        else:
            self._note("unit_lag", timing, timing.lag_s / UNIT_LAG_S)

    def update(self, calls: int, vitals: Mapping[str, float], transcript_wait_s: float) -> None:
        self._calls.append(calls)
        self._seconds.append(self._worst)
        self._worst = defaultdict(dict)
        cores = [value for name, value in vitals.items() if name.startswith("frontend") and name.endswith("_cpu_cores")]
        self._busy.append((fmean(cores or [vitals.get("server_cpu_cores", 0)]), vitals.get("models_busy_ratio", 0)))
        front_ends, models = map(fmean, zip(*self._busy, strict=True))
        delays = {
            "unit_lag": self._upper_quartile("unit_lag"),
            "reply_delay": self._upper_quartile("reply_delay"),
            "transcript_wait": transcript_wait_s / TRANSCRIPT_WAIT_S,
            "models": models / MODELS_BUSY_RATIO,
        }
        self.ratios = {**delays, "front_ends": front_ends / FRONT_END_CORES}
        load, steady_calls = max(self.ratios.values()), min(self._calls)
        # Lag rises faster than the calls near the end, so only the root of the headroom is used.
        limit = int(steady_calls * min(_MOST_GROWTH, load**-0.5 if load else _MOST_GROWTH))
        least = self._initial if max(delays.values()) < _LIGHT_LOAD else min(_LEAST_CALLS, self._initial)
        self.limit = min(max(limit, least), self._slots)
        self.overloaded = max(delays.values()) >= 1 or self.limit <= steady_calls < self._slots

    def _note(self, signal: str, timing: Timing, ratio: float) -> None:
        call = timing.key or timing.call_id, timing.call_id
        self._worst[signal][call] = max(ratio, self._worst[signal].get(call, 0))

    def _upper_quartile(self, signal: str) -> float:
        """The ratio that a quarter of the calls, and at least two, have reached. One may be late by its own doing.

        So may those of one key. Unless they are most of the calls, another key's must have reached it too.
        """
        worst: dict[_Call, float] = {}
        for second in self._seconds:
            for call, ratio in second.get(signal, {}).items():
                worst[call] = max(ratio, worst.get(call, 0))
        if len(worst) < (rank := max(2, math.ceil(self._calls[-1] / 4))):
            return 0
        quartile, (slowest_key, _) = sorted(worst.values())[-rank], max(worst, key=worst.__getitem__)
        others = [ratio for (key, _), ratio in worst.items() if key != slowest_key]
        return min(quartile, max(others)) if 2 * len(others) >= len(worst) else quartile
