"""Leads in a seeded simulation of whole servers, whose lags are fitted to those measured on an H100."""

import math
import random
from dataclasses import dataclass, replace
from statistics import median

import numpy as np
import pytest

from duplex_model.engine import ReplyChunk, UnitResult
from duplex_server.telemetry.latency import Timing
from duplex_server.telemetry.playout import CallLead, Jitter, Lags, RecentLags, ServerLags

PADDING_S = 0.16
WARMUP_S, SECONDS = 3, 60


@dataclass(frozen=True)
class Load:
    calls: int
    lag_s: float  # a SPEAK unit's, at the median
    scatter: float  # between units, as a share
    drift: float = 0  # between seconds, for all calls
    stretch: float = 1  # the factor in one slow stretch of 3 s
    varied_text: bool = False
    uplink_jitter_s: float = 0
    keys: tuple[str, ...] = ("",)  # of the first calls, and the last is that of the rest

    def key(self, call):
        return self.keys[min(call, len(self.keys) - 1)]


IDLE = Load(1, 0.068, 0.03)
BUSY = Load(128, 0.28, 0.13, drift=0.05, stretch=1.7)
FULL = Load(256, 0.455, 0.13, drift=0.13)


def unit_of(second, reply, last=False):
    chunk = reply and ReplyChunk(reply, audio=np.zeros(1, np.float32), last=last)
    return UnitResult(second - 1, not reply, reply, chunk, timings_ms={"total": 400}, heard_s=second)


def units(load, rng):
    """Each unit's result in order of time. Calls start within a second, and speak for five units in ten."""
    levels, stretch_at = [0], rng.uniform(10, 55)
    for _ in range(WARMUP_S + SECONDS + 2):
        levels.append(0.6 * levels[-1] + 0.8 * rng.gauss(0, load.drift))
    results = []
    for call in range(load.calls):
        phase = rng.random()
        for index in range(WARMUP_S + SECONDS):
            due_s, place, transit_s = phase + index + 1, (index + call) % 10, rng.uniform(0, load.uplink_jitter_s)
            lag_s = load.lag_s * math.exp(levels[index] + rng.gauss(0, load.scatter))
            lag_s *= (load.stretch if stretch_at < due_s < stretch_at + 3 else 1) * (1 if place < 5 else 0.2)
            lag_s += (place == 4) * (0.014 + 0.08 * load.lag_s)  # a reply's last unit has more to do
            if load.varied_text and place < 5:
                lag_s += 0.0063 * (min(19, max(1, round(rng.lognormvariate(1.4, 0.5)))) - 4)
            lag_s = min(lag_s, IDLE.lag_s + lag_s * (due_s - 1) / 0.4)  # the first to come find the server idle
            results.append((due_s + transit_s + lag_s, call, index, place, lag_s, transit_s))
    return sorted(results)


