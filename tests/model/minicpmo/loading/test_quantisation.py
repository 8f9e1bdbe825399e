"""With `-s`, the test on real weights prints the figures of docs/internals/benchmarks.md."""

import math
import shutil
from dataclasses import replace
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from duplex_model.cascade.options import DEFAULT_LLM
from duplex_model.errors import StartupError
from duplex_model.hub import download
from duplex_model.minicpmo import DuplexCapability, DuplexSettings, MiniCPMO, ModelOptions
from duplex_model.minicpmo.files import FULL_SIZE, TOKEN2WAV
from duplex_model.minicpmo.kernels.layout import TILE_ROWS, Layout
from duplex_model.minicpmo.kernels.matrix import dense, quantise
from duplex_model.minicpmo.loading import loader
from duplex_model.minicpmo.options import RELEASED_MODEL
from duplex_model.minicpmo.runtime.graphs import lay_out
from tests.model.minicpmo.folders import edit_json, read_tensors, write_tensors
from tests.paths import DATA, TINY

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM", "modules_to_not_convert": None}


@pytest.fixture
def awq_folder(tmp_path):
    shutil.copytree(TINY, tmp_path, dirs_exist_ok=True)
    packed = load_file(DATA / "awq" / "projections.safetensors")
    replaced = {name.replace("qweight", "weight") for name in packed}
    write_tensors(tmp_path, {name: each for name, each in read_tensors(TINY).items() if name not in replaced} | packed)
    edit_json(tmp_path / "config.json", lambda config: config.update(quantization_config=AWQ))
    return tmp_path


def load(folder, device="cpu", **options):
    return MiniCPMO.load(ModelOptions(str(folder), device, max_calls=1, **{"speech": False} | options))


def logits_of(model, tokens):
    llm, config, device = model.runtime.llm._model, model.config.llm, model.runtime.llm.thread.device
    slots = np.arange(1, len(tokens) + 1, dtype=np.int32)
    arrays = lay_out([slots], [len(tokens)], TILE_ROWS * config.key_heads // config.heads, causal=True)
    layout = Layout(**{name: torch.from_numpy(array).to(device) for name, array in arrays.items()}, causal=True)
    words = torch.from_numpy(llm.embeddings.rows(tokens.numpy())).view(llm.embeddings.dtype).to(device)
    rope = llm.decoder.rope(torch.arange(len(tokens), device=device))
    return llm.head(llm.decoder(words, rope, model.runtime.llm.pool.data, layout)).cpu()


@pytest.mark.parametrize(("form", "most_error"), [("fp8", 0.03), ("int4", 0.11)])
def test_rounding_keeps_rows_of_any_size_and_sign(form, most_error):
    weight = torch.randn(2100, 192, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1], weight[2], weight[3] = 0, weight[1] * 1e-4, weight[2] * 1e3, weight[3].abs()
    error = (dense(quantise(weight, form), torch.float32) - weight).norm(dim=1)
    assert error[0] == 0
    assert 0 < error[1:4].div(weight[1:4].norm(dim=1)).max() < most_error
    assert error[4:].norm() / weight[4:].norm() < most_error


@pytest.mark.parametrize("device", DEVICES)
def test_an_awq_checkpoint_gives_the_tokens_of_its_own_library(awq_folder, device):
    expected, model = load_file(DATA / "awq" / "expected.safetensors"), load(awq_folder, device, precision="fp32")
    logits = logits_of(model, expected["tokens"])
    assert model.details["quantize"] == "awq"
    assert logits[15:-1].argmax(1).tolist() == expected["tokens"][16:].tolist()
    torch.testing.assert_close(logits[-1], expected["last_logits"], rtol=1e-4, atol=1e-4)


def test_an_awq_checkpoint_without_token2wav_takes_the_released_one(awq_folder, small_folder, monkeypatch):
    folders = {str(awq_folder): awq_folder, RELEASED_MODEL: small_folder}
    monkeypatch.setattr("duplex_model.minicpmo.files.download", lambda model, *_: folders[model])
    assert not (awq_folder / TOKEN2WAV).exists()
    assert load(awq_folder, speech=True).voices


def test_other_quantised_checkpoints_are_named(awq_folder):
    with pytest.raises(StartupError, match="has 4-bit weights already"):
        load(awq_folder, quantize="fp8")
    write_tensors(awq_folder, read_tensors(awq_folder) | {"llm.model.layers.0.self_attn.q_proj.g_idx": torch.ones(1)})
    with pytest.raises(StartupError, match="GPTQ"):
        load(awq_folder)
    for kind in ({"quant_method": "bitsandbytes"}, AWQ | {"version": "gemv"}, AWQ | {"bits": 8}, "awq"):
        edit_json(awq_folder / "config.json", lambda config, kind=kind: config.update(quantization_config=kind))
        with pytest.raises(StartupError, match=r"of a kind that is not supported.*--quantize int4"):
            load(awq_folder)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["fp8", "int4"])
async def test_a_call_speaks_on_rounded_weights(small_folder, device, form):
    model = load(small_folder, device, speech=True, quantize=form)
    with DuplexCapability(model, DuplexSettings(seed=0)) as call:
        await call.prepare(voice=model.default_voice[:16_000])
        await call.prefill(model.default_voice[:16_000])
        unit = await call.generate(force_speak=True)
    assert model.details["quantize"] == form
    assert np.isfinite(unit.audio).all()
    assert unit.audio.any()


def test_the_plan_counts_the_rounded_weights_at_full_size():
    def weight_bytes(form):
        options = replace(ModelOptions(speech=False, max_calls=1, window_tokens=256), quantize=form)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(loader.MemoryBudget, "plan", lambda *_: None)
            return loader.Loader(options, FULL_SIZE, torch.device("cpu"), weights=False).planner.weight_bytes

    values, outputs = 36 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288), 36 * (3 * 4096 + 2 * 1024 + 2 * 12288)
    head_rows = 151_748
    others = weight_bytes("none") - 4 * (values + head_rows * 4096) + head_rows * (4096 + 4)
    assert weight_bytes("fp8") - others == values + 4 * outputs
    assert weight_bytes("int4") - others == values // 2 + 3 * values // 128


def test_the_perplexity_of_real_weights():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = download(DEFAULT_LLM, ["*.json", "model*.safetensors"])
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(folder)(" ".join(topics["objects"].split()), return_tensors="pt").input_ids
    layers = {each: each.weight.data for each in model.model.layers.modules() if isinstance(each, torch.nn.Linear)}
    perplexity = {}
    for form in ("none", "fp8", "int4"):
        for layer, weight in layers.items():
            layer.weight.data = weight if form == "none" else dense(quantise(weight, form), torch.float32)
        with torch.inference_mode():
            perplexity[form] = math.exp(model(tokens[:, :512], labels=tokens[:, :512]).loss)
    print(perplexity)
    assert perplexity["fp8"] == pytest.approx(perplexity["none"], rel=0.02)
    assert perplexity["none"] < perplexity["int4"] < 1.3 * perplexity["none"]
