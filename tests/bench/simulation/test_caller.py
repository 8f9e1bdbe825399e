"""Pacing and lag arithmetic, against a scripted connection in simulated time."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_bench.client import Audio, Notice, TurnEnd, UnitDone
from duplex_bench.client.connection import Traffic
from duplex_bench.client.events import Parser
from duplex_bench.errors import CallFailedError
from duplex_bench.simulation.call_log import CallLog
from duplex_bench.simulation.caller import ANSWER_TIMEOUT_S, Caller
from duplex_bench.simulation.clips import Clip, EncodedClip
from duplex_bench.simulation.plan import Plan
from duplex_bench.simulation.player import Player
from tests.bench.peer import samples_of
from tests.clock import SimulatedLoop

START_S = 100.0


class ScriptedConnection:
    """`script(unit)` lists what follows a unit: (delay, a delta as a dict, an event or an error)."""

    def __init__(self, script, stalls_s=None):
        self.script, self.stalls_s = script, stalls_s or {}
        self.events = asyncio.Queue()
        self.sent_at, self.samples, self.closed_at = [], 0, None
        self.traffic, self.parser = Traffic(), Parser({})

    async def send(self, message):
        loop = asyncio.get_running_loop()
        self.sent_at.append(loop.time())
        self.traffic.up += 10
        await asyncio.sleep(self.stalls_s.get(len(self.sent_at) - 1, 0))
        unit = self.samples // 16_000
        self.samples += len(samples_of(message))
        if self.samples // 16_000 > unit:
            for delay_s, event in self.script(unit):
                loop.call_later(delay_s, self._arrive, event, loop.time() + delay_s)

    def _arrive(self, event, now_s):
        events = self.parser.message({"type": "response.output.delta"} | event) if isinstance(event, dict) else [event]
        for each in events:
            self.events.put_nowait(each if isinstance(each, Exception) else replace(each, received_s=now_s))

    async def receive(self):
        event = await self.events.get()
        if isinstance(event, Exception):
            raise event
        return event

    async def close(self):
        self.closed_at = asyncio.get_running_loop().time()


def listens(unit, delay_s=0.05):
    return [(delay_s, UnitDone(unit))]


def hold(connection, seconds=3, warmup_s=0, chunk_ms=40):
    """Returns the call's log, and when its microphone opened."""
    plan, log = Plan(calls=8, seconds=seconds, warmup_s=warmup_s, chunk_ms=chunk_ms), CallLog(7, player=Player(100))
    source = EncodedClip(Clip(np.zeros(5000, np.float32)), chunk_ms)
    with asyncio.Runner(loop_factory=lambda: SimulatedLoop(START_S)) as runner:
        runner.run(Caller(connection, source, plan, log, runner.get_loop().time).run(START_S))
    return log, START_S + plan.phase_s(7)


def lags(log):
    return [unit.lag_ms for unit in log.units]


@given(chunk_ms=st.integers(10, 1000), delays_ms=st.lists(st.integers(1, 4000), min_size=1, max_size=4))
def test_lag_runs_from_the_message_that_completes_a_unit(chunk_ms, delays_ms):
    connection = ScriptedConnection(lambda unit: listens(unit, delays_ms[unit] / 1000))
    log, opens_s = hold(connection, seconds=len(delays_ms), chunk_ms=chunk_ms)
    assert (log.outcome, lags(log)) == ("completed", delays_ms)
    chunks = -(-1000 * len(delays_ms) // chunk_ms)
    assert connection.sent_at == pytest.approx([opens_s + (n + 1) * chunk_ms / 1000 for n in range(chunks)], abs=1e-9)


def test_lag_runs_from_when_the_audio_was_due_even_if_an_earlier_write_blocked():
    log, _ = hold(ScriptedConnection(listens, stalls_s={10: 3.56}))  # until 4 s into the call
    assert lags(log) == [3050, 2050, 1050]


def test_lag_ends_at_a_units_last_event_and_any_speech_makes_it_speak():
    def script(unit):
        return [
            (0.2, Notice("frame_dropped", "broken")),
            (0.3, Audio(24_000, lambda: np.ones(24_000))),
            (
                0.4,
                UnitDone(
                    unit, True, 24_000, {"decode_ms": 5, "total_ms": 9, "wall_clock_ms": 9, "kv_cache_length": 40}
                ),
            ),
        ]

    log, opens_s = hold(ScriptedConnection(script), seconds=2)
    assert lags(log) == [400, 400]
    last = log.units[1]
    assert last.sent_s == pytest.approx(opens_s - START_S + 2)
    assert (last.speaks, last.speech_samples, last.context_tokens) == (True, 24_000, 40)
    assert last.stages_ms == {"decode": 5, "total": 9}
    assert log.warnings == {"frame_dropped: broken": 2}


def test_a_stalled_write_counts_as_lag_and_later_sends_catch_up():
    connection = ScriptedConnection(listens, stalls_s={24: 0.1})
    log, opens_s = hold(connection, seconds=2)
    assert lags(log) == [150, 50]
    assert log.send_delays_ms == pytest.approx([0] * 25 + [60, 20] + [0] * 23, abs=1e-6)
    assert log.longest_write_ms == pytest.approx(100)
    assert connection.sent_at[-1] == pytest.approx(opens_s + 2, abs=1e-9)


def test_delays_in_the_warm_up_are_not_counted():
    log, _ = hold(ScriptedConnection(listens, stalls_s={3: 0.2}), seconds=2, warmup_s=1)
    assert log.send_delays_ms == pytest.approx([0] * 50, abs=1e-6)
    assert (len(log.units), log.longest_write_ms, log.traffic.up) == (3, 0, 500)


@pytest.mark.parametrize(
    ("connection", "expected"),
    [
        (lambda: ScriptedConnection(lambda unit: listens(unit) if unit != 1 else []), [50, None, 50]),
        (lambda: ScriptedConnection(lambda unit: [(0.1, TurnEnd())]), [None] * 3),
        (lambda: ScriptedConnection(listens, stalls_s={30: 1e6}), [50]),
    ],
    ids=["a unit is skipped", "no unit is finished", "the server stops reading"],
)
def test_a_call_that_is_not_answered_fails_at_its_deadline(connection, expected):
    connection = connection()
    log, opens_s = hold(connection)
    assert (log.outcome, lags(log)) == ("failed", expected)
    assert "unanswered" in log.reason
    assert connection.closed_at == pytest.approx(opens_s + 3 + ANSWER_TIMEOUT_S)


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (CallFailedError("session_failed: out of memory"), "out of memory"),
        (UnitDone(0), "twice"),
        (UnitDone(2), "before its last sample"),
        (UnitDone(-1), "before its last sample"),
    ],
)
def test_a_fault_ends_the_call_at_once_and_keeps_what_was_measured(event, reason):
    connection = ScriptedConnection(lambda unit: [(0.1, event)] if unit == 1 else listens(unit))
    log, opens_s = hold(connection)
    assert (log.outcome, lags(log)) == ("failed", [50, None])
    assert reason in log.reason
    assert connection.closed_at == pytest.approx(opens_s + 2.1)
