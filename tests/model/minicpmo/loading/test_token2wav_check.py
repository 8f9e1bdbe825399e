"""With `-s`, the test at full size prints its figures."""

import shutil
import time

import numpy as np
import pytest
import torch

from duplex_model.minicpmo import DuplexCapability, DuplexSettings, MiniCPMO, ModelOptions
from duplex_model.minicpmo.files import FULL_SIZE, TOKEN2WAV
from duplex_model.minicpmo.loading import loader, token2wav_check
from duplex_model.minicpmo.loading.random_weights import RandomTensors
from duplex_model.minicpmo.nn.token2wav.model import Token2Wav
from duplex_model.minicpmo.nn.weights import Weights


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def load(request, small_folder, tmp_path, monkeypatch):
    """Loads the small checkpoint after an edit of one file. Here auto begins with fp16 on a CPU too."""
    usual = loader.token2wav_dtype
    monkeypatch.setattr(loader, "token2wav_dtype", lambda options, _: usual(options, torch.device("cuda")))

    def load(file="hift.pt", edit=lambda tensors: None, **options):
        shutil.copytree(small_folder, tmp_path, dirs_exist_ok=True)
        edit(tensors := torch.load(small_folder / TOKEN2WAV / file))
        torch.save(tensors, tmp_path / TOKEN2WAV / file)
        return MiniCPMO.load(ModelOptions(str(tmp_path), request.param, max_calls=1, flow_steps=2, **options))

    return load


def coarse(tensors):
    """These offsets cancel and overflow nothing, but fp16 keeps few digits beside them."""
    tensors["source_downs.2.bias"] += 3000
    tensors["ups.2.bias"] -= 3000


def overflowing(tensors):
    tensors["conv_pre.parametrizations.weight.original0"] *= 1e5
    tensors["ups.0.parametrizations.weight.original0"] /= 1e5


def cancelling(tensors):
    """A layer norm removes this offset, but not what fp16 loses beside it."""
    tensors["encoder.embed.out.0.bias"] += 3000


def test_weights_that_agree_keep_fp16(load):
    model = load()
    assert model.details["token2wav_precision"] == "float16"
    assert "token2wav_precision_reason" not in model.details


@pytest.mark.parametrize(("file", "edit"), [("hift.pt", overflowing), ("hift.pt", coarse), ("flow.pt", cancelling)])
async def test_weights_that_disagree_get_fp32_and_its_plan(load, monkeypatch, caplog, file, edit):
    plans, allocate = [], loader.allocate
    monkeypatch.setattr(
        loader, "allocate", lambda given, *rest: plans.append(next(given)) or allocate(plans[-1:], *rest)
    )
    model = load(file, edit)
    assert model.details["token2wav_precision"] == "float32"
    assert model.details["token2wav_precision_reason"] in caplog.text
    assert "replaced by silence" not in caplog.text
    load(file, edit, token2wav_precision="fp32")
    assert plans[0] == plans[1]
    pools = model.runtime.speech.token2wav.pools.values()
    assert sum(pool.data.nbytes for pool in pools) == plans[0].sizes["Token2Wav pools"]
    with DuplexCapability(model, DuplexSettings(seed=0)) as call:
        await call.prepare(voice=model.default_voice[:16_000])
        await call.prefill(model.default_voice[:16_000])
        unit = await call.generate(force_speak=True)
    assert (unit.audio.any(), unit.speech_failed) == (True, False)


def test_the_flag_keeps_fp16_all_the_same(load):
    assert load("flow.pt", cancelling, token2wav_precision="fp16").details["token2wav_precision"] == "float16"


def test_a_change_of_phase_is_not_heard_and_faint_hiss_is():
    seconds, harmonics = torch.arange(24_000) / 24_000, torch.arange(1, 10)[:, None]

    def voice(pitch_hz):
        return (torch.sin(2 * np.pi * pitch_hz * harmonics * seconds) / harmonics).sum(0) * torch.hann_window(24_000)

    hiss = 0.03 * torch.randn(24_000, generator=torch.Generator().manual_seed(0))
    assert (voice(200.2) - voice(200)).abs().max() > 1
    assert token2wav_check.level_difference_db(voice(200.2), voice(200)) < 0.5
    assert token2wav_check.level_difference_db(voice(200) + hiss, voice(200)) > 1


@pytest.mark.gpu
def test_random_weights_of_full_size_keep_fp16():
    device = torch.device("cuda")
    files = loader.Token2WavFiles.open(FULL_SIZE, RandomTensors(device))
    narrow, wide = (
        Token2Wav(Weights(files.flow, device, dtype), Weights(files.hift, device, dtype), files.config, 5)
        for dtype in (torch.float16, torch.float32)
    )
    started = time.monotonic()
    agreement = token2wav_check.compare(narrow, wide, files.frontend)
    print(f"{agreement}, in {time.monotonic() - started:.1f} s")
    assert agreement.acceptable
    assert agreement.mel_error > 0
