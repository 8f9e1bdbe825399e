"""What `--kv-cache fp8` costs. With `-s`, the GPU test prints the figures of docs/internals/benchmarks.md."""

import asyncio
import re
import shutil

import numpy as np
import pytest
import torch

from duplex_model.minicpmo import DuplexCapability, DuplexSettings, MiniCPMO, ModelOptions
from duplex_model.minicpmo.config import ModelConfig
from duplex_model.minicpmo.files import FULL_SIZE
from duplex_model.minicpmo.kernels import plain
from duplex_model.minicpmo.kernels.layout import TILE_ROWS, Layout
from duplex_model.minicpmo.kernels.matrix import dense, quantise
from duplex_model.minicpmo.loading.random_weights import RandomTensors
from duplex_model.minicpmo.nn import cache_scales
from duplex_model.minicpmo.nn.decoder import LanguageModel, Rounding
from duplex_model.minicpmo.nn.weights import Weights
from duplex_model.minicpmo.runtime.graphs import lay_out
from tests.model.minicpmo.duplex.scenarios import Scenario, relative_error
from tests.model.minicpmo.folders import read_tensors, write_tensors
from tests.paths import TINY

FP8_STEP = 2**-3  # between neighbouring values, relative to them
LEAST_NORMAL = 2**-6
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_a_value_beyond_the_range_takes_the_nearest():
    assert plain.narrow(torch.tensor([1e4, -500, 0.3]), torch.float8_e4m3fn).float().tolist() == [448, -448, 0.3125]


async def run_call(folder, device, **options):
    """The logits and the audio embeddings of a call with evictions, and its model."""
    scenario = Scenario("duplex_window_basic")

    def steer(unit, slot, picked):
        return [*scenario.units[unit]["generate_fed"], scenario.units[unit]["finalize_fed"][0]][slot]

    options = ModelOptions(str(folder), device, speech=False, max_calls=1, precision="fp32", trace=True, **options)
    model = await asyncio.to_thread(MiniCPMO.load, options)
    with DuplexCapability(model, DuplexSettings.parse(scenario.vector["settings"]), steer=steer) as call:
        await scenario.prepare(call)
        units = [await scenario.step(model, call, index) for index in range(len(scenario.units))]
        assert call._state.context.offset > 0
        for pages in (call._state.context.pages, call._state.audio.pages):
            if pages.pool.data.element_size() == 1:
                sizes = pages.pool.data.cpu().float()[:, pages.pool.place([pages])[0]].abs()
                assert sizes.max() < 448
                assert (sizes < LEAST_NORMAL).float().mean() < 0.01
    names = "prefill_logits", "audio_embeds"
    return [torch.cat([each for unit in units for each in unit.trace.get(name, ())]).cpu() for name in names], model


@pytest.mark.parametrize("device", DEVICES)
async def test_a_call_stays_close_through_evictions_in_a_quarter_of_the_memory(device):
    (exact, wide), (rounded, narrow) = await run_call(TINY, device), await run_call(TINY, device, kv_cache="fp8")
    for name in ("llm", "audio"):
        assert 4 * narrow.runtime.pools[name].page_bytes == wide.runtime.pools[name].page_bytes
    for ours, expected in zip(rounded, exact, strict=True):
        assert 0 < relative_error(ours, expected) < FP8_STEP


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("factor", "quantize"), [(3e3, "none"), (3e-4, "none"), (3e3, "fp8")])
async def test_keys_and_values_of_any_size_lose_no_more(tmp_path, device, factor, quantize):
    shutil.copytree(TINY, tmp_path, dirs_exist_ok=True)
    tensors = read_tensors(TINY)
    for name in tensors:
        if re.match(r"llm.*(k_norm|v_proj)|apm.*[kv]_proj", name):
            tensors[name] = tensors[name].float() * factor
        elif re.match(r"llm.*(q_norm|o_proj)|apm.*(q_proj|out_proj.weight)", name):
            tensors[name] = tensors[name].float() / factor
    write_tensors(tmp_path, tensors)
    exact, _ = await run_call(tmp_path, device, quantize=quantize)
    rounded, _ = await run_call(tmp_path, device, quantize=quantize, kv_cache="fp8")
    for ours, expected in zip(rounded, exact, strict=True):
        assert 0 < relative_error(ours, expected) < FP8_STEP


@pytest.mark.parametrize("form", ["none", "fp8", "int4"])
def test_the_worst_input_stays_in_range_and_scaling_changes_no_product(form):
    random = torch.Generator().manual_seed(0)
    gain, values, out = (torch.randn(*shape, generator=random) / 100 for shape in [(128,), (64, 128), (128, 64)])
    matrices = [each if form == "none" else quantise(each, form) for each in (values, out)]
    values, out = (dense(each, torch.float32) for each in matrices)
    new_values, new_out = (dense(each, torch.float32) for each in cache_scales.scale_values(gain, *matrices))
    worst = plain.rms_norm(values * gain, gain, 0)
    assert 448 / 3 < (worst @ new_values.T).abs().max() < 448
    assert torch.equal(new_out @ new_values, out @ values)


@pytest.mark.gpu
def test_the_error_at_full_size():
    config, device = ModelConfig.read(FULL_SIZE), torch.device("cuda")
    weights = Weights(RandomTensors(device), device, torch.bfloat16)
    model = LanguageModel(weights, config.llm, config.vocab_size, Rounding(fp8_cache=True))
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=4000)
    words = torch.from_numpy(model.embeddings.rows(tokens)).cuda().view(torch.bfloat16)

    def logits(dtype, step):
        """Of the last 1000 positions, fed `step` at a time."""
        caches, states = torch.empty(config.llm.layers, 4001, *config.llm.page_shape, dtype=dtype, device=device), []
        for start in range(0, 4000, step):
            slots = np.arange(1, start + step + 1, dtype=np.int32)
            arrays = lay_out([slots], [step], TILE_ROWS * config.llm.key_heads // config.llm.heads, causal=True)
            layout = Layout(**{name: torch.from_numpy(array).cuda() for name, array in arrays.items()}, causal=True)
            rope = model.decoder.rope(torch.arange(start, start + step, device=device))
            states.append(model.decoder(words[start : start + step].clone(), rope, caches, layout))
        return model.head(torch.cat(states)[-1000:]).float()

    exact, errors = logits(torch.bfloat16, 500), {}
    for name, other in {
        "fp8": logits(torch.float8_e4m3fn, 500),
        "bf16, other batches": logits(torch.bfloat16, 40),
    }.items():
        errors[name] = float((other - exact).norm() / exact.norm())
        same = float((other.argmax(-1) == exact.argmax(-1)).float().mean())
        print(f"{name}: relative error of the logits {errors[name]:.4f}, same top token {same:.1%}")
    assert errors["bf16, other batches"] < errors["fp8"] < FP8_STEP
