"""The queue, a call's time limits, its rate of events and draining, in simulated time."""

import asyncio
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_server import limits
from duplex_server.auth.keys import ANYONE, Owner
from duplex_server.coordinator.admission import Admission
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.protocols.selection import select_protocol
from tests.clock import simulate, simulated
from tests.server.client import b64, second
from tests.server.fakes import FakeEngine
from tests.server.in_process import InProcess
from tests.server.phone import Phone, Wire


def serving(slots=1, **options):
    return InProcess(FakeEngine(slots), **options)


async def dial(server, owner=ANYONE, query=None, **payload):
    phone = Phone(None, None)
    phone.sessions, phone.wire, phone.extensions = server.front_ends.local.sessions, Wire(phone._on_message, 0), {}
    phone._run(phone.sessions.connect(phone.wire, select_protocol(query or {}, ())[0], owner))
    if not query:
        phone.send("session.init", payload=payload)
    await asyncio.sleep(0.01)
    return phone


def places(phone):
    told = [event["position"] for _, event in phone.events if "position" in event]
    return list(dict.fromkeys(told))


def error(phone):
    return next((event["error"] for event in phone.of("error")), {})


def warnings(phone):
    return [event["code"] for event in phone.of("session.warning")]


@simulated
async def test_callers_wait_in_order_see_their_place_and_past_the_queue_get_a_hint():
    server = serving(max_queue=3)
    first, vanishing, leaving, last, refused = [await dial(server) for _ in range(5)]
    assert (error(refused)["code"], error(refused)["retry_after_s"], refused.wire.close_code) == (
        "queue_full",
        15,
        1013,
    )
    assert (await server.metric("calls"), await server.metric("queue")) == (1, 3)
    vanishing.wire.reset()
    await asyncio.sleep(10)
    await leaving.hang_up()
    assert not last.of("session.queue_done")
    await first.hang_up()
    assert (places(first), places(leaving), places(last)) == ([], [2, 1], [3, 2, 1])
    kinds = [event["type"].removeprefix("session.") for _, event in last.events]
    assert list(dict.fromkeys(kinds)) == ["queued", "queue_update", "queue_done", "created"]  # its early init counted
    assert len(server.context.engine.conversations) == 2
    await last.hang_up()


@simulated
async def test_the_queues_wait_counts_only_callers_who_queued():
    server = serving(2)
    first, _, _ = [await dial(server) for _ in range(3)]
    await asyncio.sleep(10)
    await first.hang_up()
    waits = [await server.metric(f"queue_wait_seconds_{part}") for part in ("count", "sum")]
    assert waits == [1, pytest.approx(10, abs=0.1)]


@simulated
async def test_an_openai_client_waits_too_and_nobody_waits_for_ever():
    server = serving()
    first, patient = await dial(server), await dial(server, query={"model": "m"})
    patient.send("session.update", session={"instructions": "Hum."})
    unlucky = await dial(server)
    await first.hang_up()
    assert [event["type"] for _, event in patient.events] == ["session.queued", "session.created", "session.updated"]
    await asyncio.sleep(limits.QUEUE_TIMEOUT_S + 1)
    assert "limit of 120 s" in error(unlucky)["message"]
    assert not error(patient)


@simulated
async def test_a_key_at_its_limit_is_refused_at_once_and_cannot_resume_anothers_call():
    server, ann, bob = serving(2), Owner("ann", 1), Owner("bob")
    anns = await dial(server, ann, extensions={"resume": True})
    assert error(await dial(server, ann))["code"] == "key_limit"
    assert (await dial(server, bob)).of("session.created")
    anns.wire.reset()
    resume = server.sessions.resume
    for owner, answer in ((bob, "refused"), (ann, "session.resumed")):
        server.sessions.resume = lambda socket, adapter, owner=owner: resume(socket, adapter, owner)
        assert (await anns.redial())[0]["type"] == answer


