import json
import shutil
from contextlib import aclosing
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer, PretrainedConfig, Qwen3Config, SiglipVisionConfig, WhisperConfig

from duplex_model.errors import StartupError
from duplex_model.messages import Message
from duplex_model.minicpmo import Chat, ChatSettings, MiniCPMO, ModelOptions
from duplex_model.minicpmo.config import ModelConfig
from duplex_model.minicpmo.files import FULL_SIZE, read_json
from duplex_model.minicpmo.processing.tokenizer import Vocabulary
from tests.model.minicpmo.folders import edit_json, read_tensors, write_tensors
from tests.paths import TINY

RELEASED = ModelConfig.read(FULL_SIZE)
OMITTED = object()


@pytest.fixture
def folder(small_folder, tmp_path):
    return shutil.copytree(small_folder, tmp_path / "checkpoint")


@pytest.fixture
def full(tmp_path):
    return shutil.copytree(FULL_SIZE, tmp_path / "full")


def load(folder, **options):
    return MiniCPMO.load(ModelOptions(str(folder), "cpu", max_calls=1, **options))


def change(folder, changes):
    def edit(config):
        for path, value in changes.items():
            section, _, key = path.rpartition(".")
            (config[section] if section else config)[key] = value
            if value is OMITTED:
                del (config[section] if section else config)[key]

    edit_json(folder / "config.json", edit)
    return folder


def save_with_transformers(folder):
    saved = read_json(folder / "config.json")
    saved["audio_config"] = WhisperConfig(**saved["audio_config"])
    saved["vision_config"] = SiglipVisionConfig(**saved["vision_config"])
    saved["tts_config"] = PretrainedConfig(**saved["tts_config"])
    Qwen3Config(**saved).save_pretrained(folder)
    return read_json(folder / "config.json")


async def speak(model, token=5):
    settings = ChatSettings(generate_audio=True, seed=0, max_turn_tokens=1)
    pieces = Chat(model, [Message("user", "Hi")], settings, steer=lambda pick, picked: token).stream()
    async with aclosing(pieces):
        return (await anext(pieces)).audio.tolist()


def test_a_folder_saved_by_transformers_5_means_the_same(full):
    saved = save_with_transformers(full)
    assert {"rope_parameters", "dtype"} <= saved.keys()
    assert not {"rope_theta", "torch_dtype"} & saved.keys()
    processor = full / "preprocessor_config.json"
    (full / "processor_config.json").write_text(json.dumps({"image_processor": read_json(processor)}))
    processor.unlink()
    assert ModelConfig.read(full) == RELEASED


def test_a_tokenizer_saved_by_transformers_5_means_the_same(tmp_path):
    ours = Vocabulary.read(TINY)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TINY / name, tmp_path)
    edit_json(
        tmp_path / "tokenizer_config.json",
        lambda config: config.update(auto_map={}, tokenizer_class="Qwen2TokenizerFast"),
    )
    AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=False).save_pretrained(tmp_path)
    assert "additional_special_tokens" not in read_json(tmp_path / "tokenizer_config.json")
    saved = Vocabulary.read(tmp_path)
    assert (saved.not_words, saved.forbidden, saved.listen) == (ours.not_words, ours.forbidden, ours.listen)
    assert saved.encode("Hello, 12 wörlds") == ours.encode("Hello, 12 wörlds")


def test_omitted_keys_have_the_defaults_of_the_classes_in_transformers(full):
    speech = read_json(full / "config.json")["tts_config"]
    (full / "config.json").write_text(json.dumps({"audio_config": {}, "vision_config": {}, "tts_config": speech}))
    bare = ModelConfig.read(full)
    assert save_with_transformers(full)["audio_config"]["d_model"] == bare.audio.width
    assert ModelConfig.read(full) == bare


def test_omitted_keys_have_the_defaults_of_minicpm_os_own_classes(full):
    sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "num_key_value_heads")
    keys = ["query_num", "audio_pool_step", "vision_config", *(f"tts_config.{key}" for key in sizes)]
    (full / "preprocessor_config.json").write_text("{}")
    assert ModelConfig.read(change(full, dict.fromkeys(keys, OMITTED))) == RELEASED
    keys = [f"tts_config.{key}" for key in ("num_text_tokens", "audio_bos_token_id", "text_eos_token_id")]
    tts = ModelConfig.read(change(full, dict.fromkeys(keys, OMITTED))).tts
    assert tts == replace(RELEASED.tts, text_tokens=21_178, audio_bos=21_132, text_eos=21_133)


