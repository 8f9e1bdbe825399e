"""Serving with `--flow-predictor`. The predictor here has random weights, so its correction is large."""

import asyncio
import itertools
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from duplex_model.errors import StartupError
from duplex_model.minicpmo import ModelOptions
from duplex_model.minicpmo.files import TOKEN2WAV
from duplex_model.minicpmo.loading.flow_predictor import WINNER_FILE, FlowPredictor, PredictorHeader, fingerprint
from duplex_model.minicpmo.loading.loader import Loader
from duplex_model.minicpmo.loading.random_weights import RandomTensors
from duplex_model.minicpmo.loading.tensor_file import write_tensor_file
from duplex_model.minicpmo.nn.weights import Manifest, Weights
from duplex_model.minicpmo.processing.tokenizer import Vocabulary
from duplex_model.minicpmo.runtime.token2wav import Token2WavStage, token2wav_pool_bytes
from tests.model.minicpmo.folders import write_small_checkpoint
from tests.model.minicpmo.token2wav.harness import DEVICES, Driver, build, error, random_calls, random_voice

CPU = torch.device("cpu")
STEPS, EVALUATIONS = 4, 2
CALLS = random_calls(12, 28, 28, 5)


def made_for(small, method="predictor", **changes):
    files, config = small
    weights = fingerprint(config, lambda name, _: files["flow.pt"][name])
    header = PredictorHeader(
        weights=weights, flow_steps=STEPS, evaluations=EVALUATIONS, method=method, layers=(0, 1), width=32
    )
    tensors = {name: RandomTensors(CPU)(name, shape) for name, shape in header.manifest(config).items()}
    return FlowPredictor(None, header.model_copy(update=changes), tensors)


def drive(small, predictor, device, dtype=torch.float32):
    files, config = small

    def model(dtype):
        flow, hift = (
            Weights(lambda name, _, tensors=files[file]: tensors[name], torch.device(device), dtype)
            for file in ("flow.pt", "hift.pt")
        )
        return predictor.token2wav(flow, hift, config) if predictor else build(*small, device, dtype, steps=STEPS)

    fallback = None if dtype == torch.float32 else model(torch.float32)
    return Driver(Token2WavStage(model(dtype), fallback, speakers=4, voices=0, max_batch=4, trace=True))


@pytest.mark.parametrize("device", DEVICES)
async def test_the_jump_runs_the_full_solvers_first_steps_and_follows_the_last_to_the_end(small, device):
    full, jumped = [
        await drive(small, predictor, device).turn(random_voice(30), CALLS)
        for predictor in (None, made_for(small, "jump"))
    ]
    for ours, theirs in zip(jumped, full, strict=True):
        assert (len(ours.trace.steps), len(theirs.trace.steps)) == (EVALUATIONS, STEPS)
        last = theirs.trace.steps[EVALUATIONS - 1]
        assert torch.equal(ours.trace.steps[-1].velocities, last.velocities)
        guided, free = last.velocities.unbind(1)
        expected = last.sample + math.cos(math.pi / 8) * (1.6 * guided - 0.6 * free)
        assert error(ours.trace.mel, expected.numpy()) < 1e-6


async def test_fewer_steps_is_the_same_as_the_flag_for_them(small):
    (ours,) = await drive(small, made_for(small, "fewer_steps"), "cpu").turn(random_voice(25), CALLS[-1:])
    stage = Token2WavStage(build(*small, "cpu", steps=EVALUATIONS), None, speakers=1, voices=0, max_batch=1)
    (theirs,) = await Driver(stage).turn(random_voice(25), CALLS[-1:])
    np.testing.assert_array_equal(ours.samples, theirs.samples)


@pytest.mark.parametrize("device", DEVICES)
async def test_a_turn_is_the_same_batched_and_alone(small, device):
    turns = [(random_voice(25), CALLS), (random_voice(250), random_calls(28, 7, 1)), (random_voice(40), CALLS[2:])]
    driver = drive(small, made_for(small), device)
    alone = [await driver.turn(*turn) for turn in turns]
    states = [await driver.prime(voice) for voice, _ in turns]
    together = await asyncio.gather(*map(driver.speak, states, (calls for _, calls in turns)))
    assert driver.largest_batch == 3  # so the graph of four has a row of padding
    for ours, expected in zip(itertools.chain(*together), itertools.chain(*alone), strict=True):
        assert error(ours.trace.mel, expected.trace.mel) < 2e-4
        assert len(ours.samples) == 0 or error(ours.samples, expected.samples) < 5e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("gain", "reruns"), [(1, 0), (5e4, 3)])
async def test_fp16_is_close_to_fp32_and_a_predictor_that_overflows_it_is_run_again(small, device, gain, reruns):
    predictor = made_for(small)
    predictor.tensors["blocks.0.up.weight"] *= gain
    predictor.tensors["blocks.0.down.weight"] /= gain
    half, exact = (drive(small, predictor, device, dtype) for dtype in (torch.float16, torch.float32))
    results = [await driver.turn(random_voice(25), CALLS[2:]) for driver in (half, exact)]
    assert (half.stage.fallbacks, half.stage.failures) == (reruns, 0)
    for ours, expected in zip(*results, strict=True):
        assert error(ours.trace.mel, expected.trace.mel) < 5e-3


