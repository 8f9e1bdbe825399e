"""What `--kv-cache fp8` costs. With `-s`, the GPU test prints the figures of docs/internals/benchmarks.md."""

import asyncio

import numpy as np
import pytest
import torch

from duplex_model.minicpmo import DuplexCapability, DuplexSettings, MiniCPMO, ModelOptions
from duplex_model.minicpmo.config import ModelConfig
from duplex_model.minicpmo.files import FULL_SIZE
from duplex_model.minicpmo.kernels import plain
from duplex_model.minicpmo.kernels.layout import TILE_ROWS, Layout
from duplex_model.minicpmo.loading.random_weights import RandomTensors
from duplex_model.minicpmo.nn.decoder import LanguageModel
from duplex_model.minicpmo.nn.weights import Weights
from duplex_model.minicpmo.runtime.graphs import lay_out
from tests.model.minicpmo.duplex.scenarios import Scenario, relative_error
from tests.paths import TINY

FP8_STEP = 2**-3  # between neighbouring values, relative to them


def test_a_value_beyond_the_range_takes_the_nearest():
    assert plain.narrow(torch.tensor([1e4, -500, 0.3]), torch.float8_e4m3fn).float().tolist() == [448, -448, 0.3125]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
async def test_logits_stay_close_through_evictions_in_a_quarter_of_the_memory(device):
    scenario = Scenario("duplex_window_basic")

    def steer(unit, slot, picked):
        return [*scenario.units[unit]["generate_fed"], scenario.units[unit]["finalize_fed"][0]][slot]

    async def logits(kv_cache):
        options = ModelOptions(
            str(TINY), device, speech=False, max_calls=1, precision="fp32", kv_cache=kv_cache, trace=True
        )
        model = await asyncio.to_thread(MiniCPMO.load, options)
        with DuplexCapability(model, DuplexSettings.parse(scenario.vector["settings"]), steer=steer) as call:
            await scenario.prepare(call)
            units = [await scenario.step(model, call, index) for index in range(len(scenario.units))]
            assert call._state.context.offset > 0
        return torch.cat([unit.trace["prefill_logits"][0] for unit in units]).cpu(), model.runtime.llm.pool.page_bytes

    (exact, exact_bytes), (rounded, rounded_bytes) = await logits("auto"), await logits("fp8")
    assert 4 * rounded_bytes == exact_bytes
    assert 0 < relative_error(rounded, exact) < FP8_STEP


@pytest.mark.gpu
def test_the_error_at_full_size():
    config, device = ModelConfig.read(FULL_SIZE), torch.device("cuda")
    model = LanguageModel(Weights(RandomTensors(device), device, torch.bfloat16), config.llm, config.vocab_size)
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
