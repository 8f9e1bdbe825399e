import asyncio
import gc
import subprocess
import sys
import weakref
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from duplex_model.engine import Tool
from duplex_model.errors import StartupError
from duplex_model.messages import ChatRequest, Finished, Message
from duplex_model.minicpmo import DuplexCapability, DuplexSettings, MiniCPMO, ModelOptions
from duplex_model.minicpmo.cache.pages import PagePool
from duplex_model.minicpmo.engine import MiniCPMOEngine
from duplex_model.minicpmo.files import FULL_SIZE
from duplex_model.minicpmo.loading import budget, loader
from duplex_model.minicpmo.runtime import stages
from duplex_model.minicpmo.runtime.memory import FEW_CALLS, GIB, PROMPT_COPY_TOKENS, TOOL_PASS_TOKENS, Host, Planner
from tests.paths import TINY

H100, H200 = int(79.1 * GIB), int(139.8 * GIB)
AMPERE = 8, 6


@cache
def gpu_loader(free=H100, capability=(9, 0), **options):
    """What a `Loader` makes of the released model on a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda device: (free, free))
        patch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        patch.setattr(loader, "check_triton", lambda device: None)
        patch.setattr(loader, "measure_host", lambda device, allowed_gib: Host())
        return loader.Loader(ModelOptions(**options), FULL_SIZE, torch.device("cuda", 0), weights=False)


def planner(window=4000, kv_bytes=2):
    return replace(gpu_loader().planner, window_tokens=window, llm_value_bytes=kv_bytes)


@pytest.mark.parametrize(
    ("room", "window", "kv_bytes", "calls"), [(H100, 4000, 1, 128), (H100, 500, 1, 256), (22 * GIB, 2000, 2, 4)]
)
def test_the_benchmarks_calls_are_admitted(room, window, kv_bytes, calls):
    assert planner(window, kv_bytes).plan(room, None, 512).calls >= calls


CAPS = [
    ({"gpu_memory": 11, "quantize": "int4", "window_tokens": 2000}, 2),
    ({"gpu_memory": 22, "quantize": "fp8", "kv_cache": "fp8"}, 16),
]


@pytest.mark.parametrize(("options", "calls"), CAPS)
def test_rounded_weights_fit_under_the_benchmarks_caps(options, calls):
    print(plan := gpu_loader(**options).plan)
    assert plan.calls >= calls
    assert plan.total_bytes <= options["gpu_memory"] * GIB


def test_parking_adds_calls_as_far_as_the_link_and_the_hosts_memory_allow():
    def calls(host_gib, link_gb_per_s, window=4000):
        return replace(planner(window), host=Host(host_gib * GIB, link_gb_per_s * 1e9)).plan(H100, None, 512).calls

    assert calls(0, 50) == calls(60, 0) < calls(8, 50) < calls(60, 25) < 112 <= calls(60, 50)
    assert calls(60, 50, window=500) == calls(0, 0, window=500)


@given(st.integers(23 * GIB, 100 * GIB), st.integers(0, 200 * GIB), st.floats(0, 1e11), st.floats(0, 1))
def test_every_window_has_room_on_the_gpu_or_the_host_and_none_is_parked_needlessly(room, host_bytes, link, share):
    alone, planning = planner(), replace(planner(), host=Host(host_bytes, link))
    calls = max(1, round(share * planning.plan(room, None, 512).calls))
    first = planning.plan(room, calls, 512)
    for plan in (first, *planning.fallbacks(first)):
        pools = plan.pools
        assert plan.total_bytes <= room
        assert pools.llm_pages - pools.tool_pages + pools.parked_pages >= calls * (4000 + PROMPT_COPY_TOKENS)
        assert pools.parked_pages <= min(pools.llm_pages, pools.pinned_pages, link / 147_456)
        assert plan.pinned_bytes <= host_bytes + 147_456
    if calls <= alone.plan(room, None, 512).calls:
        assert first == alone.plan(room, calls, 512)


@pytest.mark.parametrize(
    ("free_gib", "options", "form", "calls"),
    [
        (11, {}, "int4", 1),  # a card of 12 GB that also drives a desktop
        (11.5, {}, "int4", 2),
        (15.5, {}, "fp8", 3),
        (23.5, {}, "none", 4),
        (23.5, {"gpu_memory": 16}, "fp8", 4),
        (23, {"quantize": "int4"}, "int4", 12),
    ],
)
def test_auto_rounds_the_weights_no_more_than_a_card_needs(free_gib, options, form, calls):
    chosen = gpu_loader(int(free_gib * GIB) - budget._CONTEXT_BYTES, AMPERE, **options)
    assert (chosen.quantisation, chosen.cache_dtype) == (form, torch.bfloat16)
    assert chosen.plan.calls >= calls
    assert chosen.plan.total_bytes <= options.get("gpu_memory", free_gib) * GIB
    assert ("1 call need 2" in chosen.reasons.get("quantize", "")) == (form != "none" and "quantize" not in options)


@pytest.mark.parametrize(
    ("free_gib", "options", "message"),
    [
        (8, {}, r"1 call need 10\.\d GiB.*with --quantize int4"),
        (15, {"quantize": "none"}, r"1 call need 2\d\.\d GiB"),
        (11, {"quantize": "fp8"}, r"1 call need 1\d\.\d GiB"),
        (23, {"precision": "fp32"}, r"1 call need [34]\d\.\d GiB"),
        (23, {"max_calls": 18}, r"18 calls need .* --max-calls \d+"),
    ],
)
def test_auto_overrides_no_flag_and_does_not_round_for_more_calls(free_gib, options, message):
    with pytest.raises(StartupError, match=message):
        gpu_loader(free_gib * GIB, **options)


def test_pools_do_not_grow_into_the_last_of_a_large_gpu():
    plan = planner(500, 1).plan(H200, 256, 512)
    assert plan.total_bytes <= H200 - GIB
    assert H200 - (plan.total_bytes - plan.sizes["graphs, workspace"]) > 7 * GIB  # 4.6 were too few


@given(st.integers(22 * GIB, 200 * GIB), st.integers(500, 8000), st.sampled_from([1, 2]), st.floats(0, 1))
def test_any_plan_and_its_fallbacks_fit_and_keep_every_reservation(room, window, kv_bytes, share):
    planning = planner(window, kv_bytes)
    most = planning.plan(room + GIB, None, 512).calls
    if most < 512:
        with pytest.raises(StartupError, match=f"--max-calls {most},"):
            planning.plan(room + GIB, most + 1, 512)
    first = planning.plan(room + GIB, calls := max(1, round(share * most)), 512)
    plans = [first, *planning.fallbacks(first)]
    assert first.total_bytes <= room + GIB
    assert 2 <= len(plans) <= 8
    assert all(after.total_bytes < before.total_bytes for before, after in pairwise(plans))
    for plan in plans:
        pools = plan.pools
        assert (plan.calls, pools.tool_pages) == (calls, first.pools.tool_pages)
        assert pools.tool_pages == TOOL_PASS_TOKENS or calls <= FEW_CALLS
        assert pools.llm_pages - pools.tool_pages >= calls * (window + PROMPT_COPY_TOKENS)
        assert plan.sizes["LLM pool"] + plan.sizes["tool passes"] == pools.llm_pages * 73_728 * kv_bytes
        assert (pools.audio_pages >= 1500, pools.tts_pages >= 4096) == (True, True)
    assert (plans[-1].pools.audio_pages, plans[-1].pools.speakers) == (1500, 0)


def test_spare_memory_covers_every_calls_peak_and_a_few_calls_tool_passes():
    pools = planner().plan(H100, 32, 512).pools
    assert (pools.speakers, pools.voices, pools.audio_pages) == (54, 54, 33 * 1500)  # 32 voices of 10 s are 54 of 6
    assert planner().plan(H100, FEW_CALLS, 512).pools.tool_pages == TOOL_PASS_TOKENS


def test_too_little_memory_is_refused_with_the_figures():
    with pytest.raises(StartupError, match=r"1 call need 2\d\.\d GiB, and 16\.0 GiB are free"):
        planner().plan(16 * GIB, None, 512)
    with pytest.raises(StartupError, match=r"--gpu-memory allows 16\.0\. Raise --gpu-memory\.$"):
        planner().plan(16 * GIB, None, 512, capped=True)


def test_the_audio_pool_seldom_runs_dry_with_calls_at_random_phases():
    plan = planner().plan(H100, None, 512)
    held = 50 * np.random.default_rng(0).integers(29, size=(10_000, plan.calls)).sum(1)
    assert np.mean(held > 0.9 * plan.pools.audio_pages) > 0
    assert np.mean(held > plan.pools.audio_pages) < 0.01


def hidden_by_the_captures_end():
    error = RuntimeError("CUDA error: operation failed due to a previous error during capture")
    error.__context__ = torch.OutOfMemoryError()
    return error


class TestGraphsThatOutgrowThePlan:
    @pytest.fixture
    def load(self, small_folder, monkeypatch):
        """On a device where the speech decoder's graphs leave `pool_bytes` for the pools that exist by then."""
        pools, make_pool, make_stage = weakref.WeakSet(), PagePool.__init__, stages.SpeechStage
        self.attempts = []

        def load(pool_bytes, error):
            def capture(*arguments, **options):
                self.attempts.append(sum(pool.data.nbytes for pool in pools))
                if self.attempts[-1] > pool_bytes(self.attempts[0]):
                    raise error()
                return make_stage(*arguments, **options)

            monkeypatch.setattr(stages, "SpeechStage", capture)
            return MiniCPMO.load(ModelOptions(str(small_folder), "cpu", max_calls=6))

        def watched(pool, *given, **named):
            make_pool(pool, *given, **named)
            pools.add(pool)

        monkeypatch.setattr(PagePool, "__init__", watched)
        gc.disable()
        yield load
        gc.enable()

    @pytest.mark.parametrize(
        "error",
        [torch.OutOfMemoryError, partial(RuntimeError, "CUDA error: out of memory"), hidden_by_the_captures_end],
    )
    async def test_the_same_calls_start_with_smaller_pools(self, load, error):
        model = load(lambda first: first - 1, error)
        assert (model.max_calls, len(self.attempts), model.runtime.pools["audio"].capacity) == (6, 2, 1500)
        with DuplexCapability(model, DuplexSettings(seed=0)) as call:
            await call.prepare(voice=model.default_voice[:16_000])
            await call.prefill(model.default_voice[:16_000])
            assert not (await call.generate(force_speak=True)).listening

    def test_the_smallest_pools_end_the_attempts(self, load):
        with pytest.raises(StartupError, match="even with the smallest pools"):
            load(lambda first: 0, torch.OutOfMemoryError)

    def test_another_fault_is_not_tried_again(self, load):
        with pytest.raises(RuntimeError, match="illegal"):
            load(lambda first: 0, partial(RuntimeError, "CUDA error: an illegal memory access was encountered"))
        assert len(self.attempts) == 1


