import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duplex_model.engine import EngineInfo
from duplex_server.auth.keys import ANYONE
from duplex_server.cluster import registry as registry_module
from duplex_server.cluster.metrics import merge_metrics
from duplex_server.cluster.registry import Member, ReplicaRegistry, unless_lost
from duplex_server.cluster.reports import Report
from duplex_server.coordinator.admission import Admission
from duplex_server.errors import Cause, EndOfCallError


def report(slots, **more):
    engine = EngineInfo("fake", slots, vision=False, speech=True, voice_cloning=False) if slots else None
    return Report(name="any", address="127.0.0.1:1", engine=engine, **more)


STEPS = ["join", "join", "call", "call", "call", "report", "leave", "end", "cut_off", "drain", "lose"]


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 8)), min_size=8))
def test_no_replica_is_overfilled_and_nobody_waits_beside_a_free_slot_or_is_refused_beside_a_free_place(steps):
    async def caller(registry, admission):
        queue_was_full = admission.waiting == 3
        try:
            async with registry.place(ANYONE) as place:
                member = place.member
                assert member.reached
                assert len(member.tickets.keys() | member.report.calls.keys()) <= member.report.engine.max_calls
                await place.ended.wait()
        except EndOfCallError:
            assert queue_was_full or not registry.ready

    async def play():
        admission, callers = Admission(max_queue=3), []
        registry = ReplicaRegistry(admission)
        for step, number in [*steps, *[("lose", 0)] * len(steps)]:
            member = registry.members[number % len(registry.members)] if registry.members else None
            if step == "join":
                from_before = {"earlier": "a call"} if number > 5 else {}
                registry.set_reached(registry.join(report(1 + number % 3, calls=from_before)), True)
            elif step == "call":
                callers.append(asyncio.create_task(caller(registry, admission)))
            elif step == "leave":
                if staying := [each for each in callers if not each.done()]:
                    callers.remove(leaver := staying[number % len(staying)])
                    leaver.cancel()
            elif member and step in ("report", "end"):
                ended = list(member.tickets)[: step == "end"]
                calls = dict.fromkeys(member.tickets.keys() - ended, "a call")
                registry.update(member, member.report.model_copy(update={"calls": calls, "ended": ended}))
            elif member and step == "cut_off":
                registry.set_reached(member, not member.reached)
            elif member and step == "drain":
                registry.update(member, report(0))
            elif member:
                registry.lose(member)
            for _ in range(10):
                await asyncio.sleep(0)
            assert admission.calls == sum(len(member.tickets) for member in registry.members)
            assert not (admission.waiting and any(member.room for member in registry.members))
        assert all(each.done() for each in callers)
        await asyncio.gather(*callers)

    asyncio.run(play())


async def test_a_new_gateway_queues_callers_while_earlier_calls_hold_every_slot():
    registry, told = ReplicaRegistry(Admission(max_queue=1)), []
    registry.set_reached(member := registry.join(report(1, calls={"earlier": "a call"})), True)

    def on_queued(queued):
        told.append(queued.position)
        registry.update(member, report(1))

    async with registry.place(ANYONE, on_queued) as place:
        assert (told, place.member) == ([1], member)


async def test_a_replica_that_falls_silent_ends_its_calls(monkeypatch):
    monkeypatch.setattr(registry_module, "_LAST_EVENTS_S", 0)
    member = Member(report(1))
    member.lost.set()
    with pytest.raises(EndOfCallError) as raised:
        await unless_lost(member, asyncio.Event().wait())
    assert raised.value.cause is Cause.ENGINE_LOST


def test_a_replica_that_does_not_answer_is_shown_as_down():
    merged = merge_metrics("# TYPE duplex_ready gauge\nduplex_ready 0\n", {"a": None}).decode()
    assert 'duplex_replica_up{replica="a"} 0.0' in merged
    assert 'duplex_ready{replica="door"} 0.0' in merged
