import json
import os
import re
import subprocess
import sys
from unittest.mock import Mock

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from duplex_model import hub
from duplex_model.engine import INPUT_RATE, Recognised
from duplex_model.errors import StartupError
from duplex_model.speech import mel, recognition, whisper_files
from duplex_model.speech.media import read_audio
from duplex_model.speech.recognition import Recogniser, tidy
from duplex_model.speech.whisper import Decoded, WhisperRequest, features
from duplex_model.synthetic.recogniser import RandomRecogniser
from tests.paths import DATA

MODEL = "openai/whisper-base"
QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def recogniser():
    return Recogniser.load(MODEL, "en", threads=1)


@pytest.fixture(scope="module")
def original():
    return hub.download(MODEL, whisper_files.PATTERNS)


@pytest.fixture
def folder(original, tmp_path, monkeypatch):
    """The model's text files, for a test to add weights to."""
    monkeypatch.setenv("DUPLEX_CACHE", str(tmp_path / "cache"))
    for file in original.glob("*.json"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    return tmp_path


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def test_a_question_is_heard_once(recogniser, say):
    assert re.fullmatch(r"What is the capital of France\W?", recogniser.transcribe(say(QUESTION)))


def test_both_ends_of_thirty_seconds_are_heard(recogniser, say):
    first, last = say(QUESTION), say("Tell me about the moon.")
    story = say(  # Whisper may stop at a long silence, also in transformers, and a turn holds none
        "I have been reading about the old cities of Europe. Many of them were built beside rivers. "
        "Their markets sold bread, wool and iron. Travellers came from far away to see them. "
        "Some stayed for the rest of their lives. Others went home and wrote long books. "
        "My brother has a shelf full of those. He lends me one every winter. I read it slowly by the fire."
    )
    gap = np.zeros(30 * INPUT_RATE - len(first) - len(story) - len(last), np.float32)
    assert re.search("France.*moon", recogniser.transcribe(np.concatenate([first, story, gap, last])))
    with pytest.raises(ValueError, match="at most 30 s"):
        recogniser.transcribe(np.zeros(30 * INPUT_RATE + 1, np.float32))


def test_noise_has_no_words(recogniser, noise):
    assert recogniser.transcribe(noise) == ""


@pytest.mark.parametrize("length", [0, 1, 400])
def test_an_instant_has_no_words(recogniser, length):
    assert recogniser.transcribe(np.full(length, 0.1, np.float32)) == ""


def test_a_text_that_does_not_end_is_decoded_again(recogniser, say, monkeypatch):
    monkeypatch.setattr(recognition, "_TOKENS_PER_S", 1)
    assert "capital of France" in recogniser.transcribe(say(QUESTION))


@pytest.mark.parametrize(("first", "kept"), [("9 9", "9"), ("Bird. bird.", "9"), ("99", "99"), ("No, not now.", None)])
def test_a_text_that_is_all_one_repeat_is_checked_in_a_wider_window(recogniser, say, monkeypatch, first, kept):
    monkeypatch.setattr(recogniser, "_decode", Mock(side_effect=[(Recognised(first), True), (Recognised("9"), True)]))
    assert recogniser.transcribe(say("Nine.")) == (kept or first)
    assert [call.args[1] for call in recogniser._decode.call_args_list] in ([8], [8, 20])


@pytest.mark.parametrize(
    ("text", "ended", "expected"),
    [
        (" [BLANK_AUDIO]", True, ""),
        (" (music) ♪ ...", True, ""),
        (" Hello *coughs* there. [laugh", True, "Hello there."),
        (" What is (2 + 3) * 4 * 5?", True, "What is (2 + 3) * 4 * 5?"),
        (" Stop. Stop. Stop. Stop. Sto", False, "Stop."),
        (" Well, go on, go on, go on, go on, go", False, "Well, go on"),
        (" Dial 555 555 555 555 and ask for Anna, who", False, "Dial 555 555 555 555 and ask for Anna, who"),
        (" The red one (the one by the door), please.", True, "The red one (the one by the door), please."),
        (" (speaking in foreign language)", True, ""),
        (" zero zero zero zero one", True, "zero zero zero zero one"),
    ],
)
def test_tags_and_loops_are_dropped(text, ended, expected):
    assert tidy(text, ended) == expected


@pytest.mark.parametrize("length", [400, 12_345, 8 * INPUT_RATE - 500])
def test_features_equal_those_of_the_padded_audio(length):
    samples = np.random.default_rng(0).normal(0, 0.1, length).astype(np.float32)
    whole = mel.log_mel(np.pad(samples, (0, 8 * INPUT_RATE - length)), 80)
    np.testing.assert_allclose(features(samples, 8, 80)[0].T, whole, atol=1e-5)


def test_the_language_is_detected_or_forced(say):
    assert "capital of France" in Recogniser.load(MODEL, "auto", threads=1).transcribe(say(QUESTION))
    assert "What is the" not in Recogniser.load(MODEL, "de", threads=1).transcribe(say(QUESTION))


def test_a_call_may_have_another_language_than_the_recognisers_own(recogniser):
    german = read_audio(DATA / "questions" / "german.flac")
    assert re.search("möchte.*Tisch", recogniser.transcribe(german, "de"))
    with pytest.raises(ValueError, match="no language 'xx'"):
        recogniser.transcribe(german, "xx")


def test_words_beyond_the_token_limit_are_kept(recogniser, say, monkeypatch):
    monkeypatch.setattr(recognition, "_MAX_TOKENS", 22)
    questions = [QUESTION, "Tell me about the moon.", "How many legs does a spider have?", "Where do bears live?"]
    audio = np.concatenate([np.pad(say(question), (0, 4000)) for question in questions])
    assert re.search("France.*moon.*spider.*live", recogniser.transcribe(audio))


def test_a_likely_sentence_is_kept_even_if_whisper_takes_it_for_noise(recogniser, monkeypatch):
    def heard(text, score):
        tokens = [f"\u0120{word}" for word in text.split()]
        monkeypatch.setattr(recogniser._whisper, "run", lambda _: Decoded(tokens, score, 0.7, [], []))
        return recogniser.transcribe(np.sin(np.arange(INPUT_RATE, dtype=np.float32)))

    sentence = "I would like a table for four people"
    assert [heard(sentence, -0.3), heard(sentence, -2), heard("Thank you", -0.3)] == [sentence, "", ""]


@pytest.mark.parametrize(
    ("tokens", "language", "doubtful"),
    [
        ({"_Get": 0.9, "_it": 0.6, "?": 0.9}, "en", True),
        ({"_Get": 0.9, "_Americ": 0.3, "ano": 0.9}, "en", True),
        ({"_Get": 0.2, "_Americ": 0.6, "ano": 0.3, ".": 0.3}, "en", False),
        ({"_Yes": 0.3, ".": 0.3}, "en", False),
        ({"_Gib": 0.9, "_es": 0.6}, "de", False),
    ],
)
def test_a_doubtful_last_word_of_english_is_marked(recogniser, monkeypatch, tokens, language, doubtful):
    spelled = [token.replace("_", "\u0120") for token in tokens]
    decoded = Decoded(spelled, -0.3, 0, np.log([*tokens.values()]).tolist(), [])
    monkeypatch.setattr(recogniser._whisper, "run", lambda _: decoded)
    words = recogniser.recognise(np.sin(np.arange(INPUT_RATE, dtype=np.float32)), language)
    assert words == Recognised("".join(tokens).replace("_", " ").strip(), doubtful)


def test_speech_that_is_recognised_in_halves_keeps_the_doubt_of_its_end(recogniser, monkeypatch):
    decoded = [(Recognised(), True), (Recognised("Hello."), True), (Recognised("Can I get it?", True), True)]
    monkeypatch.setattr(recogniser, "_decode", Mock(side_effect=decoded))
    words = recogniser.recognise(np.sin(np.arange(9 * INPUT_RATE, dtype=np.float32)))
    assert words == Recognised("Hello. Can I get it?", doubtful_end=True)


def test_whisper_gives_each_tokens_probability_and_is_sure_of_a_clear_question(recogniser):
    samples = read_audio(DATA / "questions" / "italy.flac")
    decoded = recogniser._whisper.run(WhisperRequest(samples, 8, 40, "en"))
    assert len(decoded.log_probs) == len(decoded.tokens) > 0
    assert not recogniser.recognise(samples).doubtful_end


def test_an_offset_alone_has_no_words_and_hides_none(recogniser):
    assert recogniser.transcribe(np.full(INPUT_RATE, 0.2, np.float32)) == ""
    assert "spider" in recogniser.transcribe(read_audio(DATA / "questions" / "dc.flac") - np.float32(0.9))


def test_an_unknown_language_is_refused():
    with pytest.raises(StartupError, match=r"no language 'english'.* en, "):
        Recogniser.load(MODEL, "english", threads=1)


def test_shards_in_bfloat16_with_128_mels_and_an_old_tokenizer(original, folder, say):
    weights = load_file(original / "model.safetensors")
    # Each of the 80 bands that the weights expect is interpolated from the 128.
    centres = np.linspace(0, 1, 82)[1:-1], np.linspace(0, 1, 130)[1:-1]
    blend = np.stack([np.interp(*centres, band) for band in np.eye(128)])
    weights["model.encoder.conv1.weight"] = np.einsum("obk,nb->onk", weights["model.encoder.conv1.weight"], blend)
    places = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(weights)}
    for shard in set(places.values()):
        names = [name for name in weights if places[name] == shard]
        save_file({name: weights[name].astype(ml_dtypes.bfloat16, order="C") for name in names}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "tokenizer.json").unlink()
    edit(folder / "config.json", num_mel_bins=128)
    assert "capital of France" in Recogniser.load(str(folder), "en", threads=1).transcribe(say(QUESTION))
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(StartupError, match="has no model-00002"):
        Recogniser.load(str(folder), "en", threads=1)


