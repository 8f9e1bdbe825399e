"""Compiles every kernel at full size for one GPU architecture, without a GPU, and prints each one's shared memory."""

import inspect
import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from duplex_model.minicpmo.kernels import fused
from duplex_model.minicpmo.kernels.fused import attention, codes, pages, products
from duplex_model.minicpmo.kernels.layout import Layout
from duplex_model.minicpmo.kernels.matrix import quantise
from duplex_model.minicpmo.kernels.token2wav import fused as token2wav
from duplex_model.minicpmo.kernels.token2wav.plain import History, Norm

TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)
shared = {}


def compile_only(kernel, *arguments, grid, warmup, **options):
    backend = make_backend(TARGET)
    bound, specialisation, rest = create_function_from_signature(kernel.signature, kernel.params, backend)(
        *arguments, **options
    )
    options, signature, constants, attributes = kernel._pack_args(backend, options, bound, specialisation, rest)
    compiled = triton.compile(ASTSource(kernel, signature, constants, attributes), TARGET, vars(options))
    shared[kernel.__name__] = max(shared.get(kernel.__name__, 0), compiled.metadata.shared)


JITFunction.run = compile_only
MODULES = attention, codes, pages, products, token2wav
for module in MODULES:
    module.launch = lambda _: {"early": TARGET.arch >= 90}


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


for rows in (1, 16, 32, 64, 128, 256):
    x, norm = zeros(rows, 4096), zeros(4096)
    for weight in (zeros(128, 4096), *(quantise(zeros(128, 4096), form) for form in ("fp8", "int4"))):
        fused.normed_product(x, norm, 1e-6, weight, gated=True)
writes, index = zeros(1, dtype=torch.int64), zeros(4, dtype=torch.int32)
caches = [(32, 8, 128, torch.bfloat16), (12, 12, 64, torch.bfloat16), (16, 16, 64, torch.float32)]
for heads, key_heads, size, dtype in caches + [(32, 8, 128, torch.float8_e4m3fn)] * (TARGET.arch >= 89):
    cache = zeros(2, 2, key_heads, size, dtype=dtype)
    qkv = zeros(5, heads + 2 * key_heads, size, dtype=dtype if dtype.itemsize > 1 else torch.bfloat16)
    queries = fused.attention.rotate_and_store(qkv, None, 1e-6, zeros(1, size, dtype=torch.float32), cache, writes)
    fused.attend(queries, cache, Layout(slots=index, tiles=index[None], writes=writes, causal=True, splits=4))
step = Layout(index, index[None], writes, causal=True, splits=4, steps=True)
fused.self_attend(zeros(1, 36, 64), None, 1e-6, zeros(1, 64, dtype=torch.float32), zeros(2, 2, 12, 64), step)
for to_host in (False, True):
    pages.move_pages(zeros(36, 2, 512, dtype=torch.int64), zeros(1, 2, dtype=torch.int64), to_host=to_host)
x, norm = zeros(1, 2, 2, 512, dtype=torch.float16), Norm(*zeros(2, 512, dtype=torch.float32), 1e-5)
token2wav.add_norm(x.float(), x, None, norm)
token2wav.norm_mish_windows(x, norm, History(x.float(), x.float(), writes))
token2wav.norm_and_store(zeros(1, 2, 3, 8, 64, dtype=x.dtype), norm, x, writes)
token2wav.snake(x[0], None, None, norm.weight, writes)
token2wav.leaky_sum([x[0]] * 6, norm.weight, 1 / 3, 0.1, writes)
one = zeros(1, dtype=torch.float32)
codes.draw_code(zeros(1, 6562), one, one, writes[None], 16, one, one, writes)
launched = set(re.findall(r"(\w+)\[\(", "".join(map(inspect.getsource, MODULES))))
assert launched == set(shared), launched ^ set(shared)
print(json.dumps(shared))
