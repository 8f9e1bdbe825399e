import asyncio
from types import SimpleNamespace

import pytest

from duplex_server.telemetry import loop_monitor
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


@pytest.mark.parametrize(("idle", "wakes"), [(False, 50), (True, 4)])
@simulated
async def test_an_idle_process_is_woken_less_often(idle, wakes):
    asked = []
    await LoopMonitor("any").measure(lambda: asked.append(1) or idle)
    assert len(asked) == pytest.approx(wakes, abs=1)


@pytest.mark.parametrize(("cpu_s", "busy"), [(0.1, False), (0.6, True)])
@simulated
async def test_a_process_is_busy_by_its_latest_second(monkeypatch, cpu_s, busy):
    clocks = {"perf_counter": asyncio.get_running_loop().time, "process_time": iter([0, cpu_s]).__next__}
    monkeypatch.setattr(loop_monitor, "time", SimpleNamespace(**clocks))
    monitor = LoopMonitor("any")
    assert not monitor.is_busy()
    await monitor.measure()
    assert monitor.is_busy() == busy