async def test_tool_passes_take_no_page_from_calls_whose_windows_are_full(monkeypatch):
    monkeypatch.setattr(Planner, "plan", lambda self, room, calls, *_, **__: self._for(calls, 0, 1000, 0))
    model = MiniCPMO.load(ModelOptions(str(TINY), "cpu", speech=False, max_calls=5, window_tokens=500))
    pool, engine = model.runtime.llm.pool, MiniCPMOEngine(model)
    request = ChatRequest((Message("user", "x " * 100),), {"max_turn_tokens": 4}, tools=(Tool("a"),), has_slot=False)

    async def tool_pass():
        [usage] = [output.usage async for output in engine.chat(request) if isinstance(output, Finished)]
        return usage.input_text_tokens

    with ExitStack() as stack:
        stack.callback((windows := pool.new(pool.capacity - 1000)).clear)
        pool.place([windows])
        assert 1000 < sum(await asyncio.gather(*(tool_pass() for _ in range(4)))) < 2000
    assert (pool.pages_moved, pool.pages_in_use) == (0, 0)


# A process for each, since the plan takes the whole GPU.
_START = """
import asyncio, logging
from duplex_model.engine import CallOptions
from duplex_model.minicpmo import ModelOptions
from duplex_model.minicpmo.engine import MiniCPMOEngine
from duplex_model.minicpmo.loading import loader

async def main():
    logging.basicConfig(level=logging.INFO)
    {setup}
    engine = await MiniCPMOEngine.load(ModelOptions(random_weights=True, **{options}))
    calls = await asyncio.gather(*(engine.open(CallOptions()) for _ in range(engine.info.max_calls)))
    print("opened", len(calls))
    await engine.close()

asyncio.run(main())
"""


