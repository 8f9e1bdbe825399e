import json
import os
import re
import shutil
from itertools import pairwise

import numpy as np
import pytest
import soxr

from duplex_model.cascade.tts import synthesis
from duplex_model.cascade.tts.clauses import ClauseSplitter
from duplex_model.cascade.tts.synthesis import Synthesiser, trimmed
from duplex_model.engine import INPUT_RATE, OUTPUT_RATE
from duplex_model.errors import StartupError
from duplex_model.speech.recognition import Recogniser

MS = OUTPUT_RATE // 1000
VOICES = ["en_US-ljspeech-medium", "en_US-john-medium"]


@pytest.fixture(scope="module", params=VOICES)
def voice(request):
    return Synthesiser.load(request.param, threads=1)


@pytest.fixture(scope="module")
def hear():
    recogniser = Recogniser.load("openai/whisper-base", "en", threads=1)
    return lambda samples: recogniser.transcribe(soxr.resample(samples, OUTPUT_RATE, INPUT_RATE)).lower()


def test_joined_clauses_are_understood_to_the_last_word(voice, hear):
    clauses = ["**The ticket** 😀 costs $5,", " and the train goes", " to Paris"]
    heard = hear(np.concatenate([voice.speak(clause) for clause in clauses]))
    assert re.search(r"ticket costs? (\$5|(5|five) dollars).* train .* paris\W?$", heard)


@pytest.mark.parametrize("voice", VOICES[:1], indirect=True)
@pytest.mark.parametrize(
    "text",
    [
        "Call +14155550123.",
        "Your number is 4155550123.",
        "Your confirmation code is: 482913.",
        "It is order 5120-7734.",
    ],
)
def test_a_code_is_heard_digit_by_digit(voice, hear, text):
    splitter = ClauseSplitter()
    heard = hear(np.concatenate([voice.speak(clause) for clause in splitter.feed(text) + splitter.finish()]))
    assert re.findall(r"\d", heard) == re.findall(r"\d", text)
    assert not re.search(r"illion|thousand|\d,\d{3}\b| to ", heard)


def test_a_cue_word_in_the_clause_before_reaches_the_voice(voice):
    _, code = ClauseSplitter().feed("Your PIN is:\n1984\n")
    assert np.array_equal(voice.speak(code), voice.speak("1 9 8 4."))


def test_a_clause_starts_at_once_and_ends_with_the_pause_of_its_mark(voice):
    pauses = []
    for mark in ("", ",", ";", '."'):
        samples = voice.speak(f"All is well{mark}")
        assert samples.dtype == np.float32
        assert samples[0] == samples[-1] == 0
        assert np.argmax(np.abs(samples) > 0.01) < 80 * MS
        pauses.append(len(samples) - np.flatnonzero(samples)[-1])
    assert pauses[0] < 10 * MS
    assert all(longer > shorter + 50 * MS for shorter, longer in pairwise(pauses))


def test_every_voice_has_about_the_same_level(voice):
    samples = voice.speak("The weather in the mountains changes quickly")
    assert 0.04 < samples.std() < 0.12
    assert np.abs(samples).max() <= 1


def test_a_quiet_clause_stays_quiet_and_a_loud_one_in_range(voice, monkeypatch):
    def spoken_at(level):
        tone = level * np.sin(np.arange(5000) / 10)
        monkeypatch.setattr(voice._voice, "phoneme_ids_to_audio", lambda ids: tone)
        return np.abs(voice.speak("Hello")).max()

    assert spoken_at(0.1) == pytest.approx(10 * spoken_at(0.01), rel=0.01)
    assert 0.9 < spoken_at(2) <= 1


@pytest.mark.parametrize("text", ["", " \n", "...", "😀👍🏽", "**", '"', "---", "\0\ud800"])
def test_nothing_to_say_gives_no_audio(voice, text):
    assert voice.speak(text).shape == (0,)


def test_trimming_keeps_a_faint_last_consonant():
    tone = np.sin(np.arange(100 * MS, dtype=np.float32))
    kept = trimmed(np.concatenate([0 * tone, tone, 0 * tone, 0.01 * tone, 0 * tone, 0 * tone]))
    assert 300 * MS < len(kept) < 360 * MS
    assert np.abs(kept[-50 * MS :]).max() > 0.009
    assert not len(trimmed(0 * tone))


def test_a_voice_by_path_speaks_the_language_of_its_config(tmp_path):
    model = synthesis._voice_file(VOICES[0])
    config = json.loads(model.with_suffix(".onnx.json").read_bytes())
    (tmp_path / "own.onnx").symlink_to(model)
    (tmp_path / "own.onnx.json").write_text(json.dumps(config | {"language": {"code": "de_DE"}}))
    assert Synthesiser.load(str(tmp_path / "own.onnx"), threads=1).language == "de"


def test_unusable_voices_are_named(tmp_path, monkeypatch):
    def refused(voice, reason):
        with pytest.raises(StartupError, match=reason):
            Synthesiser.load(str(voice), threads=1)

    refused("alice", "not the name of a Piper voice")
    (tmp_path / "own.onnx").write_text("no model")
    refused(tmp_path / "own.onnx", r"no file .*own\.onnx\.json")
    (tmp_path / "own.onnx.json").write_text("{}")
    refused(tmp_path / "own.onnx", "Could not load the voice")
    monkeypatch.setenv("DUPLEX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(synthesis, "VOICES", str(tmp_path))
    refused("en_US-nobody-low", "has no voice en_US-nobody-low")


@pytest.mark.parametrize("harm", ["missing", "cut short"])
@pytest.mark.parametrize("suffix", [".onnx", ".onnx.json"])
def test_a_damaged_cache_names_the_folder_to_delete(tmp_path, monkeypatch, suffix, harm):
    cached = synthesis._voice_file(VOICES[0]).parent
    folder = shutil.copytree(cached, tmp_path / cached.name, copy_function=os.symlink)
    (path := folder / f"{VOICES[0]}{suffix}").unlink()
    if harm == "cut short":
        path.write_bytes((cached / path.name).read_bytes()[:1000])
    monkeypatch.setenv("DUPLEX_CACHE", str(tmp_path))
    with pytest.raises(StartupError) as refusal:
        Synthesiser.load(VOICES[0], threads=1)
    assert re.fullmatch(rf"Delete {folder} and .* delete .*/models--rhasspy--piper-voices\.", refusal.value.fix)