@pytest.mark.parametrize("stored", [True, False])
def test_by_default_the_last_vision_layer_is_dropped(folder, stored):
    tensors = read_tensors(change(folder, {"drop_vision_last_layer": OMITTED}))
    write_tensors(folder, {name: t for name, t in tensors.items() if stored or "vpm.encoder.layers.1." not in name})
    [layer] = load(folder, speech=False).runtime.vision.encoder._layers
    assert torch.equal(layer.up.weight, tensors["vpm.encoder.layers.0.mlp.fc1.weight"].float())


@pytest.mark.parametrize(
    ("key", "default"),
    [
        ("attention_type", "sliding_recompute"),
        ("condition_type", "llm_hidden"),
        ("normalize_projected_hidden", "false"),
    ],
)
def test_a_default_that_we_cannot_run_is_refused_by_name(full, key, default):
    change(full, {f"tts_config.{key}": OMITTED})
    with pytest.raises(StartupError, match=rf"omits tts_config\.{key}, whose official default is \W?{default}"):
        ModelConfig.read(full)
    assert ModelConfig.read(full, speech=False) == RELEASED


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rope_parameters", {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4}),
        ("rope_parameters", {"rope_theta": 1e6, "partial_rotary_factor": 0.5}),
        ("rope_scaling", {"type": "linear", "factor": 2}),
        ("layer_types", ["full_attention", "sliding_attention"]),
        ("hidden_size", None),
        ("audio_pool_step", 0),
        ("audio_pool_step", 7),
        ("audio_chunk_length", 2.0),
        ("audio_config", "whisper"),
        ("vision_config.hidden_act", "relu"),
        ("tts_config.interleaved", True),
        ("tts_config.projector_type", "minicpm"),
        ("tts_config.audio_bos_token_id", 152_064),
        ("tts_config.text_eos_token_id", -1),
    ],
)
def test_a_value_that_we_cannot_run_is_refused_by_name(full, key, value):
    with pytest.raises(StartupError, match=key):
        ModelConfig.read(change(full, {key: value}))


def test_a_sliding_window_is_refused_only_if_a_layer_has_it(full):
    assert ModelConfig.read(change(full, {"use_sliding_window": True, "sliding_window": 64})) == RELEASED
    with pytest.raises(StartupError, match="use_sliding_window"):
        ModelConfig.read(change(full, {"max_window_layers": OMITTED}))


async def test_the_speech_decoders_markers_may_lie_beyond_the_llms_table(folder, cpu_model):
    tensors = read_tensors(folder)
    table = tensors["tts.emb_text.weight"]
    table[[1008, 1023]], table[[947, 952]] = table[[947, 952]], 0
    write_tensors(folder, tensors)
    change(folder, {"tts_config.audio_bos_token_id": 1008, "tts_config.text_eos_token_id": 1023})
    assert await speak(load(folder)) == pytest.approx(await speak(cpu_model), abs=1e-4)


async def test_the_llms_table_may_be_padded_beyond_the_speech_decoders(folder):
    assert any(await speak(load(change(folder, {"vocab_size": 1100}), random_weights=True), token=1099))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vocab_size": 1007}, "id 1007, but vocab_size in config.json is 1007"),
        ({"tts_config.num_text_tokens": 1007}, "id 1007, but num_text_tokens is 1007"),
        ({"tts_config.num_audio_tokens": 6563}, "code 6561, but vocab_size in flow.yaml is 6561"),
    ],
)
def test_an_id_beyond_its_own_table_is_refused(folder, changes, cause):
    with pytest.raises(StartupError, match=cause):
        load(change(folder, changes), random_weights=True)


@pytest.mark.parametrize("token", [-1, 1008])
def test_a_forbidden_token_must_be_one_of_the_llms(folder, token):
    edit_json(folder / "tokenizer_config.json", lambda config: config["bad_token_ids"].append(token))
    with pytest.raises(StartupError, match=f"bad_token_ids has the id {token}"):
        load(folder, speech=False)


def test_without_speech_the_speech_decoders_table_does_not_matter(folder):
    assert load(change(folder, {"tts_config.num_text_tokens": 10}), speech=False).voices is None