@given(
    st.lists(st.tuples(st.sampled_from(["ask", "ask", "leave", "pass", "restart"]), st.integers(0, 50)), max_size=40)
)
def test_whatever_callers_do_no_slot_is_lost_or_given_twice_or_out_of_order(steps):
    async def run():
        admission, tasks, inside, admitted = Admission(3), [], [], []
        admission.open(engine := FakeEngine(2).info)

        async def call(number, owner):
            with suppress(EndOfCallError):
                async with admission.slot(owner):
                    admitted.append(number)
                    inside.append(owner.name)
                    try:
                        await asyncio.sleep(1000)
                    finally:
                        inside.remove(owner.name)

        for action, number in steps:
            if action == "ask":
                tasks.append(asyncio.create_task(call(len(tasks), Owner("a", 1) if number % 3 else ANYONE)))
            elif action == "leave" and tasks:
                tasks[number % len(tasks)].cancel()
            elif action == "restart":
                admission.close(EndOfCallError(Cause.ENGINE_LOST))
                admission.open(engine)
            await asyncio.sleep(number * (action == "pass"))
            assert (len(inside) <= 2, inside.count("a") <= 1, admission.waiting <= 3) == (True, True, True)
            assert not admission.waiting or admission.calls == 2
        await asyncio.gather(*tasks, return_exceptions=True)
        assert (admission.calls, admission.waiting, admission._by_owner) == (0, 0, {})
        assert admitted == sorted(admitted)

    simulate(run())


async def stream(phone, seconds, level):
    for _ in range(seconds):
        phone.send("input.append", input={"audio": b64(second(level))})
        await asyncio.sleep(1)


@simulated
async def test_a_quiet_call_is_warned_and_ended_but_sound_or_a_pause_keeps_it():
    phone = await dial(serving(idle_seconds=60))
    await stream(phone, 45, 0)
    assert warnings(phone) == ["idle_ending"]
    await stream(phone, 100, 0.03)
    phone.send("session.pause")
    await asyncio.sleep(200)
    phone.send("session.unpause")
    await stream(phone, 59, 0.01)  # a room's noise
    assert not error(phone)
    await stream(phone, 2, 0)
    assert (error(phone)["code"], warnings(phone)) == ("idle_timeout", ["idle_ending", "idle_lifted", "idle_ending"])


@simulated
async def test_a_call_ends_at_its_longest_after_a_warning():
    phone = await dial(serving(max_call_seconds=100))
    await stream(phone, 101, 0.5)
    assert (phone.times("session.warning"), phone.times("error")) == ([pytest.approx(70)], [pytest.approx(100)])
    assert error(phone)["code"] == "call_timeout"


@simulated
async def test_a_flood_of_events_is_refused_and_a_flood_of_sound_only_slowed():
    server = serving(3)
    flooding, worklet, recording = [await dial(server) for _ in range(3)]
    for _ in range(limits.EVENT_BURST * 3):
        flooding.send("playback.ack", reply=0, played_ms=0)
        recording.send("input.append", input={"audio": b64(second(0)[:160])})
    for _ in range(375 * 8):
        worklet.send("input.append", input={"audio": b64(second(0)[:43])})
        await asyncio.sleep(1 / 375)
    assert f"limit of {limits.EVENTS_PER_S} a second" in error(flooding)["message"]
    assert (error(worklet), error(recording), len(recording.of("response.output.delta"))) == ({}, {}, 30)
    assert recording.times("response.output.delta")[-1] > 0.5


@simulated
async def test_draining_admits_nobody_and_lasts_until_the_calls_or_the_time_have_ended():
    server, clock = serving(drain_seconds=20), asyncio.get_running_loop().time
    talking, waiting = await dial(server), await dial(server)
    await server.drain()
    assert (clock(), error(waiting)["code"], error(await dial(server))["code"]) == (
        pytest.approx(20.02),
        "not_ready",
        "not_ready",
    )
    assert (warnings(talking), error(talking)) == (["server_stopping"], {})
    await asyncio.gather(server.drain(), talking.hang_up())
    assert clock() < 21
