"""Lag against the caller's audio clock, in simulated time."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_model.engine import Audio, Note, UnitResult, Usage
from duplex_server.events import Answer
from duplex_server.telemetry.latency import AudioClock, LatencyObserver
from tests.clock import simulated
from tests.server.client import b64, second
from tests.server.coordinator.test_admission import dial, serving, stream


def slow_down(server, factor):
    """The engine takes `factor` times as long as the audio lasts, and accepts no more meanwhile."""
    conversation = server.context.engine.conversations[0]
    send = conversation.send

    async def slowly(item):
        await asyncio.sleep(factor * len(item.samples) / 16_000)
        await send(item)

    conversation.send = slowly


async def stream_packets(phone, seconds):
    for _ in range(25 * seconds):
        await asyncio.sleep(0.04)
        phone.send("input.append", input={"audio": b64(second(0)[:640])})


@simulated
async def test_lag_counts_live_units_alone_and_a_late_one_is_a_miss():
    server = serving()
    phone = await dial(server)
    await stream(phone, 2, 0)
    slow_down(server, 1.2)
    await stream(phone, 1, 0.5)
    phone.send("input.append", input={"audio": b64(second(0.5).repeat(5))})
    await asyncio.sleep(30)
    counts = [await server.metric(f'unit_lag_seconds_count{{kind="{kind}"}}') for kind in ("listen", "speak")]
    assert (counts, await server.metric("missed_units_total")) == ([2, 1], 1)
    assert await server.metric('stage_seconds_count{stage="prefill"}') == 8


@simulated
async def test_audio_that_waits_in_the_socket_is_late_though_each_packet_is_answered_at_once():
    server = serving()
    phone = await dial(server)
    slow_down(server, 1.45)
    await stream_packets(phone, 20)
    await asyncio.sleep(20)
    lags_s = [0.45 * number + 0.04 for number in range(1, 21)]  # the last is 9 s behind
    assert await server.metric('unit_lag_seconds_sum{kind="listen"}') == pytest.approx(sum(lags_s))
    assert await server.metric("missed_units_total") == sum(lag_s > 1 for lag_s in lags_s)


@simulated
async def test_audio_that_waits_behind_a_calls_history_is_not_counted_but_later_lag_is():
    timings, clock = [], asyncio.get_running_loop().time
    observer = LatencyObserver("call", AudioClock(clock), timings.append)
    observer.on_request(Note("user", "Earlier."))
    for index, lag_s in enumerate([0.9, 0.8, 0.1, 0.9]):
        observer._audio_clock.on_message(1, 0)
        observer.on_request(Audio(second(0)))
        await asyncio.sleep(lag_s)
        observer.on_event(Answer(UnitResult(index, listening=True, heard_s=index + 1), Usage()))
        await asyncio.sleep(1 - lag_s)
    assert [timing.lag_s for timing in timings] == [None, None, pytest.approx(0.1), pytest.approx(0.9)]


@simulated
async def test_a_muted_microphone_and_a_slow_network_are_not_the_servers_lag():
    server = serving()
    phone = await dial(server)
    await stream_packets(phone, 2)
    await asyncio.sleep(9)
    await stream_packets(phone, 2)
    deliver, phone.wire.put = phone.wire.put, (held_up := []).append
    await stream_packets(phone, 3)
    phone.wire.put = deliver
    for message in held_up:
        deliver(message)
    await stream_packets(phone, 2)
    await asyncio.sleep(1)
    assert await server.metric('unit_lag_seconds_count{kind="listen"}') == 7
    assert await server.metric('unit_lag_seconds_sum{kind="listen"}') == pytest.approx(0, abs=0.01)


@simulated
async def test_a_recording_that_the_engine_takes_in_bursts_is_never_late():
    server = serving()
    phone = await dial(server)
    conversation = server.context.engine.conversations[0]
    send = conversation.send

    async def in_bursts(item):
        await asyncio.sleep(0.8 * (len(conversation.received) % 4 == 3))
        await send(item)

    conversation.send = in_bursts
    for _ in range(50):
        phone.send("input.append", input={"audio": b64(second(0))})
    await asyncio.sleep(30)
    assert await server.metric('unit_lag_seconds_count{kind="listen"}') == 1  # the first second could have been live
    conversation.send = send
    await stream_packets(phone, 3)
    await asyncio.sleep(1)
    assert await server.metric('unit_lag_seconds_count{kind="listen"}') == 4


@simulated
async def test_audio_before_the_start_does_not_shift_the_clock():
    server = serving()
    phone = await dial(server, query={"mode": "audio"})
    await stream_packets(phone, 2)
    phone.send("session.init", payload={})
    await stream_packets(phone, 5)
    await asyncio.sleep(1)
    assert await server.metric('unit_lag_seconds_count{kind="listen"}') == 5
    assert await server.metric("missed_units_total") == 0


def test_a_stalled_event_loop_is_the_servers_lag():
    now_s = 0.0
    clock = AudioClock(lambda: now_s)
    clock.on_message(0, 0)
    clock.on_audio(0.04)
    now_s = 5.0
    clock.on_message(5.0, 4.98)
    assert clock.on_audio(0.04) == pytest.approx(0.04)


@given(st.lists(st.floats(0, 0.5), max_size=60))
def test_the_arrival_of_steady_audio_is_found_however_long_the_server_is_busy(busy_s):
    now_s = 0.0
    clock = AudioClock(lambda: now_s)
    for number, work_s in enumerate(busy_s):
        waited_s = max(0, 0.1 * number - now_s)
        now_s += waited_s
        clock.on_message(waited_s, 0)
        assert clock.on_audio(0.1) == pytest.approx(0.1 * number, abs=1e-6)
        now_s += work_s
