"""We compute the reference's function, alone and in company."""

import asyncio
from collections import Counter

import pytest

from duplex_model.minicpmo import MiniCPMO, ModelOptions
from duplex_model.minicpmo.runtime.memory import MemoryPlan, Planner, Pools
from tests.model.minicpmo.duplex import scenarios
from tests.model.minicpmo.duplex.scenarios import BF16_TOLERANCE, FP32_TOLERANCE
from tests.model.minicpmo.turns.scenarios import TURN_NAMES, TurnComparison

NAMES = [scenarios.NAMES[0], *TURN_NAMES, *scenarios.NAMES[1:]]


def comparison(name, *arguments):
    return (TurnComparison if name in TURN_NAMES else scenarios.Comparison)(name, *arguments)


async def run_staggered(model, names, tolerance=FP32_TOLERANCE, after_unit=lambda: None):
    """Each scenario starts when the one before it has finished its second unit."""
    started = [asyncio.Event() for _ in range(len(names) + 1)]
    started[0].set()

    async def run(place, name):
        def advance(index):
            after_unit()
            if index == 1:
                started[place + 1].set()

        await started[place].wait()
        await comparison(name, model, tolerance).run(advance)

    async with asyncio.TaskGroup() as group:
        for place, name in enumerate(names):
            group.create_task(run(place, name))


def count_shared_batches(model, monkeypatch):
    shared, runtime = Counter(), model.runtime
    stages = {"llm": runtime.llm, "audio": runtime.audio, "vision": runtime.vision, **vars(runtime.speech)}
    for name, stage in stages.items():

        def plan(batch, name=name, inner=stage.plan):
            shared[name] += len(batch) > 1
            return inner(batch)

        monkeypatch.setattr(stage, "plan", plan)
    return shared


@pytest.mark.parametrize("name", NAMES)
async def test_a_scenario_alone_matches_its_recording(model, name):
    await comparison(name, model).run()


async def test_all_scenarios_match_while_sharing_batches(model, monkeypatch):
    shared = count_shared_batches(model, monkeypatch)
    await run_staggered(model, NAMES)
    assert set(+shared) == {"llm", "audio", "vision", "tts", "token2wav"}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
async def test_scenarios_match_when_the_pools_run_dry(small_folder, device, monkeypatch):
    pools = Pools(llm_pages=800, tool_pages=0, audio_pages=1500, tts_pages=660, speakers=1, voices=1)
    monkeypatch.setattr(Planner, "plan", lambda *_, **__: MemoryPlan(4, pools, {}))
    options = ModelOptions(str(small_folder), device, precision="fp32", token2wav_precision="fp32", trace=True)
    model = MiniCPMO.load(options)
    offloaded = set()

    def note_parking():
        offloaded.update(name for name, pool in model.runtime.pools.items() if pool.pages_offloaded)

    names = ["duplex_window_basic", "duplex_window_context", "duplex_audio", "duplex_text"]
    await run_staggered(model, names, after_unit=note_parking)
    assert {"llm", "audio", "tts"} <= offloaded
    assert [model.runtime.pools[name].pages_offloaded for name in ("llm", "audio", "tts")] == [0, 0, 0]


@pytest.mark.gpu
async def test_scenarios_match_in_the_serving_precision(load_small):
    await run_staggered(load_small("cuda", "auto"), NAMES, BF16_TOLERANCE)
