"""A whole soak, on a server that it starts."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from duplex_bench.client.address import Address, ask_status
from duplex_bench.errors import BenchError, CallFailedError
from duplex_bench.load.gauges import BLOCKS, CACHED_VOICES, MEMORY, MIB, Gauges
from duplex_bench.load.launch import launched_server
from duplex_bench.results.report import Launch
from duplex_bench.suites.soak.callers import Callers
from duplex_bench.suites.soak.checkpoint import write_checkpoint
from duplex_bench.suites.soak.mix import Mix
from duplex_bench.suites.soak.result import FORMAT_VERSION, Hour, Result, checks, trims_between

_FLAGS = "--device", "cpu", "--max-calls", "8", "--flow-steps", "1", "--no-recogniser", "--idle-seconds", "0"
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # at this size more would only spin, which counts as CPU time


def measure(checkpoint: Path, mix: Mix, hours: int, progress: Callable[[str], None]) -> Result:
    with TemporaryDirectory(prefix="duplex-bench-") as folder:
        write_checkpoint(Path(folder), checkpoint, mix.speech_positions)
        flags = ["--model", folder, "--window-tokens", str(mix.window_tokens), *_FLAGS]
        with launched_server(flags, _ONE_THREAD) as (address, launch):
            try:
                return asyncio.run(_soak(address, launch, mix, hours, progress))
            except CallFailedError as error:
                raise BenchError(f"A call failed, so the soak has no result: {error}") from error


async def _soak(address: Address, launch: Launch, mix: Mix, count: int, progress: Callable[[str], None]) -> Result:
    server, gauges, callers, hours = ask_status(address), Gauges(address), Callers(address, mix), list[Hour]()
    if not gauges.sees_workers:
        raise BenchError("This system does not show the server's processes, so their CPU time cannot be read.")
    started_s = time.perf_counter()
    for _ in range(CACHED_VOICES):
        await callers.bring_voice()
    before = gauges.at_rest()
    async with AsyncExitStack() as held:
        await callers.open(held)
        while len(hours) < count:
            hours.append(hour := await _hour(callers, gauges, hours[-1].vitals if hours else before))
            progress(f"Hour {len(hours)} of {count}: {_progress(hour)}")
    after = gauges.idle_again(before)
    seconds, found = round(time.perf_counter() - started_s, 1), list(checks(mix, hours, before, after))
    return Result(FORMAT_VERSION, server, launch, mix, seconds, found, dict(callers.warnings), hours, before, after)


def _progress(hour: Hour) -> str:
    used, blocks = (sum(hour.vitals[name] for name in hour.vitals if name.endswith(end)) for end in (MEMORY, BLOCKS))
    return f"{used / MIB:.1f} MiB, {blocks:,.0f} blocks; a unit took {hour.wall_ms} ms, and {hour.cpu_ms} ms of CPU."


async def _hour(callers: Callers, gauges: Gauges, earlier: dict[str, float]) -> Hour:
    clocks = time.perf_counter, gauges.cpu_s, time.process_time
    starts_s = [clock() for clock in clocks]
    stints = await callers.hour()
    units = sum(stint.units for stint in stints.values())
    wall, cpu, own = (round(1000 * (clock() - at_s) / units, 2) for clock, at_s in zip(clocks, starts_s, strict=True))
    vitals = await asyncio.to_thread(gauges.at_rest, len(callers.mix.units))
    return Hour(stints, trims_between(earlier, vitals), wall, cpu, own, vitals)
