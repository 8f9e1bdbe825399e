"""The engine's Whisper against the CPU recogniser on real weights, and in 16 bits against fp32 on random ones."""

import asyncio
import gc
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from duplex_model.engine import INPUT_RATE
from duplex_model.minicpmo import ModelOptions
from duplex_model.minicpmo.loading import budget, loader
from duplex_model.minicpmo.loading import whisper as loading
from duplex_model.minicpmo.loading.random_weights import RandomTensors
from duplex_model.minicpmo.loading.whisper import WhisperFiles
from duplex_model.minicpmo.runtime import whisper as runtime
from duplex_model.minicpmo.runtime.scheduler import Scheduler
from duplex_model.minicpmo.runtime.whisper import WhisperStage
from duplex_model.speech import whisper_files
from duplex_model.speech.media import read_audio
from duplex_model.speech.recognition import _PARTIAL_HINT
from duplex_model.speech.whisper import CpuWhisper, WhisperRequest
from tests.paths import DATA, TINY

CPU = torch.device("cpu")
MODEL = "openai/whisper-base"


def clip(name):
    return read_audio(DATA / "questions" / f"{name}.flac")


def noise(seconds, window_s, max_tokens, language="en", **others):
    samples = np.random.default_rng(window_s).normal(0, 0.3 / window_s, int(seconds * INPUT_RATE))
    return WhisperRequest(samples.astype(np.float32), window_s, max_tokens, language, **others)


