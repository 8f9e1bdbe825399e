import csv
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from duplex_model.errors import StartupError
from duplex_model.minicpmo import DuplexCapability, DuplexSettings, MiniCPMO, ModelOptions
from duplex_model.minicpmo.config import ModelConfig
from duplex_model.minicpmo.files import FULL_SIZE
from duplex_model.minicpmo.nn.networks import Networks
from duplex_model.minicpmo.nn.weights import Manifest, Weights
from tests.model.minicpmo.duplex.scenarios import Scenario, audio
from tests.model.minicpmo.duplex.test_snapshots import play
from tests.model.minicpmo.folders import edit_json, read_tensors, write_tensors
from tests.paths import DATA, TINY, VECTORS


@pytest.fixture
def folder(small_folder, tmp_path):
    return shutil.copytree(small_folder, tmp_path / "checkpoint")


def load(folder, **options):
    return MiniCPMO.load(ModelOptions(str(folder), "cpu", **{"max_calls": 2} | options))


def test_the_full_size_networks_ask_for_exactly_the_released_tensors():
    with (DATA / "full" / "tensors.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    manifest = Manifest()
    networks = Networks(
        Weights(manifest, torch.device("meta"), torch.bfloat16), ModelConfig.read(FULL_SIZE), speech=True
    )
    used = [row for row in rows if not row["name"].startswith(networks.unused)]
    assert manifest == {row["name"]: tuple(map(int, row["shape"].split("x"))) for row in used}
    assert len(rows) - len(used) == 5


def test_wrong_tensors_are_refused_by_name(folder):
    tensors = read_tensors(folder)
    tensors["llm.surprise"] = tensors.pop("apm.conv1.bias")
    tensors["resampler.proj"] = tensors["resampler.proj"][:8]
    write_tensors(folder, tensors)
    with pytest.raises(StartupError) as refusal:
        load(folder)
    assert "apm.conv1.bias is missing" in refusal.value.cause
    assert "llm.surprise is unexpected" in refusal.value.cause
    assert "resampler.proj has the shape [8, 256] instead of [256, 256]" in refusal.value.cause


@pytest.mark.parametrize(("file", "name"), [("flow.pt", "encoder_proj.bias"), ("hift.pt", "conv_post.bias")])
def test_a_missing_token2wav_tensor_is_refused_by_name(folder, file, name):
    path = folder / "assets" / "token2wav" / file
    torch.save({key: value for key, value in torch.load(path).items() if not key.endswith(name)}, path)
    with pytest.raises(StartupError, match=f"{file}.*{name} is missing"):
        load(folder)


@pytest.mark.parametrize("harm", ["missing", "cut short"])
@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "preprocessor_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors.index.json",
        "model-00003-of-00004.safetensors",
        "assets/token2wav/flow.yaml",
        "assets/token2wav/flow.pt",
        "assets/token2wav/hift.pt",
        "assets/token2wav/campplus.onnx",
        "assets/token2wav/speech_tokenizer_v2_25hz.onnx",
    ],
)
def test_a_missing_or_damaged_file_is_named(folder, name, harm):
    path = folder / name
    if harm == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    with pytest.raises(StartupError, match=path.name):
        load(folder)


async def test_the_checkpoints_own_voice_is_the_default(folder):
    shipped = load(folder, speech=False).default_voice
    shutil.copy(VECTORS / "inputs" / "voice.wav", folder / "assets" / "HT_ref_audio.wav")
    np.testing.assert_array_equal(load(folder, speech=False).default_voice, audio({"file": "inputs/voice.wav"}))
    assert 5 < len(shipped) / 16000 < 8


async def test_each_voice_is_prepared_once_and_an_old_one_gives_way(folder, monkeypatch):
    model, clips = load(folder), []
    frontend = model.voices._frontend
    monkeypatch.setattr(model.voices, "_frontend", lambda clip: clips.append(len(clip)) or frontend(clip))
    for samples in (16000, 17000, 16000, 18000, 16000, 17000):
        with DuplexCapability(model) as call:
            await call.prepare(voice=model.default_voice[:samples])
    assert clips == [16000, 17000, 18000, 17000]
    assert model.runtime.pools["carry"].pages_in_use == 2


