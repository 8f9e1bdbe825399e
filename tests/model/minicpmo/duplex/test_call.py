"""What the recordings cannot show: our repairs, our limits and chance."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
import torch

from duplex_model.errors import BadInputError
from duplex_model.minicpmo import DuplexCapability, DuplexSettings
from duplex_model.minicpmo.runtime import stages
from duplex_model.minicpmo.runtime.memory import PROMPT_COPY_TOKENS
from tests.model.minicpmo.duplex.scenarios import Comparison, Scenario, audio
from tests.model.minicpmo.duplex.test_snapshots import SAMPLING, play
from tests.paths import VECTORS

SECOND = audio({"file": "inputs/speech.wav", "start": 0, "end": 16000})


def talker(model, **settings):
    """A call that says "aaa" in every unit, for as long as it may."""
    v = model.vocabulary
    said = [v.speak, *v.encode("a") * 3, v.chunk_eos, v.chunk_eos]
    return DuplexCapability(
        model, DuplexSettings(force_listen_count=0, **settings), steer=lambda _, slot, __: said[slot]
    )


async def step(call):
    await call.prefill(SECOND)
    return await call.generate()


async def test_the_scripted_corner_cases_are_repaired(cpu_model):
    scenario, v = Scenario("duplex_scripted"), cpu_model.vocabulary
    with scenario.call(cpu_model) as call:
        await scenario.prepare(call)
        units = await play(scenario, cpu_model, call, 0, 18)
    assert [unit.text for unit in units[9:11]] == [" hello", "🙂<think>"]

    # B3: text after the end of a turn is left for the next unit, and `listen` after it loses nothing.
    assert (units[12].text, units[12].end_of_turn, units[12].stop) == (" yes", True, "turn_end")
    assert units[12].output_tokens[-2:] == [v.turn_eos, v.chunk_eos]
    assert (units[15].text, units[15].listening, units[15].end_of_turn) == (" goodbye", False, True)
    assert units[15].output_tokens[-2:] == [v.turn_eos, v.listen]
    assert len(units[15].audio) == 960 * (len(units[15].codes) + 3) + 3840
    assert [unit.end_of_turn for unit in units[12:]] == [True, True, False, True, False, True]


async def test_a_turns_first_token_is_guessed_to_save_a_pass_and_changes_nothing(cpu_model, monkeypatch):
    v = cpu_model.vocabulary

    def steer(unit, slot, picked):
        if slot == 0:
            return v.listen if unit == 2 else v.speak
        return v.chunk_eos if slot == 4 else picked if picked < v.unit_start else v.encode("a")[0]

    async def run():
        units = []
        with DuplexCapability(cpu_model, DuplexSettings(force_listen_count=0, seed=1), steer=steer) as call:
            await call.prepare(voice=None)
            for index in range(4):
                cpu_model.runtime.scheduler.take_batches()
                await call.prefill(SECOND)
                context_tokens = call.context_tokens
                unit = await call.generate(force_listen=index == 3)
                passes = cpu_model.runtime.scheduler.take_batches()["llm"].total()
                units.append((passes, (context_tokens, unit.output_tokens, unit.codes, call.context_tokens)))
        return zip(*units, strict=True)

    passes, guessing = await run()
    feed_input = DuplexCapability._feed_input

    async def without_guess(call, *arguments):
        is_open, call._state.turn_open = call._state.turn_open, False
        await feed_input(call, *arguments)
        call._state.turn_open = is_open

    monkeypatch.setattr(DuplexCapability, "_feed_input", without_guess)
    plain_passes, plain = await run()
    assert guessing == plain
    assert (passes, plain_passes) == ((5, 4, 5, 2), (5, 5, 5, 2))


async def test_a_seed_decides_a_call_whatever_its_neighbours(model):
    scenario = Scenario("duplex_audio")

    async def run(seed):
        with scenario.call(model, **SAMPLING | {"seed": seed, "top_k": 20 * (seed % 2)}) as call:
            await scenario.prepare(call)
            return [(unit.output_tokens, unit.codes) for unit in await play(scenario, model, call, 0, 8)]

    alone = await run(1)
    first, second, third = await asyncio.gather(run(1), run(2), run(3))
    assert any(codes for _, codes in alone)
    assert first == alone
    assert alone not in (second, third)


async def test_finalizing_late_and_feeding_in_slices_change_nothing(cpu_model, monkeypatch):
    monkeypatch.setattr(stages, "MAX_FEED_TOKENS", 23)
    await Comparison("duplex_omni", cpu_model).run()
    scenario = Scenario("duplex_window_context")
    with scenario.call(cpu_model, generate_audio=False) as call:
        await scenario.prepare(call)
        units = await play(scenario, cpu_model, call, 0, len(scenario.units))
    assert [unit.text for unit in units] == [unit["text"] for unit in scenario.units]


async def test_a_call_far_into_its_life_computes_as_a_young_one(cpu_model):
    """A week of video moves the positions by 50 million."""
    scenario = Scenario("duplex_window_basic")
    with scenario.call(cpu_model, basic_window_high_tokens=1, basic_window_low_tokens=0) as call:
        await scenario.prepare(call)
        await step(call)
        snapshot, logits = call.snapshot(), []
        for offset in (0, 50_000_000):
            call.restore(snapshot)
            call._state.context.offset = offset  # the eviction that is due leaves only the prompt, shifted to here
            logits.append((await step(call)).trace["prefill_logits"][0])
    torch.testing.assert_close(*logits, rtol=0, atol=2e-4 * float(logits[0].abs().max()))


@pytest.mark.parametrize("mode", ["off", "basic", "context"])
async def test_no_window_mode_outgrows_the_servers_limit(cpu_model, mode):
    model = replace(cpu_model, options=replace(cpu_model.options, window_tokens=256))
    lengths = []
    with talker(
        model,
        generate_audio=False,
        sliding_window_mode=mode,
        basic_window_high_tokens=9000,
        context_previous_max_tokens=9,
    ) as call:
        await call.prepare(voice=None)
        for _ in range(24):
            await step(call)
            await call.finalize()
            lengths.append(call.context_tokens)
    assert 256 - 20 < max(lengths) <= 256


async def test_a_long_prompt_stays_within_the_pages_reserved_for_its_call(cpu_model):
    model = replace(cpu_model, options=replace(cpu_model.options, window_tokens=600))
    with talker(model, generate_audio=False) as call:
        await call.prepare("x" * 280)
        for _ in range(20):
            await step(call)
            await call.finalize()
            assert model.runtime.llm.pool.pages_in_use <= 600 + PROMPT_COPY_TOKENS
        assert call._state.context.offset > 0


async def test_a_turn_that_outlasts_the_speech_decoder_goes_on_without_a_gap(cpu_model, monkeypatch):
    monkeypatch.setattr(
        cpu_model.runtime.speech.tts, "config", replace(cpu_model.runtime.speech.tts.config, positions=70)
    )
    monkeypatch.setattr(cpu_model.runtime.speech.tts._plain, "sizes", [4])
    with talker(cpu_model) as call:
        await call.prepare()
        await step(call)
        for _ in range(4):
            assert len((await step(call)).codes) == 25
            assert len(call._state.speech.pages) <= 70


async def test_a_turn_ends_at_its_token_cap(cpu_model):
    with talker(cpu_model, generate_audio=False, max_turn_tokens=4) as call:
        await call.prepare()
        units = [await step(call) for _ in range(3)]
    assert [(unit.text, unit.end_of_turn) for unit in units] == [("aaa", False), ("a", True), ("aaa", False)]


async def test_text_or_a_frame_before_the_first_audio_leaves_the_audio_alone(cpu_model):
    with talker(cpu_model, generate_audio=False) as plain, talker(cpu_model, generate_audio=False) as call:
        await asyncio.gather(plain.prepare(), call.prepare())
        await call.prefill_text("Hello.")
        await call.generate()
        await call.prefill(frames=[await cpu_model.frame((VECTORS / "inputs/small.png").read_bytes())])
        await call.generate()
        torch.testing.assert_close((await step(call)).trace["audio_embeds"], (await step(plain)).trace["audio_embeds"])


async def test_bad_input_is_refused_before_anything_is_fed(cpu_model):
    scenario = Scenario("duplex_audio")
    frame = await cpu_model.frame((VECTORS / "inputs/wide.png").read_bytes(), 9)
    with scenario.call(cpu_model, generate_audio=False) as call:
        for voice, cause in [
            (SECOND[:8000], "0.50 s"),
            (0 * SECOND, "silent"),
            (SECOND * np.nan, "NaN"),
            ("a.wav", "samples"),
        ]:
            with pytest.raises(BadInputError, match=cause):
                await call.prepare(voice=voice)
        for prompt, cause in [("word " * 4000, "system prompt is too long"), ("\ud800", "Unicode")]:
            with pytest.raises(BadInputError, match=cause):
                await call.prepare(prompt)
        await scenario.prepare(call)
        for attempt, cause in [
            (call.prefill(), "needs audio or a frame"),
            (call.prefill(SECOND[:100], [frame]), "16000 samples, not 100"),
            (call.prefill(np.zeros(16000, np.int16)), "mono floats"),
            (call.prefill(np.full(16000, np.inf)), "infinite"),
            (call.prefill(SECOND, [frame] * 32), "a unit holds 2048"),
            (call.prefill(SECOND, [b"bytes"]), "MiniCPMO.frame"),
            (cpu_model.frame("a.jpg"), "not a str"),
            (call.prefill_text(" \n"), "empty"),
            (call.prefill_text("x " * 2100), "2048 tokens"),
        ]:
            with pytest.raises(BadInputError, match=cause):
                await attempt
        with pytest.raises(RuntimeError, match="prefilled"):
            await call.generate()
        units = await play(scenario, cpu_model, call, 0, 7)
    assert [unit.text for unit in units] == [unit["text"] for unit in scenario.units[:7]]


async def test_closing_in_mid_unit_returns_every_page(model):
    scenario, pools = Scenario("duplex_audio"), model.runtime.pools
    with scenario.call(model) as first:
        await scenario.prepare(first)  # the voice's own pages stay, in the cache
    before = {name: pool.pages_in_use for name, pool in pools.items()}
    call = scenario.call(model)
    await scenario.prepare(call)
    await play(scenario, model, call, 0, 6)
    call.snapshot()
    await call.prefill(SECOND)
    generating = asyncio.create_task(call.generate())
    await asyncio.sleep(0)
    call.close()
    await generating
    assert {name: pool.pages_in_use for name, pool in pools.items()} == before


async def test_the_dump_shows_each_unit(cpu_model):
    scenario = Scenario("duplex_audio")
    with scenario.call(cpu_model) as call:
        await scenario.prepare(call)
        units = await play(scenario, cpu_model, call, 0, 6)
        lines = call.dump().splitlines()
    assert lines[0].endswith("<|audio_start|> [25 audio] <|audio_end|> <|im_end|>")
    assert lines[-5:-2] == [
        "unit 5: speak ' libr what what what what', stop: char_cap, 25 codes",
        "  in   <unit> [10 audio]",
        "  out  <|tts_bos|> ' libr' ' what' ' what' ' what' ' what' <|chunk_eos|>",
    ]
    assert lines[-1] == "context: 130 tokens, holding the last 6 units"
    assert list(units[5].timings_ms) == ["audio", "prefill", "decode", "tts", "token2wav"]