def write_random(folder, width, layers, tokens=51_865):
    """Unlike the benchmarks' stand-in, what this model says depends on all its inputs."""
    shapes = {
        "conv1.weight": (width, 80, 3),
        "conv2.weight": (width, width, 3),
        "encoder.embed_positions.weight": (1500, width),
        "decoder.embed_positions.weight": (448, width),
        "embed_tokens.weight": (tokens, width),
        "proj_out.weight": (tokens, width),
        "fc1.weight": (4 * width, width),
        "fc1.bias": (4 * width,),
        "fc2.weight": (width, 4 * width),
        "proj.weight": (width, width),
        "": (width,),
    }

    def read(name):
        gain = width**0.5 if "embed" in name else 2 if "q_proj" in name else 1
        return gain * RandomTensors(CPU)(name, next(each for end, each in shapes.items() if name.endswith(end))).numpy()

    sizes = {"layers": layers, "attention_heads": width // 64}
    config = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
    whisper_files.write_model(folder, config, read, tied=False)
    special = ["endoftext", "startoftranscript", "en", "zh", "transcribe", "startofprev", "nospeech", "notimestamps"]
    names = [*(f"<|{name}|>" for name in special), *map(str, range(len(special), tokens))]
    (folder / "vocabulary.json").write_text(json.dumps(names))
    (folder / "config.json").write_text(json.dumps({"suppress_ids": [0], "suppress_ids_begin": [], "lang_ids": [2, 3]}))
    return folder


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """For English alone, and with few tokens."""
    return write_random(tmp_path_factory.mktemp("whisper"), 64, 1, tokens=100)


async def test_real_speech_gives_the_cpu_recognisers_words_batched_and_alone(monkeypatch):
    requests = [
        WhisperRequest(clip("italy"), 8, 40, "auto"),
        WhisperRequest(clip("german"), 8, 40, "auto"),
        WhisperRequest(clip("yes")[:INPUT_RATE], 2, 4, "en", _PARTIAL_HINT, openings=True),
        WhisperRequest(clip("sky")[: 3 * INPUT_RATE // 2], 2, 3, "en", _PARTIAL_HINT, openings=True),
    ]
    stage, scheduler = WhisperFiles.open(MODEL, CPU).load(), Scheduler()
    batched = await asyncio.gather(*(stage.run(scheduler, request) for request in requests))
    assert scheduler.take_batches()["whisper"][4] == 1
    assert "\u0120Italy" in batched[0].tokens
    assert "\u0120Tisch" in batched[1].tokens

    from ctranslate2 import models

    model = models.Whisper  # in fp32, since rounding its activations to 8 bits decides some near ties
    monkeypatch.setattr(models, "Whisper", lambda folder, **_: model(folder, compute_type="float32", intra_threads=1))
    cpu = CpuWhisper(whisper_files.converted(MODEL), 1, 1)
    for request, ours in zip(requests, batched, strict=True):
        theirs = cpu.run(request)
        assert ours.tokens == theirs.tokens
        assert (ours.score, ours.no_speech_prob) == pytest.approx((theirs.score, theirs.no_speech_prob), abs=2e-3)
        assert dict(ours.openings) == pytest.approx(dict(theirs.openings), abs=2e-3)
        assert not request.openings or ours.log_probs == pytest.approx(theirs.log_probs, abs=2e-3)
    for request, ours in list(zip(requests, batched, strict=True))[1:3]:
        alone = await stage.run(scheduler, request)
        assert (alone.tokens, alone.log_probs) == (ours.tokens, pytest.approx(ours.log_probs, abs=1e-3))


@pytest.mark.parametrize(
    ("device", "width", "layers"), [("cpu", 64, 2), pytest.param("cuda", 512, 6, marks=pytest.mark.gpu)]
)
async def test_batches_in_16_bits_agree_with_single_requests_in_fp32(tmp_path, device, width, layers):
    files = WhisperFiles.read(write_random(tmp_path, width, layers), "random", torch.device(device))
    exact = WhisperStage(files.variables, files.vocabulary, CPU, torch.float32)
    stage, scheduler = WhisperStage(files.variables, files.vocabulary, files.device, torch.float16), Scheduler()
    requests = [
        noise(0.4, 2, 4, hint=_PARTIAL_HINT, openings=True),
        noise(3, 8, 20, "auto"),
        noise(30, 30, 9, "zh"),
        noise(2.2, 3, 11, hint=_PARTIAL_HINT, openings=True),
        noise(5, 9, 15),
    ]
    expected = [await exact.run(scheduler, request) for request in requests]
    for order in ([0], [2, 1], [0, 1, 2, 3, 4], [3, 0, 0, 0] * 5):  # several sizes, and regions that were used before
        results = await asyncio.gather(*(stage.run(scheduler, requests[index]) for index in order))
        for index, result in zip(order, results, strict=True):
            wanted = expected[index]
            assert len(result.tokens) == requests[index].max_tokens
            assert np.log(result.no_speech_prob) == pytest.approx(np.log(wanted.no_speech_prob), abs=0.03)
            assert [p for _, p in result.openings] == pytest.approx([p for _, p in wanted.openings], abs=0.03)
            for step, token in enumerate(result.tokens):
                assert result.log_probs[step] == pytest.approx(wanted.log_probs[step], abs=0.03)
                if token != wanted.tokens[step]:  # a near tie, by the line above. The texts differ from here on
                    break


@pytest.mark.gpu
def test_the_plan_counts_all_the_memory_that_it_takes():
    files = WhisperFiles.open(None, torch.device("cuda"))
    gc.collect()
    torch.cuda.empty_cache()
    before, stage = torch.cuda.memory_reserved(), files.load()
    torch.cuda.empty_cache()
    assert files.size_bytes / 2 < torch.cuda.memory_reserved() - before < files.size_bytes
    del stage


async def test_a_partial_transcript_passes_a_backlog_and_a_cancelled_request_frees_its_region(small, monkeypatch):
    monkeypatch.setattr(runtime, "_BATCH_GAP_S", 0.001)
    stage, scheduler = WhisperFiles.read(small, "small", CPU).load(), Scheduler()
    backlog = [asyncio.create_task(stage.run(scheduler, noise(1, 14, 200))) for _ in range(8)]
    await asyncio.sleep(0)
    assert len((await stage.run(scheduler, noise(1, 2, 4, openings=True))).tokens) == 4
    assert all([task.cancel() for task in backlog])  # noqa: C419 (each is to be cancelled)
    await asyncio.wait(backlog)
    assert {size: free.qsize() for size, free in stage._free.items()} == runtime._REGIONS
    assert len((await stage.run(scheduler, noise(1, 30, 224))).tokens) == 224


def test_only_a_server_with_many_calls_and_room_plans_for_it(monkeypatch, small, caplog):
    options = ModelOptions(str(TINY), "cpu", speech=False, max_calls=5, recognises=True, recogniser="a/b")
    monkeypatch.setattr(whisper_files, "converted", lambda model: small)
    monkeypatch.setitem(budget._WHISPER_ABOVE_CALLS, "cpu", 4)

    def planned(**changes):
        loaded = loader.Loader(replace(options, **changes), TINY, CPU)
        assert bool(loaded.whisper) == bool(loaded.plan.sizes["recogniser"])
        return bool(loaded.whisper)

    assert [planned(), planned(max_calls=4), planned(recognises=False)] == [True, False, False]
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "_WORKING_BYTES", 1 << 50)
        assert not planned()
    monkeypatch.setattr(loading, "_LARGEST_FILE_BYTES", 1000)
    assert not planned()
    assert "larger than whisper-small" in caplog.text


@pytest.mark.parametrize("kept", [0, 5, 30, 1000, -1])
def test_a_damaged_file_is_left_to_the_cpu_recogniser_to_report(small, tmp_path, monkeypatch, kept):
    for file in small.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "model.bin").write_bytes((small / "model.bin").read_bytes()[: kept if kept >= 0 else -100])
    monkeypatch.setattr(whisper_files, "converted", lambda model: tmp_path)
    assert WhisperFiles.open("a/b", CPU) is None