async def test_a_checkpoint_with_other_token_ids_and_sizes_says_the_same(folder):
    """The added tokens move up by 40, and the networks grow in ways that leave their function alone."""
    tensors, first, moved = read_tensors(folder), 903, 40
    for name in ("llm.model.embed_tokens.weight", "llm.lm_head.weight", "tts.emb_text.weight"):
        rows = tensors[name]
        tensors[name] = torch.cat([rows[:first], 0 * rows[:moved], rows[first:]])
    for name, tensor in list(tensors.items()):
        if name.startswith("llm.model.layers.0."):  # a further layer, which adds nothing
            tensors[name.replace(".0.", ".3.")] = tensor * (not name.endswith(("o_proj.weight", "down_proj.weight")))
    for name, tensor in tensors.items():
        if name.startswith("llm.") and name.endswith(("k_proj.weight", "v_proj.weight")):
            tensors[name] = tensor.view(2, 32, 256).repeat_interleave(2, dim=0).flatten(0, 1)
    write_tensors(folder, tensors)

    def edit_config(config):
        config.update(vocab_size=1008 + moved, num_hidden_layers=4, num_key_value_heads=4)
        config["tts_config"]["num_text_tokens"] += moved
        config["tts_config"]["audio_bos_token_id"] += moved

    def edit_tokenizer(tokenizer):
        for token in tokenizer["added_tokens"]:
            token["id"] += moved * (token["id"] >= first)

    edit_json(folder / "config.json", edit_config)
    edit_json(folder / "tokenizer.json", edit_tokenizer)
    edit_json(
        folder / "tokenizer_config.json", lambda config: config["bad_token_ids"].extend(range(first, first + moved))
    )

    model, scenario = load(folder), Scenario("duplex_omni")
    with scenario.call(model) as call:
        await scenario.prepare(call)
        units = await play(scenario, model, call, 0, len(scenario.units))
    assert model.vocabulary.listen == 965 + moved
    assert [unit.text for unit in units] == [unit["text"] for unit in scenario.units]
    assert [unit.codes for unit in units] == [unit.get("tts", {}).get("tokens", []) for unit in scenario.units]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
async def test_every_size_comes_from_the_files(folder, device):
    def edit(config):
        config.update(hidden_size=384, head_dim=24, num_attention_heads=6, intermediate_size=40, query_num=7)
        config.update(audio_pool_step=10)
        config["audio_config"].update(d_model=48, encoder_attention_heads=3, num_mel_bins=64, max_source_positions=400)
        config["vision_config"].update(hidden_size=48, num_attention_heads=3, patch_size=16, image_size=320)
        config["tts_config"].update(hidden_size=48, num_attention_heads=4, num_audio_tokens=5000)

    edit_json(folder / "config.json", edit)
    edit_json(folder / "preprocessor_config.json", lambda config: config.update(scale_resolution=224))
    model = MiniCPMO.load(ModelOptions(str(folder), device, max_calls=1, random_weights=True))
    with DuplexCapability(model, DuplexSettings(force_listen_count=8, seed=0)) as call:
        await call.prepare()
        for _ in range(9):
            frame = await model.frame((VECTORS / "inputs" / "vga.png").read_bytes(), 2)
            await call.prefill(model.default_voice[:16000], [frame])
            unit = await call.generate()
    assert (unit.usage.input_audio_tokens, unit.usage.input_vision_tokens) == (5, 3 * 7)
    assert unit.text
    assert np.isfinite(unit.audio).all()
    assert unit.audio.any()


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_fine_tuned_tensors_replace_their_namesakes_and_no_other_name_is_taken(tmp_path, save):
    def load(tensors):
        save(tensors, tmp_path / "tuned")
        return MiniCPMO.load(ModelOptions(str(TINY), "cpu", speech=False, max_calls=1, weights=str(tmp_path / "tuned")))

    head = torch.randn(1008, 256)
    assert torch.equal(load({"llm.lm_head.weight": head}).runtime.llm._model._head, head)
    for tensors, cause in [({"llm.lm_head.weight": head[:3]}, "has the shape"), ({"lora_A": head}, "is unexpected")]:
        with pytest.raises(StartupError, match=f"{cause}.*--weights"):
            load(tensors)
