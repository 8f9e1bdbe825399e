import asyncio

import pytest

from duplex_server.telemetry.loop_monitor import LoopMonitor
from tests.clock import simulated


@simulated
async def test_a_saturated_process_still_reports_about_once_a_second():
    async def hog():
        while True:
            loop._now_s += 0.1
            await asyncio.sleep(0)

    loop = asyncio.get_running_loop()
    hogging = asyncio.create_task(hog())
    await LoopMonitor("any").measure()
    assert loop.time() == pytest.approx(1.2, abs=0.3)
    hogging.cancel()
