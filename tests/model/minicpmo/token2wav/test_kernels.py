"""Token2Wav's Triton kernels against their plain twins: on a GPU, and in Triton's interpreter."""

import pytest
import torch

from duplex_model.minicpmo.kernels.token2wav import fused, plain
from duplex_model.minicpmo.kernels.token2wav.plain import History, Norm


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"])
def device(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.float16], ids=["fp32", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture
def agree(device, dtype):
    """Runs `case(kernels, random)` with both implementations, and compares the tensors that it returns."""

    def run(case, kernels):
        seeded = torch.Generator().manual_seed(0)
        return case(kernels, lambda *shape: torch.randn(shape, generator=seeded).to(device))

    def compare(case):
        tolerance = 1e-5 if dtype == torch.float32 else 2e-3
        torch.testing.assert_close(run(case, fused), run(case, plain), rtol=tolerance, atol=tolerance)

    return compare


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("width", [48, 512])
def test_add_norm(agree, dtype, gated, width):
    def case(kernels, random):
        x, gate = random(2, 3, width), random(width) if gated else None
        return x, kernels.add_norm(x, random(2, 3, width).to(dtype), gate, Norm(*random(2, width), 1e-6))

    agree(case)


@pytest.mark.parametrize("mish", [False, True])
@pytest.mark.parametrize("width", [48, 512])
def test_windows(agree, device, dtype, mish, width):
    def case(kernels, random):
        x, update, norm = (
            random(3, 5, 2, width),
            random(3, 5, 2, width).to(dtype),
            Norm(*random(2, width), 1e-5),
        )
        old, new = random(3, 4, 2, 2, width), random(3, 4, 2, 2, width)
        history = History(old[:, 1], new[:, 1], torch.tensor([5, 2, 4], device=device))
        if mish:
            return new, kernels.norm_mish_windows(update, norm, history)
        return x, new, kernels.add_norm_windows(x, update, random(width), norm, history)

    agree(case)


@pytest.mark.parametrize(("heads", "size"), [(3, 24), (8, 64)])
def test_norm_and_store(agree, device, dtype, heads, size):
    def case(kernels, random):
        qkv, cache = random(3, 2, 3, heads, size).to(dtype), random(6, 2, 2 * heads, size).to(dtype)
        writes = torch.tensor([4, 0, 2], device=device)
        return cache, kernels.norm_and_store(qkv, Norm(*random(2, 2, size), 1e-5), cache, writes)

    agree(case)


def test_only_a_narrower_cache_saturates(agree, device, dtype):
    def case(kernels, random):
        qkv, cache = (random(1, 2, 3, 2, 16).sign() * 1e5).to(dtype), random(1, 2, 4, 16).half()
        qkv[:, :, :2] = 1
        kernels.norm_and_store(qkv, Norm(*random(2, 2, 16), 1e-5), cache, torch.tensor([0], device=device))
        assert cache.isfinite().all() == (dtype == torch.float32)
        return cache

    agree(case)


@pytest.mark.parametrize("addends", [0, 1, 2])
@pytest.mark.parametrize("channels", [6, 256])
def test_snake(agree, device, dtype, addends, channels):
    def case(kernels, random):
        x = random(3, 9, channels).to(dtype)
        bias = random(channels).to(dtype) if addends > 0 else None
        residual = random(3, 9, channels).to(dtype) if addends > 1 else None
        x[1, 2:] = torch.nan
        result = kernels.snake(x, bias, residual, random(channels), torch.tensor([9, 2, 5], device=device))
        return x.nan_to_num(), result

    agree(case)


@pytest.mark.parametrize(("parts", "scale", "slope"), [(3, 1, 1), (6, 1 / 3, 0.1)])
@pytest.mark.parametrize("channels", [6, 256])
def test_leaky_sum(agree, device, dtype, parts, scale, slope, channels):
    def case(kernels, random):
        x = random(parts, 3, 9, channels).to(dtype)
        x[0, 1, 2:] = torch.nan
        return kernels.leaky_sum(x.unbind(), random(channels), scale, slope, torch.tensor([9, 2, 5], device=device))

    agree(case)
