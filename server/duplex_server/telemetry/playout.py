"""Chooses each reply's *lead*: how long a player holds its first audio, so that the rest plays without a gap.

A full-duplex engine sends one second of speech each second, and each piece is late by its unit's lag. So a reply has no
gap as long as no piece lags more than the first one's lag plus the lead. The padding in front of a short first piece
gives no slack, since it only fills the time until the second piece is due. Nothing here reads a clock.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from duplex_model.engine import UnitResult
from duplex_server.telemetry.latency import Timing

LONGEST_LEAD_S = 1.0  # a longer delay is an outage, which no player should wait for
_LEAST_MARGIN_S, _MOST_MARGIN_S = 0.03, 0.3
_MISS_S = 1.0  # admission keeps lags below this, so no margin is needed beyond it
_SCATTERS = 5
_CALL_SAMPLES = 30
_FEW_SAMPLES = 10  # with fewer, the highest may not be a one-off
_WINDOW_S = 30
_SETTLING_S = 3  # until a new call's load shows in the others' lag
_NEW_S = 120  # after which a call that sends no live audio, such as a paused one, is no longer expected to
_LAG_PER_CALL_S = 0.004  # assumed until then. A call adds about 2.5 ms to an H100's p99
_MANY_CALLS = 8  # of one key, which may be a load that slows everyone
_MOST_SPREAD = 4  # under such a load, the high is within this factor of any call's own lag


class Lags(NamedTuple):
    """Of recent SPEAK units."""

    high_s: float = 0
    scatter_s: float = 0

    @classmethod
    def of(cls, high_s: float, ordered_s: Sequence[float]) -> "Lags":
        """The scatter is taken below the median, where neither stalls nor replies' slower last units widen it."""
        return cls(high_s, ordered_s[len(ordered_s) // 2] - ordered_s[len(ordered_s) // 10])

    def lead_s(self, first_lag_s: float) -> float:
        """The more that lags scatter, the further the next ones may go beyond the high."""
        margin_s = min(max(_SCATTERS * self.scatter_s, _LEAST_MARGIN_S), _MOST_MARGIN_S)
        delay_s = max(self.high_s, min(self.high_s + margin_s, _MISS_S))
        return max(delay_s - first_lag_s, margin_s / 2, _LEAST_MARGIN_S)


class _Call(NamedTuple):
    key: str  # where keys have no names, each call counts as one
    id: str


class RecentLags(NamedTuple):
    """What the front ends are told. One key's calls may be slow by their own doing, which must delay no other key's."""

    of_all: Lags = Lags()
    of_two_keys: Lags = Lags()  # no higher than calls of two keys have reached
    slowest_key: str = ""
    slowest_key_calls: int = 0

    def for_call(self, key: str, own_high_s: float) -> Lags:
        shares_load = self.slowest_key_calls >= _MANY_CALLS and self.of_all.high_s < _MOST_SPREAD * own_high_s
        return self.of_all if key == self.slowest_key or shares_load else self.of_two_keys


class ServerLags:
    """Follows the lag of all calls, since one call has too few samples to notice that the load has changed."""

    def __init__(self) -> None:
        self._seconds: deque[dict[_Call, float]] = deque([{}], maxlen=_WINDOW_S)  # each call's SPEAK lag, or else 0
        self._calls: deque[int] = deque([0], maxlen=_NEW_S)

    def on_timing(self, timing: Timing) -> None:
        if timing.lag_s is not None:
            lag_s, second = timing.lag_s * (timing.kind == "speak"), self._seconds[-1]
            call = _Call(timing.key or timing.call_id, timing.call_id)
            second[call] = max(lag_s, second.get(call, 0))

    def update(self, calls: int) -> RecentLags:
        """Call it once a second."""
        seconds = list(self._seconds)
        self._seconds.append({})
        settled = set[_Call]().union(*seconds[-_SETTLING_S - 2 : -_SETTLING_S])
        self._calls.append(calls)
        expected_s = _LAG_PER_CALL_S * max(0, calls - max(len(settled), min(self._calls)))
        samples = sorted((lag_s, call) for second in seconds for call, lag_s in second.items() if lag_s)
        worst = {call: lag_s for lag_s, call in samples}
        rank = max(2, math.ceil(len(worst) / 10))  # a few calls that are slow by their own doing delay nobody else
        if len(worst) < rank:
            return RecentLags(Lags(expected_s), Lags(expected_s))

        def up_to(high_s: float) -> Lags:
            return Lags.of(high_s + expected_s, [lag_s for lag_s, _ in samples if lag_s <= high_s] or [0])

        high_s, key = sorted(worst.values())[-rank], samples[-1][1].key
        others_s = [lag_s for call, lag_s in worst.items() if call.key != key]
        return RecentLags(up_to(high_s), up_to(min(high_s, max(others_s, default=0))), key, len(worst) - len(others_s))


class Jitter:
    """How much later than a given message the next ones may come. The two clocks need not agree."""

    def __init__(self) -> None:
        self._transits_s: deque[float] = deque(maxlen=_CALL_SAMPLES)

    def add(self, transit_s: float) -> None:
        """Takes a message's time of arrival, less the time at which it was sent."""
        self._transits_s.append(transit_s)

    def allowance_s(self, transit_s: float) -> float:
        """The slowest message is left out, since an outage may have held it up. A margin makes up for that."""
        later_s = sorted(each - transit_s for each in self._transits_s if abs(each - transit_s) < LONGEST_LEAD_S)
        if len(later_s) < 3:
            return 0
        high_s, median_s = later_s[-2], later_s[len(later_s) // 2]
        return max(0, high_s + (high_s - median_s) / 2)


class CallLead:
    """Adds what is particular to one call: its own lag, and the jitter of its audio on the way to the server."""

    def __init__(self, first_lead_ms: int, key: str = "") -> None:
        """The first reply gets at least `first_lead_ms`, since little is known by then of the call or its network."""
        self._first_lead_s, self._key, self._reply = first_lead_ms / 1000, key, 0
        self._lags_s: deque[float] = deque(maxlen=_CALL_SAMPLES)
        self._uplink = Jitter()

    def on_unit(self, unit: UnitResult, arrived_at: float | None, now: float, server: RecentLags) -> int | None:
        """Returns the lead in ms if a reply's audio begins here. Only a live unit has `arrived_at`."""
        lag_s = unit.timings_ms.get("total", 0) / 1000 if arrived_at is None else now - arrived_at
        transit_s = math.inf if arrived_at is None else arrived_at - unit.heard_s
        lead_ms = None
        if (chunk := unit.chunk) and chunk.audio is not None and chunk.reply > self._reply:
            self._reply, lead_ms = (
                chunk.reply,
                0 if chunk.last else round(1000 * self._lead_s(server, lag_s, transit_s)),
            )
        if arrived_at is not None:
            self._uplink.add(transit_s)
            if not unit.listening:
                self._lags_s.append(lag_s)
        return lead_ms

    def _lead_s(self, server: RecentLags, lag_s: float, transit_s: float) -> float:
        lags_s = sorted(self._lags_s) or [lag_s]
        own = Lags.of(lags_s[-1 if len(lags_s) < _FEW_SAMPLES else -2], lags_s)
        shared = server.for_call(self._key, own.high_s)
        lead_s = max(shared.lead_s(lag_s), own.lead_s(lag_s)) + self._uplink.allowance_s(transit_s)
        return min(max(lead_s, self._first_lead_s / (1 + len(self._lags_s))), LONGEST_LEAD_S)
