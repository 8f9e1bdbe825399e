from threading import Event

from duplex_model.cascade.models import ModelThread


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
