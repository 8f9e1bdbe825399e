import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import WhisperModel

from duplex_model.errors import StartupError
from duplex_model.minicpmo.processing.tokenizer import Vocabulary
from duplex_model.speech import mel, turn_predictor
from duplex_model.speech.media import read_audio
from duplex_train.turns import cache, calls
from duplex_train.turns.backbone import WHOLE
from duplex_train.turns.cache import Cache, DamagedCacheError
from duplex_train.turns.calls import Stream
from duplex_train.turns.predictor import Window
from duplex_train.turns.training import logits_of
from tests.paths import TINY, VECTORS
from tests.train.turns.made import (
    RATE,
    cached,
    conversation,
    noise,
    perturbed,
    picture,
    predictor_on,
    quietly,
    tiny_whisper,
    write_video,
)


def test_nothing_after_a_step_changes_its_cached_input_or_its_prediction(model, tmp_path):
    predictor, stereo = perturbed(predictor_on(model)), conversation(0)[RATE * 2 : RATE * 5]
    stereo[:, 0] += 0.3 * np.roll(stereo[:, 1], RATE // 20) + noise(3) / 10
    shades = np.arange(30) * 4

    def steps(stereo, shades):
        call = calls.read(write_video(tmp_path / "call.mkv", stereo, shades), video=True)
        examples = cached(tmp_path / "cache", predictor, call.caller).steps()
        return [x.clone() for each in examples for x in each.window().phases], logits_of(predictor, examples)

    inputs, predictions = steps(stereo, shades)
    for kept in range(8, 13):  # each phase
        later_audio, later_video = stereo.copy(), shades.copy()
        later_audio[kept * RATE // 5 :] = 9 * noise(6 - kept * 2 / 5, kept).reshape(-1, 2)
        later_video[kept * 2 :] = 255
        for change in [(later_audio, shades), (stereo, later_video)][: 1 + predictor.backbone.sees_video]:
            new_inputs, new_predictions = steps(*change)
            assert all(map(torch.equal, inputs[:kept], new_inputs[:kept]))
            assert torch.equal(predictions[:kept], new_predictions[:kept])
            assert not torch.equal(inputs[kept], new_inputs[kept])
            assert not torch.equal(predictions[kept], new_predictions[kept])


def test_the_cache_agrees_with_kv_replay_batched_and_alone(model, tmp_path):
    predictor = perturbed(predictor_on(model))
    stream = Stream(noise(34), [picture(90), None, *[None] * 30, picture(9), picture(200)])
    written = cached(tmp_path / "cache", predictor, stream)
    assert Cache.open(written.folder, predictor.backbone) is None
    cache.verify(written, predictor, stream, quietly)
    opened = Cache.open(written.folder, predictor.backbone)
    assert opened.manifest.cosine >= 0.999

    windows = [opened.window(0, index) for index in (0, 6, 33)]
    assert [len(window.history) for window in windows] == [0, 6, 7]
    with torch.no_grad():
        replayed = torch.stack([predictor.replayed(each.history, x) for each in windows for x in each.phases])
        alone = torch.cat([predictor.states([Window(each.history, [x])]) for each in windows for x in each.phases])
        for states in (predictor.states(windows), alone):
            torch.testing.assert_close(states, replayed, atol=1e-3, rtol=1e-3)


def test_verification_catches_phases_that_were_sliced_from_the_finished_block(model, tmp_path, monkeypatch):
    predictor, stream = predictor_on(model), Stream(np.concatenate([noise(0.2) / 50, noise(0.8) * 5]))
    encode = predictor.backbone.encode
    with monkeypatch.context() as patch:

        def sliced(stream):
            return ({phase: block[WHOLE][: len(x)].clone() for phase, x in block.items()} for block in encode(stream))

        patch.setattr(predictor.backbone, "encode", sliced)
        written = cached(tmp_path / "cache", predictor, stream)
    with pytest.raises(StartupError, match=r"000000.safetensors and streaming agree at a cosine of 0\.\d+, which"):
        cache.verify(written, predictor, stream, quietly)
    assert Cache.open(written.folder, predictor.backbone) is None


def test_a_damaged_block_is_caught_and_another_model_or_format_is_not_read(whisper, tmp_path):
    predictor, stream = predictor_on(whisper), Stream(noise(3))
    cache.verify(written := cached(tmp_path / "cache", predictor, stream), predictor, stream, quietly)
    assert Cache.open(written.folder, predictor_on(tiny_whisper(tmp_path / "other", seed=1)).backbone) is None
    path = written.folder / "000001.safetensors"
    path.write_bytes((data := path.read_bytes())[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    for use in (lambda: Cache.open(written.folder, predictor.backbone), written.steps()[2].window):
        with pytest.raises(DamagedCacheError, match=r"000001\.safetensors is damaged"):
            use()
    manifest = written.folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    assert Cache.open(written.folder, predictor.backbone) is None


def test_minicpmos_blocks_and_language_model_are_those_of_the_reference():
    backbone, speech = predictor_on(TINY).backbone, read_audio(VECTORS / "inputs/speech.wav")
    long, omni = (load_file(VECTORS / f"duplex_{name}.safetensors") for name in ("long", "omni"))
    for index, block in enumerate(backbone.encode(Stream(speech[: 34 * RATE]), lambda step: step % 5 == 1)):
        torch.testing.assert_close(block[WHOLE][1:], long[f"u{index:03}.audio_embeds"], atol=1e-3, rtol=1e-3)

    frames = [None] * WHOLE + [(VECTORS / "inputs/square.png").read_bytes()]
    (block,) = backbone.encode(Stream(speech[:RATE], frames))
    weights = {name: x.float() for path in TINY.glob("*.safetensors") for name, x in load_file(path).items()}
    fed = torch.tensor(json.loads((VECTORS / "duplex_omni.json").read_text())["prepare"]["fed"])
    prompt = weights["llm.model.embed_tokens.weight"][fed]
    prompt[fed < 0] = omni["prepare.audio_embeds"]
    with torch.no_grad():
        logits = weights["llm.lm_head.weight"] @ backbone.replay([prompt, block[WHOLE]])[-1]
    torch.testing.assert_close(logits, omni["u000.prefill_logits"], atol=2e-3, rtol=1e-3)
    words = Vocabulary.read(TINY)
    closing = weights["llm.model.embed_tokens.weight"][[words.listen, words.unit_end]]
    assert torch.equal(backbone.context([block[WHOLE]])[-1], closing)


def test_whispers_tower_is_the_librarys_encoder(whisper):
    encoder = WhisperModel.from_pretrained(whisper).encoder
    encoder.config.max_source_positions = 50
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:50])
    features = torch.from_numpy(turn_predictor.block_features(noise(1)))[None]
    np.testing.assert_allclose(features[0].T, mel.log_mel(noise(1), 80), atol=1e-5)
    theirs = encoder(features, output_hidden_states=True).hidden_states[2].view(10, 5, -1).mean(1)
    (block,) = predictor_on(whisper).backbone.encode(Stream(noise(1)))
    torch.testing.assert_close(block[WHOLE], theirs, atol=1e-4, rtol=1e-4)
