import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_model.engine import EngineInfo
from duplex_server.admission import Admission
from duplex_server.cluster import fleet as fleet_module
from duplex_server.cluster.fleet import Fleet, Member, unless_lost
from duplex_server.cluster.merging import merge_metrics
from duplex_server.cluster.reports import Report
from duplex_server.events import Cause, EndOfCallError
from duplex_server.keys import ANYONE


def report(slots, **more):
    engine = EngineInfo("fake", slots, vision=False, speech=True, voice_cloning=False) if slots else None
    return Report(name="any", address="127.0.0.1:1", engine=engine, **more)


@given(
    st.lists(st.tuples(st.sampled_from(["join", "call", "call", "call", "end", "drain", "lose"]), st.integers(0, 8)))
)
def test_no_replica_is_overfilled_and_nobody_waits_beside_a_free_slot(steps):
    async def caller(fleet):
        try:
            async with fleet.place(ANYONE) as place:
                assert len(place.member.tickets) <= place.member.report.engine.max_calls
                await place.ended.wait()
        except EndOfCallError:
            assert not any(member.room for member in fleet.members)

    async def play():
        admission, callers = Admission(max_queue=3), []
        fleet = Fleet(admission)
        for step, number in [*steps, *[("lose", 0)] * len(steps)]:
            member = fleet.members[number % len(fleet.members)] if fleet.members else None
            if step == "join":
                fleet.join(report(1 + number % 3))
            elif step == "call":
                callers.append(asyncio.create_task(caller(fleet)))
            elif member and step == "end":
                fleet.update(member, member.report.model_copy(update={"ended": list(member.tickets)[:1]}))
            elif member and step == "drain":
                fleet.update(member, report(0))
            elif member:
                fleet.lose(member)
            for _ in range(10):
                await asyncio.sleep(0)
            assert admission.calls == sum(len(member.tickets) for member in fleet.members)
            assert not (admission.waiting and any(member.room for member in fleet.members))
        assert all(each.done() for each in callers)
        await asyncio.gather(*callers)

    asyncio.run(play())


async def test_a_replica_that_falls_silent_ends_its_calls(monkeypatch):
    monkeypatch.setattr(fleet_module, "_LAST_WORDS_S", 0)
    member = Member(report(1))
    member.lost.set()
    with pytest.raises(EndOfCallError) as raised:
        await unless_lost(member, asyncio.Event().wait())
    assert raised.value.cause is Cause.ENGINE_LOST


def test_a_replica_that_does_not_answer_is_shown_as_down():
    merged = merge_metrics("# TYPE duplex_ready gauge\nduplex_ready 0\n", {"a": None}).decode()
    assert 'duplex_replica_up{replica="a"} 0.0' in merged
    assert 'duplex_ready{replica="door"} 0.0' in merged
