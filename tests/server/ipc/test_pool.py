import asyncio
import colorsys
import os
import signal
from functools import partial

import psutil
import pytest

from duplex_model.errors import BadInputError, EngineFaultError
from duplex_model.fairness import CALLER, Caller
from duplex_model.isolation import Bounds
from duplex_server.ipc import pool as pools
from duplex_server.ipc.pool import EngineWorkers, WorkerPool
from duplex_server.ipc.worker import vitals_of
from tests.server.api.api import until

BOUNDS = Bounds("The file", 60, 64 * 2**20)


@pytest.fixture
async def pool():
    yield (pool := WorkerPool(2))
    await pool.close()


async def run(pool, work, key="ann", bounds=BOUNDS):
    CALLER.set(Caller(key))
    return await pool.run(work, bounds)


async def test_a_job_beyond_a_bound_is_refused_by_name_and_the_next_is_served(pool):
    with pytest.raises(EngineFaultError, match="exited with code 3"):
        await run(pool, partial(os._exit, 3))
    pid = await run(pool, os.getpid)
    with pytest.raises(BadInputError, match="The file needs more memory than the limit of 64 MiB"):
        await run(pool, partial(bytearray, 65 * 2**20))
    assert len(await run(pool, partial(bytearray, 65 * 2**20), bounds=Bounds("", 60, None))) == 65 * 2**20
    assert await run(pool, os.getpid) == pid
    for work, limit_s in ((partial(sum, range(10**12)), 0.5), (signal.pause, 0.02)):
        with pytest.raises(BadInputError, match=f"limit of {limit_s} s"):
            await run(pool, work, bounds=Bounds("The file", limit_s, None))
    assert await run(pool, os.getpid) != pid
    assert not psutil.pid_exists(pid)


async def test_one_keys_endless_jobs_delay_no_other_key_and_stop_with_their_caller(pool):
    await pool.keep_ready(2)
    pid = await run(pool, os.getpid)
    stuck = [asyncio.create_task(run(pool, signal.pause)) for _ in range(5)]
    await until(lambda: len(pool._idle) == 1 and len(pool._queue._waiting) == 4)
    other = await run(pool, os.getpid, "bob")
    for task in stuck:
        task.cancel()
    await until(lambda: not psutil.pid_exists(pid) and len(pool._idle) == 2)
    assert psutil.pid_exists(other)


async def test_a_worker_is_counted_until_it_has_been_idle(pool, monkeypatch):
    await run(pool, os.getpid)
    assert vitals_of("media", pool.workers)["media_used_bytes"] > 10**7
    monkeypatch.setattr(pools, "_IDLE_S", 0)
    pid = await run(pool, os.getpid)
    await until(lambda: not psutil.pid_exists(pid))
    assert vitals_of("media", pool.workers) == {"media_cpu_cores": 0, "media_used_bytes": 0}


async def test_a_worker_that_is_kept_ready_has_imported_what_the_latest_job_needed(pool):
    await run(pool, partial(colorsys.rgb_to_hls, 0, 0, 0))
    await pool.keep_ready(2)
    has_imported = partial(eval, "'colorsys' in __import__('sys').modules")
    assert await asyncio.gather(*(run(pool, has_imported, key) for key in ("ann", "bob"))) == [True, True]


async def test_a_live_call_with_slow_jobs_gets_low_priority_until_one_is_quick():
    async def niceness(key, call, work=None):
        CALLER.set(Caller(key, call))
        return await workers.run(work or partial(os.nice, 0), BOUNDS)

    workers, usual = EngineWorkers(), os.nice(0)
    slow = partial(
        exec, f"import time\nend = time.process_time() + {pools._SLOW_S}\nwhile time.process_time() < end: pass"
    )
    try:
        assert await niceness("ann", "old") == usual
        await niceness("ann", "1", slow)
        assert await niceness("bob", "2") == usual
        assert await niceness("ann", "new") > usual
        assert await niceness("ann", "old") == usual
        assert [await niceness("ann", "1") > usual for _ in range(2)] == [True, False]
    finally:
        await workers.close()
