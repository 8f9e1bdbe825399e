import asyncio
import contextvars
import random
import threading
from collections import Counter

import pytest

from duplex_model import fairness
from duplex_model.fairness import CALLER, Caller, FairExecutor, FairQueue, Shares, as_bulk
from tests.clock import simulated

ANN, BOB, BOBS_OTHER = Caller("ann", "1"), Caller("bob", "2"), Caller("bob", "3")
CHAT = Caller("cy", live=False)


def submit(executor, caller, job):
    context = contextvars.copy_context()
    context.run(CALLER.set, caller)
    return context.run(executor.submit, job)


async def hold(queue, caller, seconds):
    CALLER.set(caller)
    async with queue.place():
        await asyncio.sleep(seconds)


def test_live_calls_go_first_then_the_lightest_key_then_its_lightest_call():
    now = [0]
    shares = Shares(lambda: now[0])
    shares.charge(BOB, 1)
    shares.charge(ANN, 0.5)
    assert sorted([CHAT, BOB, BOBS_OTHER, ANN], key=shares.rank) == [ANN, BOBS_OTHER, BOB, CHAT]
    shares.charge(ANN, 10)
    assert sorted([ANN, CHAT, BOB], key=shares.rank) == [BOB, CHAT, ANN]
    now[0] += 30
    assert shares.rank(ANN) < shares.rank(CHAT)


def test_a_long_input_goes_after_any_reply_and_before_a_chat_and_counts_as_its_calls():
    shares = Shares(lambda: 0)
    with as_bulk(True):
        bulk = CALLER.get()
    assert not CALLER.get().bulk
    shares.charge(ANN, 2)
    assert shares.leads(ANN, bulk)
    assert shares.leads(bulk, CHAT)
    shares.charge(bulk, 10)
    assert shares.rank(CHAT) < shares.rank(CALLER.get())


def test_the_record_of_ended_calls_does_not_grow():
    now = [0]
    shares = Shares(lambda: now[0])
    for now[0] in range(10_000):
        shares.charge(Caller(call=str(now[0])), 0.1)
    assert len(shares._shares) < 200


@simulated
async def test_a_key_with_many_calls_gets_no_more_time_than_one_with_few():
    queue, served = FairQueue(1), Counter()

    async def work(caller, seconds):
        while True:
            await hold(queue, caller, seconds)
            served[caller.key] += seconds

    callers = [(Caller("many", str(n)), 0.3) for n in range(20)] + [(Caller("few", str(n)), 0.05) for n in range(3)]
    tasks = [asyncio.create_task(work(*each)) for each in callers]
    await asyncio.sleep(100)
    for task in tasks:
        task.cancel()
    assert served["few"] == pytest.approx(50, abs=3)


@simulated
@pytest.mark.parametrize(
    "busy", [[BOB, BOBS_OTHER], [Caller(call="2")] * 2, [Caller(live=False, call=c) for c in "23"]]
)
async def test_one_party_never_holds_every_place(busy):
    queue, clock = FairQueue(2, keeps_one_free=True), asyncio.get_running_loop().time
    others = asyncio.gather(*(hold(queue, caller, 30) for caller in busy))
    await asyncio.sleep(1)
    began = clock()
    await hold(queue, Caller(call="1"), 1)
    assert clock() - began == pytest.approx(1)
    await others


@simulated
@pytest.mark.parametrize("seed", range(20))
async def test_no_place_is_lost_or_given_twice_whoever_is_cancelled(seed):
    rng, queue, inside = random.Random(seed), FairQueue(3, keeps_one_free=True), Counter()

    async def work(caller):
        CALLER.set(caller)
        async with queue.place():
            inside[caller.key] += 1
            try:
                assert inside.total() <= 3
                assert inside[caller.key] <= 2
                await asyncio.sleep(rng.choice([0, 1, 2]))
            finally:
                inside[caller.key] -= 1

    tasks = []
    for _ in range(100):
        tasks.append(asyncio.create_task(work(rng.choice([ANN, BOB, BOBS_OTHER, CHAT]))))
        await asyncio.sleep(rng.choice([0, 0, 0, 1]))
        rng.choice(tasks[-6:]).cancel()
    await asyncio.wait(tasks)
    assert not [task.exception() for task in tasks if not task.cancelled() and task.exception()]
    assert (queue._held, queue._waiting) == (Counter(), {})


def test_a_thread_runs_live_jobs_first_and_skips_cancelled_ones():
    started, gate, order = threading.Event(), threading.Event(), []
    with FairExecutor("test") as executor:
        executor.submit(lambda: (started.set(), gate.wait()))
        started.wait()
        jobs = [submit(executor, each, lambda each=each: order.append(each)) for each in (CHAT, BOB, ANN)]
        jobs[1].cancel()
        failing = submit(executor, CHAT, lambda: 1 / 0)
        gate.set()
    assert (order, type(failing.exception())) == ([ANN, CHAT], ZeroDivisionError)


def test_a_chat_does_not_get_the_gaps_between_the_steps_of_a_reply(monkeypatch):
    monkeypatch.setattr(fairness, "_FOLLOW_UP_S", 60)
    order = []
    with FairExecutor("test") as executor:
        submit(executor, ANN, lambda: None).result()
        chat = submit(executor, CHAT, lambda: order.append("chat"))
        for step in range(50):
            submit(executor, ANN, lambda step=step: order.append(step)).result()
        monkeypatch.setattr(fairness, "_FOLLOW_UP_S", 0)
        submit(executor, ANN, lambda: None)
        chat.result()
    assert order == [*range(50), "chat"]
