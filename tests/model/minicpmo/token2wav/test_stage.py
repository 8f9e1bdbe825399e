import asyncio
import logging

import numpy as np
import pytest
import torch

from duplex_model.minicpmo.processing.voice_prompt import VoicePrompt
from duplex_model.minicpmo.runtime.token2wav import Prime, Token2WavStage, Vocode, token2wav_pool_bytes
from tests.model.minicpmo.token2wav.harness import DEVICES, Driver, build, error, random_calls, random_voice

STEPS = 2
CALLS = random_calls(28, 28, 12, 28, 5)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


def drive(small, device, dtype=torch.float32, *, fallback=False, speakers=4, max_batch=4):
    model = build(*small, device, dtype, steps=STEPS)
    exact = build(*small, device, steps=STEPS) if fallback else None
    return Driver(Token2WavStage(model, exact, speakers=speakers, voices=0, max_batch=max_batch, trace=True))


def assert_same(ours, expected):
    for result, other in zip(ours, expected, strict=True):
        assert error(result.trace.mel, other.trace.mel) < 2e-4
        assert error(result.samples, other.samples) < 5e-3


def assert_all_pages_are_back(driver):
    assert {name: pool.pages_in_use for name, pool in driver.stage.pools.items() if pool.pages_in_use} == {}


@pytest.mark.parametrize("voice_codes", [30, 70])
async def test_a_fork_continues_as_its_origin_did_and_all_pages_come_back(small, device, voice_codes):
    driver = drive(small, device)
    state = await driver.prime(random_voice(voice_codes))
    forks, results = [], []
    for codes, final in CALLS:
        forks.append(state.fork())
        results.append(await driver.submit(Vocode(state, codes, final, seed=sum(codes))))
    state.clear()

    for start, fork in enumerate(forks):
        for again, first in zip(await driver.speak(fork, CALLS[start:]), results[start:], strict=True):
            np.testing.assert_array_equal(again.samples, first.samples)
        fork.clear()
    assert_all_pages_are_back(driver)


async def test_a_long_turn_holds_no_more_than_its_prompt_and_tail(small):
    driver = drive(small, "cpu")
    state = await driver.prime(random_voice(60))
    for codes, _ in random_calls(*[28] * 6):
        await driver.submit(Vocode(state, codes, False, seed=0))
    held = {name: pool.pages_in_use for name, pool in driver.stage.pools.items()}
    assert held == {"encoder": 110, "up_encoder": 220, "estimator": 220, "carry": 1}


async def test_neither_neighbours_nor_a_pool_too_small_for_them_change_a_turn(small, device):
    voices = [random_voice(codes) for codes in (25, 250, 40, 100)]
    roomy = drive(small, device, speakers=6)
    alone = [await roomy.turn(voice, CALLS) for voice in voices]
    cramped = drive(small, device, speakers=1)
    states = [await cramped.prime(voice) for voice in voices]
    assert all(pool.pages_parked for pool in cramped.stage.pools.values())

    together = await asyncio.gather(*(roomy.turn(voice, CALLS) for voice in voices))
    offloaded = await asyncio.gather(*(cramped.speak(state, CALLS) for state in states))
    assert roomy.largest_batch == len(voices)
    for expected, *others in zip(alone, together, offloaded, strict=True):
        for results in others:
            assert_same(results, expected)
    for state in states:
        state.clear()
    assert_all_pages_are_back(cramped)


async def test_the_vocoders_noise_follows_the_seed_and_not_the_row(small, device):
    driver = drive(small, device)
    voice = await driver.prime(random_voice(25))
    requests = [Vocode(voice.fork(), CALLS[0][0], False, seed) for seed in (7, 8, 7, -(2**70))]
    first, other, repeat, _ = await asyncio.gather(*map(driver.submit, requests))
    assert driver.largest_batch == 4
    assert error(repeat.samples, first.samples) < 5e-3 < error(other.samples, first.samples)


@pytest.mark.parametrize(("f0", "deviation"), [(0.0, 0.1 / 3), (200.0, 0.003)])
def test_the_source_is_as_noisy_as_nine_independent_harmonics(small, f0, deviation):
    files, _ = small
    vocoder = build(*small, "cpu", steps=1).vocoder
    pitch = torch.full((1, 64), f0)
    noise = torch.randn(1, 64 * 480, generator=torch.Generator().manual_seed(0))
    added = vocoder.excite(pitch, noise).atanh() - vocoder.excite(pitch, 0 * noise).atanh()
    expected = deviation * files["hift.pt"]["m_source.l_linear.weight"].norm()
    assert added.std().item() == pytest.approx(expected.item(), rel=0.02)