def test_the_predictor_reads_no_value_on_the_host_and_attends_in_the_caches_type(small):
    """A tensor on the meta device has no values, so anything that a CUDA graph could not replay raises."""
    meta, config, queried = torch.device("meta"), small[1], []
    network = made_for(small).header.network(Weights(Manifest(), meta, torch.float16), config)

    def attend(layer, queries):
        queried.append((layer, queries.dtype, queries.shape, queries.is_contiguous()))
        return queries

    with meta:
        samples, frames = [torch.empty(4, 56, 80)] * 3, torch.empty(4, dtype=torch.int64)
        result = network(samples, torch.empty(4, 56, 240).half(), torch.empty(4, 56, 2, 48).half(), frames, attend)
    assert result.shape == (4, 56, 80)
    assert queried == [(layer, torch.float16, (4, 56, 4, 16), True) for layer in (0, 1)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_small_checkpoint(tmp_path_factory.mktemp("checkpoint"))


def loader(checkpoint, predictor, weights=True, **options):
    options = ModelOptions(str(checkpoint), "cpu", max_calls=4, **{"flow_steps": STEPS} | options)
    return Loader(replace(options, flow_predictor=predictor and str(predictor)), checkpoint, CPU, weights=weights)


def save(predictor, folder):
    write_tensor_file(folder / WINNER_FILE, predictor.header, predictor.tensors)
    return folder / WINNER_FILE


@pytest.mark.parametrize("method", ["predictor", "jump", "fewer_steps"])
def test_only_the_steps_that_run_have_caches_and_the_plan_counts_them(small, checkpoint, tmp_path, method):
    predictor = made_for(small, method)
    save(predictor, tmp_path)
    usual, cheaper = loader(checkpoint, None), loader(checkpoint, tmp_path)
    pools = cheaper.load(Vocabulary.read(checkpoint)).speech.token2wav.pools
    assert len(pools["estimator"].data) == EVALUATIONS * small[1].estimator_blocks
    assert cheaper.plan.sizes["Token2Wav pools"] == sum(pool.data.nbytes for pool in pools.values())
    assert cheaper.plan.sizes["weights"] - usual.plan.sizes["weights"] == 4 * predictor.parameters
    held = {"speakers": usual.plan.pools.speakers, "voices": usual.plan.pools.voices}
    assert usual.plan.sizes["Token2Wav pools"] == token2wav_pool_bytes(small[1], STEPS, torch.float32, **held)


def test_it_is_refused_for_other_weights_but_not_for_the_same_saved_again(small, checkpoint, tmp_path):
    path, copy = save(made_for(small), tmp_path), shutil.copytree(checkpoint, tmp_path / "copy")
    tensors, yaml = dict(reversed(small[0]["flow.pt"].items())), copy / TOKEN2WAV / "flow.yaml"
    torch.save(tensors, copy / TOKEN2WAV / "flow.pt")
    assert loader(copy, path).predictor.header.method == "predictor"
    assert loader(copy, path, weights=False).predictor  # the look at a hub model before its download

    with pytest.raises(StartupError, match="made for other Token2Wav weights"):
        loader(copy, path, weights=False, random_weights=True)
    yaml.write_text(yaml.read_text().replace("rate: 0.6", "rate: 0.7"))
    with pytest.raises(StartupError, match="made for other Token2Wav weights"):
        loader(copy, path)
    shutil.copy(checkpoint / TOKEN2WAV / "flow.yaml", yaml)
    tensors["input_embedding.weight"] = tensors["input_embedding.weight"].clone()
    tensors["input_embedding.weight"][-1, -1] += 1e-3
    torch.save(tensors, copy / TOKEN2WAV / "flow.pt")
    with pytest.raises(StartupError, match="made for other Token2Wav weights"):
        loader(copy, path)


def with_metadata(path, **changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, metadata | changes)


@pytest.mark.parametrize(
    ("changes", "spoil", "message"),
    [
        ({}, lambda path: path.unlink(), "There is no flow predictor at"),
        ({}, lambda path: path.write_bytes(path.read_bytes()[:-9]), "cannot be read as a safetensors file"),
        ({}, lambda path: torch.save({"in.bias": torch.ones(1)}, path), "cannot be read as a safetensors file"),
        ({}, lambda path: path.write_bytes(path.read_bytes()[:-4] + b"abcd"), "checksum is wrong"),
        ({}, lambda path: save_file({"x": torch.ones(1)}, path), "is not a duplex_flow_predictor file"),
        ({}, lambda path: with_metadata(path, format="2"), "has format 2, and this release reads format 1"),
        ({"flow_steps": 10}, None, "Pass --flow-steps 10"),
        ({"evaluations": STEPS}, None, "evaluations must be fewer than flow_steps"),
        ({"width": 64}, None, "do not fit the flow model"),
        ({"layers": (0, 2)}, None, "do not fit the flow model"),
    ],
)
def test_an_unusable_file_is_refused_with_its_cause(small, checkpoint, tmp_path, changes, spoil, message):
    path = save(made_for(small, **changes), tmp_path)
    if spoil:
        spoil(path)
    with pytest.raises(StartupError, match=message):
        loader(checkpoint, tmp_path)