def start_on_gpu(setup="", **options):
    program = _START.format(setup=setup, options=options)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    print(done.stderr)
    assert done.returncode == 0
    return int(done.stdout.split()[-1]), done.stderr.count("Trying again")


@pytest.mark.gpu
@pytest.mark.timeout(600)
class TestOnAGpu:
    def test_it_starts_with_no_flags(self):
        assert start_on_gpu()[1] == 0

    @pytest.mark.parametrize("max_calls", [None, 256])
    def test_it_starts_with_the_most_calls_for_short_windows(self, max_calls):
        calls, retries = start_on_gpu(window_tokens=500, kv_cache="fp8", max_calls=max_calls)
        assert (calls >= 256, retries) == (True, 0)

    def test_it_starts_under_a_cap(self):
        assert start_on_gpu(window_tokens=2000, gpu_memory=22, host_memory=0) == (4, 0)

    @pytest.mark.parametrize(("options", "calls"), CAPS)
    def test_rounded_weights_never_pass_their_cap(self, options, calls):
        nvml = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        before = int(subprocess.check_output(nvml))
        with subprocess.Popen([*nvml, "--loop-ms=100"], stdout=subprocess.PIPE, text=True) as watcher:
            try:
                opened, retries = start_on_gpu(**options)
            finally:
                watcher.terminate()
            peak_gib = (max(map(int, watcher.stdout.read().split())) - before) / 1024
        print(f"at most {peak_gib:.2f} GiB")
        assert (opened >= calls, retries) == (True, 0)
        assert options["gpu_memory"] / 2 < peak_gib <= options["gpu_memory"]

    def test_auto_rounds_the_weights_under_a_cap(self, capsys):
        assert start_on_gpu(gpu_memory=15)[1] == 0
        log = capsys.readouterr().out
        assert "Using --quantize fp8" in log
        assert "Token2Wav in fp16 agrees with fp32" in log

    def test_it_starts_when_the_graphs_outgrow_the_plan(self):
        assert start_on_gpu("loader.working_bytes = lambda device, calls: 2 << 30")[1] > 0
