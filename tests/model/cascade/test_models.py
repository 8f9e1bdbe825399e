import asyncio
import contextvars
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest

from duplex_model.cascade.models import ModelThread, Parts
from duplex_model.cascade.utterance import CallRecogniser, Utterance
from duplex_model.engine import Recognised
from duplex_model.fairness import CALLER, Caller
from tests.clock import simulated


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
        assert await parts.recognise(np.zeros(seconds * 16_000), real_time=True) == where


@simulated
@pytest.mark.parametrize(("waited_s", "seconds", "real_time"), [(0, 10, True), (0, 20, False), (20, 20, True)])
async def test_speech_is_in_real_time_if_the_call_has_lasted_about_as_long(waited_s, seconds, real_time):
    async def recognise(samples, language, real_time):
        return Recognised(str(real_time))

    utterance = Utterance(CallRecogniser(SimpleNamespace(recognise=recognise), None, lambda: True))
    await asyncio.sleep(waited_s)
    for frame in np.zeros((seconds * 16_000 // 512, 512)):
        utterance.add(frame)
    assert await utterance.words() == str(real_time)


@simulated
@pytest.mark.parametrize(("joins_s", "longest_s"), [(0, 10), (22, 10), (99, 25)])
async def test_a_monologue_is_recognised_in_short_pieces_once_another_call_is_open(joins_s, longest_s):
    async def recognise(samples, language, real_time):
        pieces.append(samples)
        return Recognised()

    pieces, heard_s, speech = [], 0, np.random.default_rng(0).normal(size=(1500, 512))
    utterance = Utterance(CallRecogniser(SimpleNamespace(recognise=recognise), None, lambda: heard_s < joins_s))
    for frame in speech:
        utterance.add(frame)
        heard_s += 0.032
    await utterance.words()
    assert 0.8 * longest_s - 0.1 < max(map(len, pieces)) / 16_000 <= longest_s
    assert np.array_equal(np.concatenate(pieces), speech.ravel())
