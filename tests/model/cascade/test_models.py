import contextvars
from threading import Event

import numpy as np
import pytest

from duplex_model.cascade.models import ModelThread, Parts
from duplex_model.fairness import CALLER, Caller


def test_the_busy_ratio_counts_finished_jobs_and_the_one_in_progress():
    now, started, release = [0], Event(), Event()

    def advance(seconds):
        now[0] += seconds

    with ModelThread(lambda: now[0]) as thread:
        thread.submit(advance, 1).result()
        advance(3)
        ratios = [thread.busy_ratio()]
        job = thread.submit(lambda: (started.set(), release.wait()))
        started.wait()
        advance(2)
        ratios.append(thread.busy_ratio())
        advance(1)
        release.set()
        job.result()
        advance(1)
        ratios.append(thread.busy_ratio())
    assert ratios == [0.25, 1, 0.5]


def test_a_chats_work_does_not_count_as_load():
    now, context = [0], contextvars.copy_context()
    context.run(CALLER.set, Caller(live=False))
    with ModelThread(lambda: now[0]) as thread:
        context.run(thread.submit, now.__setitem__, 0, 5).result()
        assert thread.busy_ratio() == 0


@pytest.mark.parametrize(
    ("live", "seconds", "where"), [(True, 25, "thread"), (False, 3, "thread"), (False, 25, "worker")]
)
async def test_long_speech_holds_the_models_thread_only_for_a_live_call(live, seconds, where):
    CALLER.set(Caller(live=live))
    with ModelThread() as thread:
        parts = Parts(None, lambda _: "thread", None, None, thread, lambda *_: "worker")
        assert await parts.recognise(np.zeros(seconds * 16_000)) == where