def test_a_model_for_english_only(original, folder, say):
    """The .en models lack the multilingual vocabulary's last, empty token, so their special tokens are one lower."""
    weights, empty = load_file(original / "model.safetensors"), 50256
    weights["model.decoder.embed_tokens.weight"] = np.delete(weights["model.decoder.embed_tokens.weight"], empty, 0)
    save_file(weights, folder / "model.safetensors")
    ids = json.loads((folder / "vocab.json").read_bytes()) | json.loads((folder / "added_tokens.json").read_bytes())
    (folder / "vocab.json").write_text(json.dumps({t: i - (i > empty) for t, i in ids.items() if i != empty}))
    for name in ("tokenizer.json", "added_tokens.json", "generation_config.json"):
        (folder / name).unlink()
    edit(folder / "config.json", vocab_size=51864, begin_suppress_tokens=[220, empty], suppress_tokens=[])
    recogniser = Recogniser.load(str(folder), "auto", threads=1)
    whisper = recogniser._whisper._model
    assert not whisper.is_multilingual
    recogniser._whisper._model = Mock(wraps=whisper, n_mels=whisper.n_mels)

    def generate(encoded, prompts, **options):
        """These weights are still multilingual, and need the two tokens that an .en model must not be given."""
        assert prompts == [["<|startoftranscript|>", "<|notimestamps|>"]]
        prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
        return whisper.generate(encoded, [prompt], **options)

    recogniser._whisper._model.generate = generate
    assert "capital of France" in recogniser.transcribe(say(QUESTION))
    with pytest.raises(StartupError, match=r"Choose from: auto, en\."):
        Recogniser.load(str(folder), "de", threads=1)


