"""The Triton kernels agree with plain torch: on a GPU, and in Triton's interpreter on a CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from duplex_model.minicpmo.kernels import plain
from duplex_model.minicpmo.kernels.layout import TILE_ROWS, Layout
from duplex_model.minicpmo.kernels.matrix import Quantised, dense, quantise
from duplex_model.minicpmo.nn.sampling import CodeParams, CodeSampler, draw
from duplex_model.minicpmo.runtime.graphs import lay_out

TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# Heads, key heads and head size of the full-size LLM, TTS decoder and DiT, and two awkward shapes.
SHAPES = {"llm": (32, 8, 128), "tts": (12, 12, 64), "dit": (16, 16, 64), "tiny": (2, 2, 8), "odd": (6, 2, 24)}
INTERPRETED = ("tiny", "odd")


@pytest.fixture(
    params=[(name, torch.float32) for name in INTERPRETED]
    + [pytest.param((name, torch.bfloat16), marks=pytest.mark.gpu) for name in ("llm", "tts")]
    + [pytest.param(("dit", torch.float16), marks=pytest.mark.gpu)],
    ids=lambda param: param[0],
)
def case(request):
    from duplex_model.minicpmo.kernels import fused

    name, dtype = request.param
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    def agree(ours, exact):
        assert (ours.float() - exact).abs().max() <= TOLERANCES[dtype] * exact.abs().max()

    return fused, SHAPES[name], random, agree


@pytest.mark.parametrize("splits", [1, 4])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_over_scattered_pages(case, causal, splits):
    fused, (heads, key_heads, size), random, agree = case
    lengths, new = [1, 40, 131, 70], [1, 13, 1, 70]
    cache = random(300, 2, key_heads, size)
    cache[0] = torch.nan
    if cache.is_cuda:
        lengths[2], cache = 4100, torch.cat([cache, random(4000, 2, key_heads, size)])
    scattered = np.random.default_rng(0).permutation(np.arange(1, len(cache), dtype=np.int32))
    sequences = np.split(scattered, np.cumsum(lengths))[:-1]
    arrays = lay_out(sequences, new, TILE_ROWS * key_heads // heads, causal=causal)
    arrays["tiles"] = np.pad(arrays["tiles"], ((0, 1), (0, 0)))
    tensors = {name: torch.from_numpy(array).to(cache.device) for name, array in arrays.items()}
    layout = Layout(**tensors, causal=causal, splits=splits)
    queries = random(sum(new), 3, heads, size)[:, 0]
    agree(fused.attend(queries, cache, layout), plain.attend(queries.float(), cache.float(), layout))


@pytest.mark.parametrize("query_size", [1, 1e-6])
def test_attention_over_an_fp8_cache_for_steps_and_prefills_together(case, query_size):
    fused, (heads, key_heads, size), random, agree = case
    cache = (random(300, 2, key_heads, size) * (1 if query_size == 1 else 100)).clamp(-448, 448).to(torch.float8_e4m3fn)
    sequences, new = np.split(np.arange(1, 300, dtype=np.int32), [100, 170]), [1, 19, 2]
    arrays = lay_out(sequences, new, TILE_ROWS * key_heads // heads, causal=True)
    tensors = {name: torch.from_numpy(array).to(cache.device) for name, array in arrays.items()}
    layout, queries = Layout(**tensors, causal=True, splits=2), random(sum(new), heads, size) * query_size
    agree(fused.attend(queries, cache, layout), plain.attend(queries.float(), cache.float(), layout))


@pytest.mark.parametrize("normed", [False, True])
def test_rotation_and_storing(case, normed):
    fused, (heads, key_heads, size), random, agree = case
    qkv, cache = random(5, heads + 2 * key_heads, size), random(9, 2, key_heads, size)
    norms, angles = random(2, size) if normed else None, random(5, size // 2).float()
    rope, exact = torch.cat([angles.cos(), angles.sin()], dim=1), cache.to(torch.float32, copy=True)
    writes = torch.tensor([7, 1, 2, 8, 4], device=cache.device)
    queries = fused.attention.rotate_and_store(qkv, norms, 1e-6, rope, cache, writes)
    agree(queries, plain.rotate_and_store(qkv.float(), norms, 1e-6, rope, exact, writes))
    agree(cache, exact)


@pytest.mark.parametrize("splits", [1, 4])
@pytest.mark.parametrize("lengths", [[1], [131, 2], [65, 0, 400]])
def test_steps_of_the_speech_decoder(case, lengths, splits):
    fused, (_, heads, size), random, agree = case
    qkv, cache = random(len(lengths), 3 * heads, size), random(500, 2, heads, size)
    cache[0], angles = torch.nan, random(len(lengths), size // 2).float()
    slots = torch.from_numpy(np.random.default_rng(0).permutation(np.arange(1, 500, dtype=np.int32)))
    ends, real = np.cumsum(lengths), np.flatnonzero(lengths)
    tiles = [
        (row, count > 0, end - count, count or 9) for row, (count, end) in enumerate(zip(lengths, ends, strict=True))
    ]
    writes = slots[ends - 1].long() * torch.tensor(lengths).bool()
    tensors = (each.to(cache.device) for each in (slots, torch.tensor(tiles, dtype=torch.int32), writes))
    layout, rope = Layout(*tensors, causal=True, splits=splits, steps=True), torch.cat([angles.cos(), angles.sin()], 1)
    exact = cache.to(torch.float32, copy=True)
    wanted = plain.self_attend(qkv.float(), None, 1e-6, rope, exact, layout)
    agree(fused.self_attend(qkv, None, 1e-6, rope, cache, layout)[real], wanted[real])
    agree(cache[1:], exact[1:])


@pytest.mark.parametrize("words", [3, 1500])
def test_pages_move_to_their_addresses_and_back(case, words):
    from duplex_model.minicpmo.kernels.fused.pages import move_pages

    _, _, random, _ = case
    data = random(3, 9, words).float().view(torch.int32)
    host = torch.zeros(7, 3, words, dtype=data.dtype, pin_memory=data.is_cuda)
    places, slots, before = [6, 0, 2, 3, 5], [4, 8, 1, 2, 7], data.clone()

    def table(slots):
        return torch.tensor(
            [(host[place].data_ptr(), slot) for place, slot in zip(places, slots, strict=True)], device=data.device
        )

    move_pages(data, table(slots), to_host=True)
    move_pages(data, table(slots[::-1]), to_host=False)
    assert torch.equal(data[:, slots[::-1]], before[:, slots])
    assert torch.equal(data[:, [0, 3, 5, 6]], before[:, [0, 3, 5, 6]])
    assert torch.equal(host[places], before[:, slots].transpose(0, 1).cpu())
    assert not host[[1, 4]].any()


@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize("gated", [False, True])
def test_a_product_after_a_norm(case, gated, rows):
    fused, (heads, _, size), random, agree = case
    width = heads * size
    x, norm, weight = random(rows, width), random(width), random(2 * (width + 3), width) / width**0.5
    exact = plain.normed_product(x.float(), norm.float(), 1e-6, weight.float(), gated=gated)
    agree(fused.normed_product(x, norm, 1e-6, weight, gated=gated), exact)


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_a_product_added_to_the_residual(case, rows):
    fused, (heads, _, size), random, agree = case
    width = heads * size
    total, x, weight = random(rows, width + 3), random(rows, 3 * width), random(width + 3, 3 * width) / width**0.5
    exact = total.float() + x.float() @ weight.float().T
    fused.add_product(total, x, weight)
    agree(total, exact)


@pytest.mark.parametrize("rows", [1, 3, 35, *(pytest.param(rows, marks=pytest.mark.gpu) for rows in (32, 96, 384))])
@pytest.mark.parametrize("form", ["fp8", "int4"])
def test_products_with_quantised_weights(case, form, rows):
    fused, (heads, _, size), random, agree = case
    width = 32 * -(-heads * size // 32) * (1 if heads > 6 else heads + 2)
    x, norm, total = random(rows, width), random(width), random(rows, 70)
    weight = quantise(random(70, width) / width**0.5, form)
    exact = dense(weight, torch.float32)
    for gated in (False, True):
        wanted = plain.normed_product(x.float(), norm.float(), 1e-6, exact, gated=gated)
        agree(fused.normed_product(x, norm, 1e-6, weight, gated=gated), wanted)
    agree(fused.product(x, weight), x.float() @ exact.T)
    wanted = total.float() + x.float() @ exact.T
    fused.add_product(total, x, weight)
    agree(total, wanted)


@pytest.mark.parametrize("earlier", [0, 5, 20])
def test_a_code_is_drawn_as_the_sampler_draws_it(case, earlier):
    from duplex_model.minicpmo.kernels.fused.codes import draw_code

    _, _, random, _ = case
    logits = 3 * random(12, 6562 if torch.cuda.is_available() else 50)
    logits[::3, -1] = 20
    params = logits.new_tensor([CodeParams(0.8, 3), CodeParams(0, 3), CodeParams(2, 0.9)] * 4, dtype=torch.float32)
    history = logits.topk(4).indices[:, torch.tensor([0, 0, 0, 0] + [1, 2, 1, 3] * 4 + [0])].roll(earlier % 4, 1)
    eos_bias = params.new_tensor([0, -torch.inf] * 6)
    draws = torch.special.ndtr(random(12, 2).float())[:, 1]
    wanted = draw(CodeSampler(params, filtered=False).probs(logits, history[:, :earlier], eos_bias), draws)
    temperature, penalty = params.T.contiguous()[:2]
    draw_code(logits, temperature.clamp(min=1e-6), penalty, history[:, :earlier], 16, eos_bias, draws, history[:, -1])
    assert history[:, -1].tolist() == wanted.tolist()
    assert len(set(wanted.tolist())) > 4


def test_every_fp8_code_is_decoded_exactly(case):
    fused, _, random, _ = case
    like = random(1)
    codes = torch.arange(256, device=like.device).to(torch.uint8).view(8, 32)
    weight = Quantised(codes.where(codes & 0x7F != 0x7F, 0), torch.ones(8, 1, device=like.device))  # without NaN
    for rows in (2, 32):
        products = [fused.product(some, weight) for some in torch.eye(32).to(like).split(rows)]
        assert torch.equal(torch.cat(products).T, dense(weight, like.dtype))


@pytest.mark.gpu
def test_an_fp8_cache_is_written_and_read_as_plain_torch_does():
    from duplex_model.minicpmo.kernels import fused

    torch.manual_seed(0)
    heads, key_heads, size = SHAPES["llm"]
    qkv = torch.randn(300, heads + 2 * key_heads, size, device="cuda", dtype=torch.bfloat16)
    qkv[0, -1, :2] = torch.tensor([1e4, -1e4])
    rope = torch.ones(300, size, device="cuda").index_fill(1, torch.arange(size // 2, size, device="cuda"), 0)
    arrays = lay_out([np.arange(300, 0, -1, dtype=np.int32)], [300], TILE_ROWS * key_heads // heads, causal=True)
    layout = Layout(**{name: torch.from_numpy(array).cuda() for name, array in arrays.items()}, causal=True, splits=4)
    ours, exact = torch.zeros(2, 301, 2, key_heads, size, device="cuda", dtype=torch.float8_e4m3fn)
    queries = fused.attention.rotate_and_store(qkv, None, 1e-6, rope, ours, layout.writes)
    plain.rotate_and_store(qkv, None, 1e-6, rope, exact, layout.writes)
    assert torch.equal(ours.float(), exact.float())
    assert ours[300, 1, -1, :2].float().tolist() == [448, -448]
    seen, wanted = fused.attend(queries, ours, layout)[:, :-4], plain.attend(queries.float(), exact, layout)[:, :-4]
    assert (seen - wanted).abs().max() <= TOLERANCES[torch.bfloat16] * wanted.abs().max()


@pytest.mark.parametrize("architecture", [80, 86, 89, 120])
def test_every_kernel_compiles_within_a_consumer_cards_shared_memory(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    program = [sys.executable, Path(__file__).with_name("compile_for.py"), str(architecture)]
    shared = json.loads(subprocess.run(program, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert 0 < max(shared.values()) <= 99 * 1024
