"""Healthy calls beside every kind of bad client, on the real server with the tiny checkpoint."""

import asyncio
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest

from duplex_model.resources import ASSETS
from duplex_model.speech.media import read_audio
from tests.server import troublemakers as bad
from tests.server.client import append, dial
from tests.serving import TINY_FLAGS, readings, serve, until

SOUND = read_audio(ASSETS / "sample_call.wav")
# The program as it is, but with less patience, so that its timeouts can be waited for.
IMPATIENT = """
from duplex_server import limits
from duplex_server.cli import commands
from duplex_server.transports import parsers
limits.SEND_TIMEOUT_S = limits.RESUME_TIMEOUT_S = limits.REQUEST_TIMEOUT_S = parsers._GRACE_S = 2
commands.main()
"""


async def healthy(server, seed, done, started=None):
    """Returns each unit's words. It has at least 12 units, and goes on until `done` says so."""
    units = []
    async with dial(server) as caller:
        await caller.start(config={"seed": seed, "barge_in": False})
        if started:
            await started.wait()
        while len(units) < 12 or not done(len(units)):
            await caller.send(append(SOUND.take(np.arange(16_000) + 16_000 * len(units), mode="wrap")))
            units.append([(delta["kind"], delta.get("text")) for delta in await caller.unit()])
            await asyncio.sleep(0.5 if started else 0)
        assert not caller.warnings
    return units


def held(server):
    """Pages, tasks and descriptors. The vitals are up to a second old, and a reading's own are among them."""
    now = readings(server)
    process = psutil.Process(server.process.pid)
    return {
        **{name: value for name, value in now.items() if name.startswith(("duplex_pool", "duplex_tasks"))},
        "calls": now["duplex_calls"] + now["duplex_queue"],
        "descriptors": [now["process_open_fds"], *(child.num_fds() for child in process.children())],
    }


async def settled(server):
    """What is held once that has been the same for over two rounds of the vitals."""
    seen = []
    while len(seen) < 6 or any(each != seen[-1] for each in seen[-6:]):
        await asyncio.sleep(0.5)
        seen.append(held(server))
    return seen[-1]


@pytest.mark.timeout(300)
async def test_bad_clients_change_no_healthy_call_and_leave_nothing_behind():
    flags = *TINY_FLAGS, "--max-calls", 12, "--max-queue", 16, "--no-recogniser"
    with serve(*flags, program=(sys.executable, "-c", IMPATIENT)) as server:
        before = await settled(server)
        assert before['duplex_pool_used_ratio{pool="llm"}'] == before["calls"] == 0

        over, started = asyncio.Event(), asyncio.Barrier(3)
        calls = [asyncio.create_task(healthy(server, seed, lambda _: over.is_set(), started)) for seed in (1, 2)]
        await started.wait()
        async with bad.never_reading(server):
            kinds = bad.malformed, bad.refused_starts, bad.malformed_in_other_protocols, bad.oversized, bad.flooding
            await asyncio.gather(*(kind(server) for kind in (*kinds, bad.bad_requests)))
            await asyncio.gather(*(bad.vanishing(server, number) for number in range(200)))
            await until(lambda: readings(server)['duplex_calls_ended_total{cause="stalled"}'])
            over.set()
            beside = await asyncio.gather(*calls)
            after = None
            with suppress(TimeoutError):  # only so that a failure shows what is left
                async with asyncio.timeout(90):
                    while (after := held(server)) != before:  # noqa: ASYNC110
                        await asyncio.sleep(0.5)
            assert after == before

        alone = [await healthy(server, seed, len(units).__eq__) for seed, units in zip((1, 2), beside, strict=True)]
        assert beside == alone
        assert all(any(text for unit in units for _, text in unit) for units in alone)
        now = readings(server)
        assert now['duplex_calls_ended_total{cause="full"}'] > 0
        assert now['duplex_calls_ended_total{cause="fault"}'] == now["duplex_engine_restarts_total"] == 0
        assert now['duplex_batch_size_sum{stage="llm"}'] > now['duplex_batch_size_count{stage="llm"}'] > 0
        assert "Traceback" not in server.log()
