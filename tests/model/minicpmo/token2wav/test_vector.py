"""The `token2wav` vector: the full-size networks, a prompt, and six calls that cross the cache cut."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from duplex_model import minicpmo
from duplex_model.minicpmo.nn.token2wav.config import Token2WavConfig
from duplex_model.minicpmo.processing.voice_prompt import VoicePrompt
from duplex_model.minicpmo.runtime.token2wav import Token2WavStage, Vocode
from tests.model.minicpmo.token2wav.harness import DEVICES, Driver, build, error
from tests.model.minicpmo.token2wav.small import formula_files, gaussian
from tests.paths import VECTORS

CONFIG = Token2WavConfig.read(Path(minicpmo.__file__).parent / "full_size" / "flow.yaml")
VECTOR = json.loads((VECTORS / "token2wav.json").read_text())
TENSORS = load_file(VECTORS / "token2wav.safetensors")
PROMPT = VoicePrompt(np.array(VECTOR["prompt_tokens"]), TENSORS["prompt_mel"], TENSORS["speaker"])
CALLS = [(call["tokens"], call["last_chunk"]) for call in VECTOR["calls"]]


@pytest.fixture(scope="module")
def files():
    return formula_files(CONFIG)


def full_size(files, device, dtype):
    noise = gaussian("noise", (80, 1000))
    return build(files, CONFIG, device, dtype, steps=VECTOR["n_timesteps"], noise=noise, vocoder_noise=False)


def drive(model, max_batch):
    return Driver(Token2WavStage(model, None, speakers=max_batch, voices=1, max_batch=max_batch, trace=True))


@pytest.fixture(scope="module", params=DEVICES)
def primed(request, files):
    driver = drive(full_size(files, request.param, torch.float32), max_batch=2)
    return driver, asyncio.run(driver.prime(PROMPT))


def assert_recorded(results):
    assert len(results) == len(CALLS)
    for index, result in enumerate(results):
        assert error(result.trace.mu, TENSORS[f"c{index}.mu"]) < 2e-4, index
        assert error(result.trace.mel.T, TENSORS[f"c{index}.mel"]) < 2e-4, index
        assert error(result.trace.f0, TENSORS[f"c{index}.f0"]) < 2e-4, index
        assert error(result.samples, TENSORS[f"c{index}.waveform"]) < 5e-3, index


async def test_alone(primed):
    driver, voice = primed
    assert_recorded(await driver.speak(voice, CALLS))


async def test_sharing_batches_at_staggered_starts(primed):
    driver, voice = primed
    driver.batches.clear()
    for results in await asyncio.gather(*(driver.speak(voice, CALLS, after_batches=n) for n in (0, 2))):
        assert_recorded(results)
    assert [len(batch) for batch in driver.batches] == [1, 1, 2, 2, 2, 2, 1, 1]


@pytest.mark.gpu
async def test_fp16_mel_at_every_batch_size(files):
    driver = drive(full_size(files, "cuda", torch.float16), max_batch=32)
    voice = await driver.prime(PROMPT)
    starts = [0, 1, 2, *[3] * 4, *[4] * 7, *[5] * 13]
    for results in await asyncio.gather(*(driver.speak(voice, CALLS, after_batches=n) for n in starts)):
        for index, result in enumerate(results):
            assert error(result.trace.mel.T, TENSORS[f"c{index}.mel"]) < 5e-3, index
    assert driver.largest_batch == len(starts)
    assert driver.stage.failures == 0


@pytest.mark.gpu
async def test_fp16_waveform_given_the_recorded_pitch(files):
    """The source integrates the pitch, so the least difference in it would shift the waveform's phase."""
    model = full_size(files, "cuda", torch.float16)
    pitch = torch.zeros(1, 64, device="cuda")
    model.vocoder.pitch = lambda mel, frames: pitch
    driver = drive(model, max_batch=1)
    state = await driver.prime(PROMPT)
    for index, (codes, final) in enumerate(CALLS):
        recorded = torch.tensor(TENSORS[f"c{index}.f0"])
        pitch.zero_()[0, : len(recorded)] = recorded
        result = await driver.submit(Vocode(state, codes, final, seed=0))
        assert error(result.samples, TENSORS[f"c{index}.waveform"]) < 1e-2, index