async def test_a_state_cleared_while_its_batch_runs_harms_no_one(small, device):
    driver = drive(small, device)
    expected = await driver.turn(random_voice(30), CALLS)
    staying, leaving = await driver.prime(random_voice(30)), await driver.prime(random_voice(40))
    planned = len(driver.batches) + 1
    speech = asyncio.create_task(driver.speak(staying, CALLS))
    abandoned = asyncio.create_task(driver.submit(Vocode(leaving, CALLS[0][0], False, seed=0)))
    await driver.until_planned(planned)
    assert len(driver.batches[-1]) == 2
    abandoned.cancel()
    leaving.clear()

    assert_same(await speech, expected)
    staying.clear()
    assert_all_pages_are_back(driver)


async def test_only_the_row_that_overflows_fp16_is_run_again(small, device, caplog):
    files, _ = small
    codes, loud_code = CALLS[0][0], 1
    files["flow.pt"]["input_embedding.weight"] = files["flow.pt"]["input_embedding.weight"].clone()
    files["flow.pt"]["input_embedding.weight"][loud_code] = 6e4  # its products sum to more than fp16 holds
    loud = [([*codes[:10], loud_code, *codes[11:]], False), *CALLS[1:]]
    exact, half = drive(small, device), drive(small, device, torch.float16, fallback=True)

    turns = [CALLS, loud, loud]
    expected = [await exact.turn(random_voice(30), calls) for calls in turns]
    voice = await half.prime(random_voice(30))
    with caplog.at_level(logging.WARNING):
        found = await asyncio.gather(*(half.speak(voice, calls) for calls in turns))

    assert half.largest_batch == 3
    assert (half.stage.fallbacks, half.stage.failures, len(caplog.records)) == (2, 0, 1)
    for results, wanted in zip(found, expected, strict=True):
        for result, other in zip(results, wanted, strict=True):
            assert error(result.trace.mel, other.trace.mel) < 5e-3
            assert np.isfinite(result.samples).all()
            assert result.samples.any()


@pytest.mark.parametrize(
    ("file", "weight", "reruns"),
    [
        ("flow.pt", "encoder.up_encoders.0.self_attn.linear_k.weight", 3),
        ("flow.pt", "decoder.estimator.blocks.1.attn.to_v.weight", 3),
        ("hift.pt", "conv_pre.parametrizations.weight.original0", 2),  # a voice prompt is not vocoded
    ],
)
async def test_weights_that_always_overflow_still_speak(small, device, file, weight, reruns):
    small[0][file][weight] = small[0][file][weight] * 5e4
    driver = drive(small, device, torch.float16, fallback=True, max_batch=1)
    results = await driver.turn(random_voice(25), random_calls(28, 6))
    assert (driver.stage.fallbacks, driver.stage.failures) == (reruns, 0)
    for result in results:
        assert np.isfinite(result.samples).all()
        assert result.samples.any()


async def test_a_voice_that_no_precision_can_run_is_silent_and_spares_its_neighbour(small, device):
    driver = drive(small, device)
    sound = random_voice(30)
    broken = VoicePrompt(sound.codes, sound.mel * np.nan, sound.speaker)
    expected = await driver.turn(sound, CALLS)
    silent, spared = await asyncio.gather(driver.turn(broken, CALLS), driver.turn(sound, CALLS))
    assert driver.largest_batch == 2
    assert_same(spared, expected)
    assert driver.stage.failures == 1 + len(CALLS)
    for result, other in zip(silent, expected, strict=True):
        np.testing.assert_array_equal(result.samples, np.zeros_like(other.samples))


async def test_a_request_that_cannot_run_is_refused_before_it_takes_pages(small):
    driver = drive(small, "cpu")
    voice, state = random_voice(25), driver.stage.new_state()
    with pytest.raises(ValueError, match="not been primed"):
        Vocode(state, [1] * 8, False, 0)
    for codes in (24, 251):
        with pytest.raises(ValueError, match=f"25 to 250 codes, not {codes}"):
            Prime(random_voice(codes), state)
    with pytest.raises(ValueError, match="need 50 mel frames, not 49"):
        Prime(VoicePrompt(voice.codes, voice.mel[1:], voice.speaker), state)

    await driver.submit(Prime(voice, state))
    for length, final in ((0, True), (6, False), (29, True)):
        with pytest.raises(ValueError, match=f"to 28 codes, not {length}"):
            Vocode(state, [1] * length, final, 0)
    for code in (-1, 6561):
        with pytest.raises(ValueError, match="from 0 to 6560"):
            await driver.submit(Vocode(state, [code], True, 0))
    assert driver.stage.pools["estimator"].pages_in_use == 50


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_memory_plan_is_what_the_pools_take(small, dtype):
    stage = Token2WavStage(build(*small, "cpu", dtype, steps=STEPS), None, speakers=3, voices=2, max_batch=1)
    taken = sum(pool.data.nbytes for pool in stage.pools.values())
    assert token2wav_pool_bytes(small[1], STEPS, dtype, speakers=3, voices=2) == taken