def test_what_is_not_a_whole_whisper_is_refused(folder):
    def refused(reason):
        with pytest.raises(StartupError, match=reason):
            Recogniser.load(str(folder), "en", threads=1)

    refused("has no model.safetensors")
    (folder / "model.safetensors").write_bytes(b"half a file")
    refused("damaged")
    save_file({"other": np.zeros(1)}, folder / "model.safetensors")
    refused("lack 'encoder")
    edit(folder / "config.json", model_type="llama")
    refused("not a Whisper model.*llama")


def test_converting_and_running_import_neither_torch_nor_transformers(original, tmp_path):
    program = f"""
import sys, soxr
from duplex_model.cascade.tts.synthesis import Synthesiser
from duplex_model.speech.activity import VoiceActivity
from duplex_model.speech.recognition import Recogniser
voice = Synthesiser.load("en_US-john-medium", 1)
voice._voice.config.noise_scale = voice._voice.config.noise_w_scale = 0
speech = soxr.resample(voice.speak({QUESTION!r}), 24000, 16000)
VoiceActivity.load().stream()(speech[:512])
assert "France" in Recogniser.load({str(original)!r}, "en", 1).transcribe(speech)
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"DUPLEX_CACHE": str(tmp_path)})


def test_the_stand_in_detects_the_language_as_the_real_one_does_and_finds_no_words():
    recogniser = RandomRecogniser.make(1)
    assert list(recogniser.languages) == ["en", "zh"]
    assert recogniser.transcribe(np.sin(np.arange(8000, dtype=np.float32))) == "(0.5 s of speech)"
