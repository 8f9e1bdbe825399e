"""Running ahead and coming back leaves no trace."""

import asyncio

import numpy as np
import pytest

from tests.model.minicpmo.duplex.scenarios import Scenario, audio

SAMPLING = {"decode_mode": "sampling", "tts_temperature": 0.8, "seed": 5}


def pages_in_use(model):
    return {name: pool.pages_in_use for name, pool in model.runtime.pools.items()}


async def play(scenario, model, call, start, stop):
    return [await scenario.step(model, call, index) for index in range(start, stop)]


def assert_same(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        assert (one.index, one.output_tokens, one.codes) == (other.index, other.output_tokens, other.codes)
        assert (one.text, one.usage) == (other.text, other.usage)
        np.testing.assert_array_equal(one.audio, other.audio)


@pytest.mark.parametrize(
    ("name", "overrides", "start", "stop", "crosses"),
    [
        ("duplex_window_basic", {}, 13, 19, "eviction"),
        ("duplex_window_context", {}, 9, 13, "eviction"),
        ("duplex_window_context", {}, 7, 10, "turn end"),
        ("duplex_long", {"generate_audio": False}, 27, 32, "encoder reset"),
        ("duplex_window_basic", SAMPLING | {"max_turn_tokens": 9}, 6, 14, "turn end"),
    ],
)
async def test_restoring_gives_what_never_running_ahead_gives(model, name, overrides, start, stop, crosses):
    scenario = Scenario(name)
    with scenario.call(model, **overrides) as straight, scenario.call(model, **overrides) as call:
        await scenario.prepare(straight)
        expected = await play(scenario, model, straight, 0, stop)
        await scenario.prepare(call)
        await play(scenario, model, call, 0, start)
        before, offset, heard = pages_in_use(model), call._state.context.offset, len(call._state.audio.pages)
        snapshot = call.snapshot()
        assert pages_in_use(model) == before

        ahead = await play(scenario, model, call, start, stop)
        assert {
            "eviction": call._state.context.offset != offset,
            "encoder reset": len(call._state.audio.pages) < heard,
            "turn end": any(unit.end_of_turn for unit in ahead),
        }[crosses]
        call.restore(snapshot)
        assert pages_in_use(model) == before

        await play(scenario, model, call, 0, 3)  # other audio, which overwrites the pages just freed
        await call.prefill_text("This unit stays open.")
        call.restore(snapshot)
        snapshot.release()
        assert_same(await play(scenario, model, call, start, stop), expected[start:])
        assert (call.usage, call.context_tokens) == (straight.usage, straight.context_tokens)


async def test_a_cancelled_unit_is_undone_by_restoring(model):
    scenario = Scenario("duplex_audio")
    with scenario.call(model) as call:
        await scenario.prepare(call)
        await play(scenario, model, call, 0, 5)
        snapshot = call.snapshot()
        await call.prefill(audio(scenario.units[5]["input"]["audio"]))
        generating = asyncio.create_task(call.generate())
        await asyncio.sleep(0)
        with pytest.raises(RuntimeError, match="busy"):
            call.restore(snapshot)
        generating.cancel()
        await asyncio.wait([generating])
        with pytest.raises(RuntimeError, match="failed"):
            await call.generate()
        call.restore(snapshot)
        assert (await scenario.step(model, call, 5)).codes == scenario.units[5]["tts"]["tokens"]


async def test_a_released_or_foreign_snapshot_is_refused(cpu_model):
    scenario = Scenario("duplex_audio")
    with scenario.call(cpu_model) as call, scenario.call(cpu_model) as other:
        await scenario.prepare(call)
        snapshot = call.snapshot()
        with pytest.raises(ValueError, match="another call's"):
            other.restore(snapshot)
        snapshot.release()
        with pytest.raises(ValueError, match="released"):
            call.restore(snapshot)
