"""We compute the reference's function, alone and in company."""

import asyncio
from collections import Counter
from dataclasses import replace

import pytest
import torch

from duplex_model.minicpmo import MiniCPMO, ModelOptions
from duplex_model.minicpmo.cache.pages import Pages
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
    parked = set()

    def note_parking():
        parked.update(name for name, pool in model.runtime.pools.items() if pool.pages_parked)

    names = ["duplex_window_basic", "duplex_window_context", "duplex_audio", "duplex_text"]
    await run_staggered(model, names, after_unit=note_parking)
    assert {"llm", "audio", "tts"} <= parked
    assert [model.runtime.pools[name].pages_parked for name in ("llm", "audio", "tts")] == [0, 0, 0]


@pytest.mark.gpu
async def test_scenarios_match_in_the_serving_precision(load_small):
    await run_staggered(load_small("cuda", "auto"), NAMES, BF16_TOLERANCE)


@pytest.mark.parametrize(
    ("device", "precision", "tolerance"),
    [("cpu", "fp32", FP32_TOLERANCE), pytest.param("cuda", "auto", BF16_TOLERANCE, marks=pytest.mark.gpu)],
)
async def test_scenarios_match_with_every_context_parked_after_every_unit(
    small_folder, device, precision, tolerance, monkeypatch
):
    def plan(*arguments, inner=Planner.plan, **options):
        planned = inner(*arguments, **options)
        return replace(planned, pools=replace(planned.pools, parked_pages=8000))

    def park(pages):
        pool = pages.pool
        slots = pool._slots[pages.ids]
        while len(ids := pool._give_up(pages, {pool.new(), *pool._batch})):
            pool._park(ids, for_fetch=True)
        parked.append(pool.is_parked(pages))
        if move := pool._move_for(slots):
            move.result()
        pool.data[:, slots[pool._slots[pages.ids] < 0]] = torch.nan
        if device == "cuda":
            torch.cuda.current_stream().synchronize()

    parked = []
    monkeypatch.setattr(Planner, "plan", plan)
    monkeypatch.setattr(Pages, "rest", park)
    options = ModelOptions(str(small_folder), device, max_calls=13, precision=precision, trace=True)
    model = MiniCPMO.load(options)
    await run_staggered(model, scenarios.NAMES if device == "cuda" else scenarios.NAMES[2:], tolerance)
    assert len(parked) > 50
    assert all(parked)
    assert (model.runtime.llm.pool.pages_in_use, model.runtime.llm.pool.pages_parked) == (0, 0)
