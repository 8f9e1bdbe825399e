"""The whole suite on one server."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

from duplex_bench.client import connect
from duplex_bench.client.address import Address, ask_status
from duplex_bench.client.connection import leave_queue
from duplex_bench.errors import BenchError
from duplex_bench.results.report import Launch
from duplex_bench.suites.turns.result import FORMAT_VERSION, Result, tallies, targets
from duplex_bench.suites.turns.schedule import Sitting
from duplex_bench.suites.turns.suite import Suite


def measure(
    address: Address,
    launch: Launch | None,
    sittings: Sequence[Sitting],
    config: dict[str, object],
    seed: int,
    progress: Callable[[str], None],
) -> Result:
    server, started_s = ask_status(address), time.perf_counter()
    if not server.answers_aloud:
        raise BenchError("The suite needs a server that answers aloud, and this one has random weights or no speech.")
    dial = partial(connect, address.realtime_url(video=False), key=address.key, on_queued=leave_queue)
    suite = Suite(dial, config, server.playback_buffer_ms, seed, progress)
    asyncio.run(suite.run(sittings))
    return Result(
        turns_format_version=FORMAT_VERSION,
        server=server,
        launch=launch,
        config=config,
        seed=seed,
        seconds=round(time.perf_counter() - started_s, 1),
        longest_send_delay_ms=suite.longest_send_delay_ms,
        warnings=dict(suite.warnings),
        targets=list(targets(suite.trials)),
        kinds=tallies(suite.trials),
        trials=suite.trials,
    )