def play(load, seed, fixed_ms=None):
    """Returns the measured replies' onsets in ms, and how many of them had a gap."""
    server, calls = ServerLags(), [CallLead(250, load.key(call)) for call in range(load.calls)]
    lags, updated_s = server.update(load.calls), random.Random(seed).random()
    delays_s, onsets_ms, gaps = {}, [], set()
    for at_s, call, index, place, lag_s, transit_s in units(load, random.Random(seed)):
        while updated_s + 1 < at_s:
            lags, updated_s = server.update(load.calls), updated_s + 1
        unit = unit_of(index + 1, (index + call) // 10 + 1 if place < 5 else None, last=place == 4)
        if (lead_ms := calls[call].on_unit(unit, at_s - lag_s, at_s, lags)) is not None:
            delays_s[call] = transit_s + lag_s + (fixed_ms or lead_ms) / 1000
            onsets_ms += [1000 * (delays_s[call] + PADDING_S)] * (index >= WARMUP_S)
        elif place < 5 and transit_s + lag_s > delays_s[call]:
            delays_s[call] = transit_s + lag_s
            gaps |= {(call, index - place)} if index >= WARMUP_S - 1 else set()
        server.on_timing(Timing(str(call), "speak" if place < 5 else "listen", lag_s, {}, load.key(call)))
    return onsets_ms, gaps


def outcome(load, seeds, fixed_ms=None):
    """The median onset in ms, and the share of replies with a gap."""
    runs = [play(load, seed, fixed_ms) for seed in range(seeds)]
    onsets_ms = [onset for onsets, _ in runs for onset in onsets]
    return median(onsets_ms), sum(len(gaps) for _, gaps in runs) / len(onsets_ms)


def test_one_call_hears_speech_within_300_ms_and_without_a_gap():
    for seed in range(50):
        onsets_ms, gaps = play(IDLE, seed)
        assert median(onsets_ms) < 290
        assert not gaps


@pytest.mark.parametrize(("load", "seeds"), [(BUSY, 4), (FULL, 1)])
def test_under_load_at_most_one_reply_in_a_hundred_has_a_gap_where_a_fixed_buffer_fails(load, seeds):
    (onset_ms, gaps), (fixed_onset_ms, fixed_gaps) = outcome(load, seeds), outcome(load, seeds, fixed_ms=250)
    assert gaps <= 0.01
    assert fixed_gaps > 0.015
    assert onset_ms < 1.5 * fixed_onset_ms


@pytest.mark.parametrize("load", [Load(1, 0.068, 0.03, varied_text=True), Load(1, 0.068, 0.03, uplink_jitter_s=0.15)])
def test_the_lead_grows_for_a_call_whose_own_units_vary(load):
    (onset_ms, gaps), (_, short_gaps) = outcome(load, 200), outcome(load, 200, fixed_ms=50)
    assert gaps <= 0.01 < short_gaps
    assert onset_ms < 478  # with the fixed buffer, and no jitter


def steady(lags_s, seconds=40):
    server = ServerLags()
    for _ in range(seconds):
        for call, lag_s in enumerate(lags_s):
            server.on_timing(Timing(str(call), "speak", lag_s, {}))
        lags = server.update(len(lags_s))
    return server, lags.of_all


def test_a_few_slow_calls_delay_nobody_else():
    assert steady([0.07, 5])[1] == Lags(0.07, 0)
    assert steady([0.1] * 46 + [0.9] * 4)[1] == Lags(0.1, 0)


def test_a_slow_call_that_does_most_of_the_speaking_widens_no_other_calls_margin():
    server = ServerLags()
    for second in range(30):
        server.on_timing(Timing("video", "speak", 0.4, {}))
        for call in range(4):
            server.on_timing(Timing(str(call), "speak" if second % 10 == call else "listen", 0.07, {}))
        lags = server.update(5)
    assert lags.of_all.lead_s(0.07) == pytest.approx(0.03)


def leads_ms_beside(slow_lags_s, key):
    """Of a call whose own units lag by 70 ms, while the key "video" has calls with these lags."""
    server, call, leads_ms = ServerLags(), CallLead(250, key), []
    for second in range(1, 41):
        for number, lag_s in enumerate(slow_lags_s):
            server.on_timing(Timing(str(number), "speak", lag_s, {}, "video"))
        leads_ms.append(call.on_unit(unit_of(second, second), second, second + 0.07, server.update(0)))
        server.on_timing(Timing("own", "speak", 0.07, {}, key))
    return leads_ms


@pytest.mark.parametrize("slow_lags_s", [[0.9, 0.95], [0.15, 0.2, 0.25], [0.6] * 40])
def test_the_slow_calls_of_one_key_change_no_lead_of_another_keys(slow_lags_s):
    assert leads_ms_beside(slow_lags_s, "other") == leads_ms_beside([], "other")
    assert leads_ms_beside(slow_lags_s, "video")[-1] > 150


@pytest.mark.parametrize("keys", [("big",), ("small", "big")])
def test_a_real_load_from_one_key_gives_every_call_the_lead_that_it_needs(keys):
    assert play(replace(BUSY, keys=keys), 0) == play(BUSY, 0)


def test_new_calls_count_before_their_lag_shows_and_a_past_load_is_forgotten():
    server, _ = steady([0.1] * 10)
    assert server.update(110).of_all.high_s == pytest.approx(0.5)
    assert [server.update(0) for _ in range(30)][-1] == RecentLags()


def test_calls_that_stay_paused_stop_counting():
    server = ServerLags()
    highs_s = [server.update(100).of_all.high_s for _ in range(125)]
    assert (highs_s[0], highs_s[-1]) == (pytest.approx(0.4), 0)


def everyones(high_s):
    lags = Lags(high_s, 0.1 * bool(high_s))
    return RecentLags(lags, lags)


def test_a_calls_first_reply_gets_the_full_buffer_or_what_the_load_needs():
    leads_ms = [CallLead(250).on_unit(unit_of(1, 1), 1, 1.07, everyones(high)) for high in (0, 0.45, 9)]
    assert leads_ms == [250, 680, 1000]


def test_a_slow_first_piece_is_held_for_less_and_a_whole_reply_not_at_all():
    call, busy = CallLead(250), everyones(0.45)
    assert [call.on_unit(unit_of(n, 1), n, n + 0.3, busy) for n in range(1, 11)] == [450, *[None] * 9]
    lags_s = {11: 0.2, 12: 0.4, 13: 0.9}
    assert [call.on_unit(unit_of(n, n), n, n + lag_s, busy) for n, lag_s in lags_s.items()] == [550, 350, 150]
    assert call.on_unit(unit_of(14, 14, last=True), 14, 14.3, busy) == 0
    assert call.on_unit(unit_of(14, 15), None, 14.9, busy) == 350  # after typed text, by the engine's own time


def test_a_server_that_misses_every_unit_still_gets_a_lead_for_their_range():
    call, lags_s = CallLead(250), [1.2, 1.5, 1.8] * 5
    leads_ms = [call.on_unit(unit_of(n, n), n, n + lag_s, RecentLags()) for n, lag_s in enumerate(lags_s, 1)]
    assert leads_ms[-3:] == [600, 300, 150]


def test_jitter_ignores_the_clocks_offset_and_an_outage():
    jitter = Jitter()
    for transit_s in (0, 0.08, 0.02, 4.5, 3.5, 2.5, 1.5, 0.5, 0.01):
        jitter.add(1e6 + transit_s)
    assert [jitter.allowance_s(1e6 + transit_s) for transit_s in (0.01, 0.2)] == pytest.approx([0.1, 0])
