"""A server that is offered more calls than it can compute, in simulated time."""

import asyncio
from dataclasses import replace

import pytest

from duplex_model.engine import EngineInfo
from duplex_server.coordinator.overload import OverloadControl
from duplex_server.telemetry.latency import Timing
from tests.clock import simulated
from tests.server.coordinator.test_admission import dial, error, stream
from tests.server.fakes import FakeEngine
from tests.server.in_process import InProcess

UNITS = EngineInfo("units", 400, vision=False, speech=True, voice_cloning=False, initial_calls=64)
TURNS = replace(UNITS, max_calls=16, initial_calls=2, turn_based=True)


class SerialEngine(FakeEngine):
    """Computes one unit at a time, in 0.1 s. So it carries ten calls, whatever its slots."""

    def __init__(self):
        super().__init__(max_calls=40)
        self.info, self._busy = replace(self.info, initial_calls=2), asyncio.Lock()

    async def open(self, options):
        conversation = await super().open(options)
        send = conversation.send

        async def in_turn(item):
            async with self._busy:
                await asyncio.sleep(0.1)
            await send(item)

        conversation.send = in_turn
        return conversation


@simulated
async def test_offered_twice_what_it_carries_it_queues_and_refuses_and_no_live_call_misses():
    async def call():
        phone = await dial(server)
        while not phone.of("session.created"):  # noqa: ASYNC110
            await asyncio.sleep(1 - asyncio.get_running_loop().time() % 1)  # in step, which is the worst case
        await stream(phone, 1000, 0)

    server = InProcess(SerialEngine(), max_queue=4)
    tasks = [
        asyncio.create_task(each) for each in (server.coordinator.keep_limit_updated(), *(call() for _ in range(20)))
    ]
    await asyncio.sleep(100)
    calls = await server.metric("calls")
    assert 5 <= calls <= 10
    assert [await server.metric(name) for name in ("queue", "overloaded", "missed_units_total")] == [20 - calls, 1, 0]
    assert await server.metric("call_limit") <= calls
    refusal = error(await dial(server))
    assert (refusal["code"], "under its present load" in refusal["message"]) == ("queue_full", True)
    for task in tasks:
        task.cancel()


@simulated
async def test_a_burst_within_the_slots_of_a_lightly_loaded_server_is_all_admitted():
    engine = FakeEngine(30)
    engine.info = replace(engine.info, initial_calls=4)
    server = InProcess(engine, max_queue=0)
    following = asyncio.create_task(server.coordinator.keep_limit_updated())
    phones = [await dial(server) for _ in range(31)]
    await asyncio.sleep(30)
    assert [bool(phone.of("session.created")) for phone in phones] == [True] * 30 + [False]
    assert (error(phones[-1])["code"], await server.metric("overloaded")) == ("queue_full", 0)
    following.cancel()


@simulated
async def test_calls_that_arrive_together_start_spread_over_the_second():
    engine = FakeEngine(50)
    engine.info = replace(engine.info, whole_units=True)
    server = InProcess(engine)
    phones = await asyncio.gather(*(dial(server) for _ in range(50)))
    await asyncio.sleep(3)
    assert max(phone.times("session.queue_done")[0] for phone in phones) <= 1
    starts_s = [phone.times("session.queue_done")[0] for phone in phones]
    assert (starts_s[0], [sum(int((at + 1e-6) % 1 * 5) == part for at in starts_s) for part in range(5)]) == (
        0,
        [10] * 5,
    )


def settle(engine, calls, timings=(), vitals=None, transcript_wait_s=0):
    control = OverloadControl(engine)
    for _ in range(20):
        for timing in timings:
            control.on_timing(timing)
        control.update(calls, vitals or {}, transcript_wait_s)
    return control


def lags(kind, *lags_s):
    return [Timing(str(call), kind, lag_s, {}) for call, lag_s in enumerate(lags_s)]


@pytest.mark.parametrize(
    ("engine", "calls", "load", "signal"),
    [
        (UNITS, 100, {"timings": lags("speak", *[0.8] * 50, *[0.1] * 50)}, "unit_lag"),
        (UNITS, 100, {"vitals": {"frontend1_cpu_cores": 0.9, "frontend2_cpu_cores": 0.85}}, "front_ends"),
        (UNITS, 100, {"transcript_wait_s": 4}, "transcript_wait"),
        (TURNS, 4, {"vitals": {"models_busy_ratio": 0.9}}, "models"),
        (TURNS, 4, {"timings": lags("reply", 0.5, 4, 5, 6)}, "reply_delay"),
    ],
)
def test_each_signal_stops_admission(engine, calls, load, signal):
    control = settle(engine, calls, **load)
    assert (control.overloaded, control.limit < calls) == (True, True)
    assert [name for name, ratio in control.ratios.items() if ratio >= 1] == [signal]


@pytest.mark.parametrize(
    ("engine", "calls", "load"),
    [
        (UNITS, 100, {"timings": lags("speak", *[30] * 20, *[0.1] * 80)}),  # a few do not read their sockets
        (UNITS, 1, {"timings": lags("speak", 30)}),
        (UNITS, 100, {"timings": lags("speak", 30, 30)}),  # the others are paused
        (TURNS, 6, {"timings": [Timing("0", "reply", lag_s, {}) for lag_s in (0.5, 9)]}),  # one has a slow tool
        (UNITS, 3, {"vitals": {"server_cpu_cores": 1}}),  # one sends a recording at full speed
        (TURNS, 4, {"timings": lags("reply", 4, 4.2, 4.1, 4.3)}),  # a remote chat model is always this slow
    ],
)
def test_what_more_calls_would_not_worsen_keeps_nobody_out(engine, calls, load):
    assert settle(engine, calls, **load).limit > calls


@pytest.mark.parametrize(("slow_keys", "overloaded"), [("aa", False), ("aaa", True), ("ac", True), (["", ""], True)])
def test_one_keys_slow_calls_keep_nobody_out_unless_they_are_most_of_the_calls(slow_keys, overloaded):
    control, calls = OverloadControl(UNITS), [("b", 0.1), ("b", 0.1), *((key, 2) for key in slow_keys)]
    for _ in range(20):
        for number, (key, lag_s) in enumerate(calls):
            control.on_timing(Timing(f"call {number}", "speak", lag_s, {}, key))
        control.update(len(calls), {}, 0)
    assert (control.overloaded, control.limit > len(calls)) == (overloaded, not overloaded)
