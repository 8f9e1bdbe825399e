import asyncio
import threading
import time
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from duplex_model.fairness import CALLER, Caller
from duplex_model.minicpmo.runtime.graphs import Graphs, StageThread
from duplex_model.minicpmo.runtime.scheduler import Scheduler
from tests.clock import simulated


class Doubler:
    """A request is a number, and costs that much of a limit of 10."""

    limits = (10,)

    def __init__(self):
        self.thread = StageThread("test", torch.device("cpu"))
        self.pools = {}
        self.batches, self.planned, self.gate = [], asyncio.Event(), threading.Event()
        self.gate.set()

    def cost(self, request):
        return (request,)

    def plan(self, batch):
        self.batches.append(batch)
        self.planned.set()

        def work():
            self.gate.wait()
            if 7 in batch:
                raise ArithmeticError("seven")
            return [2 * request for request in batch]

        return work


async def test_batches_fill_in_order_of_deadline():
    scheduler, stage = Scheduler(), Doubler()
    deadlines = {6: 3.0, 5: 1.0, 1: 4.0, 4: 2.0}
    results = await asyncio.gather(*(scheduler.submit(stage, *request) for request in deadlines.items()))
    assert results == [12, 10, 2, 8]
    assert stage.batches == [[5, 4, 1], [6]]


async def test_calls_that_step_together_stay_in_one_batch():
    scheduler, stage = Scheduler(), Doubler()

    async def call(request):
        for _ in range(3):
            await scheduler.submit(stage, request, 0)

    await asyncio.gather(call(1), call(2))
    assert stage.batches == [[1, 2]] * 3


async def test_a_busy_stage_holds_up_no_other():
    scheduler, slow, quick = Scheduler(), Doubler(), Doubler()
    slow.gate.clear()
    waiting = asyncio.create_task(scheduler.submit(slow, 1, 0))
    await slow.planned.wait()
    assert await scheduler.submit(quick, 2, 1) == 4
    slow.gate.set()
    assert await waiting == 2


async def test_a_cancelled_request_is_skipped_and_one_in_flight_reaches_nobody():
    scheduler, stage = Scheduler(), Doubler()
    stage.gate.clear()
    in_flight = asyncio.create_task(scheduler.submit(stage, 1, 0))
    await stage.planned.wait()
    queued, kept = (asyncio.create_task(scheduler.submit(stage, request, 0)) for request in (2, 3))
    await asyncio.sleep(0)
    in_flight.cancel()
    queued.cancel()
    stage.gate.set()
    assert await kept == 6
    assert stage.batches == [[1], [3]]


async def test_a_failure_stays_in_its_batch():
    scheduler, stage = Scheduler(), Doubler()
    failed, fine = await asyncio.gather(*(scheduler.submit(stage, n, 0) for n in (7, 8)), return_exceptions=True)
    assert isinstance(failed, ArithmeticError)
    assert fine == 16


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_graphs_pad_with_blanks_and_forget_the_batch_before(device):
    thread, calls = StageThread("test", torch.device(device)), []

    def double(x):
        calls.append(len(x))
        return 2 * x

    graphs = Graphs(thread, double, lambda size: {"x": np.full(size, -1)}, (2, 4))
    calls.clear()
    runs = [thread.call(lambda x=x: graphs.run(len(x), x=x).tolist()) for x in ([1, 2, 3, 4], [5, 6, 7], [8])]
    assert runs == [[2, 4, 6, 8], [10, 12, 14, -2], [16, -2]]
    assert calls == ([4, 4, 2] if device == "cpu" else [])


async def test_only_a_batch_that_never_ends_counts_as_hung():
    scheduler, stage = Scheduler(), Doubler()
    for checks in (300, 301):
        stage.gate.clear()
        stage.planned.clear()
        work = asyncio.gather(scheduler.submit(stage, 1, 0), scheduler.submit(stage, 2, 0))
        await stage.planned.wait()
        try:
            with pytest.raises(TimeoutError, match="test stage") if checks > 300 else nullcontext():
                for _ in range(checks):
                    scheduler.check_progress()
        finally:
            stage.gate.set()
        await work
    assert (scheduler.take_batches(), scheduler.take_batches()) == ({"test": {2: 2}}, {})


class Timed(Doubler):
    """A batch takes a hundredth of a second for each unit of its cost."""

    def __init__(self):
        super().__init__()
        self.thread.run = lambda work: asyncio.sleep(sum(self.batches[-1]) / 100, work())


@simulated
async def test_a_long_input_gives_way_to_a_unit_and_otherwise_runs_at_full_speed():
    scheduler, stage, clock = Scheduler(), Timed(), asyncio.get_running_loop().time

    async def seconds_for(caller, submit, request, count):
        CALLER.set(caller)
        began = clock()
        for _ in range(count):
            await submit(stage, request, 0)
        return clock() - began

    flood = asyncio.create_task(seconds_for(Caller("bob", "1"), scheduler.submit_bulk, 8, 100))
    await asyncio.sleep(1)
    assert await seconds_for(Caller("ann", "2"), scheduler.submit, 1, 20) <= 0.2 + 0.08
    assert await flood == pytest.approx(8.2, abs=0.02)


async def test_a_chat_that_is_overdue_still_goes_after_a_unit():
    scheduler, stage = Scheduler(), Doubler()

    async def submit(caller, request, deadline):
        CALLER.set(caller)
        await scheduler.submit(stage, request, deadline)

    await asyncio.gather(submit(Caller(live=False), 8, 0), submit(Caller(), 9, time.monotonic() + 0.9))
    assert stage.batches == [[9], [8]]
