import json
import shutil
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import soundfile
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from duplex_model.errors import BadInputError, StartupError
from duplex_model.speech import turn_predictor
from duplex_model.speech.activity import VoiceActivity
from duplex_model.speech.turn_model import load_turn_model
from duplex_model.speech.turn_predictor import SERVED_FILE, WEIGHTS_FILE
from duplex_train.cli import app
from duplex_train.turns import calls, labels, report, run, stored, training
from duplex_train.turns.predictor import export
from duplex_train.turns.training import Trainer
from tests.paths import SMART_TURN, TINY
from tests.train.turns.made import (
    RATE,
    conversation,
    perturbed,
    predictor_on,
    write_audio,
    write_video,
)


def invoke(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu"], catch_exceptions=False)


def train(folder, out, model, *flags):
    return invoke("turns", folder, "--out", out, "--model", model, "--epochs", 2, "--smart-turn", "none", *flags)


@pytest.fixture(scope="module")
def trained(whisper, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    for seed in range(4):
        write_audio(folder / f"{seed}.wav", conversation(seed, turns=1 + seed % 2))
    shutil.copy(folder / "0.wav", folder / "copy.wav")
    write_audio(folder / "copy.flac", soundfile.read(folder / "1.wav", dtype="int16")[0])
    stereo = conversation(0)
    write_audio(folder / "mono.wav", stereo[:, 0])
    write_audio(folder / "twice.wav", stereo[:, [0, 0]])
    write_audio(folder / "alone.wav", stereo * [1, 0])
    (folder / "empty.wav").touch()
    (folder / "<b>notes.txt").write_text("Not a call.")
    (folder / ".DS_Store").touch()
    result = train(folder, folder / "out", whisper, "--smart-turn", SMART_TURN)
    assert result.exit_code == 0
    return folder, folder / "out", result.output


def test_the_report_holds_out_whole_calls_and_names_each_unusable_file(trained):
    folder, out, printed = trained
    saved, page = json.loads((out / "report.json").read_text()), (out / "report.html").read_text()
    causes = {
        "<b>notes.txt": "cannot be read as audio or video",
        "alone.wav": "has no speech from the other side",
        "copy.flac": "is a copy of",
        "copy.wav": "is a copy of",
        "empty.wav": "is empty",
        "mono.wav": "is mono",
        "twice.wav": "has the same audio on both channels",
    }
    for reason, (name, cause) in zip(saved["unused"], causes.items(), strict=True):
        assert f"{name}' {cause}" in reason
        assert reason in printed
    assert [len(each["calls"]) for each in saved["splits"].values()] == [2, 1, 1]
    assert sorted(x for each in saved["splits"].values() for x in each["calls"]) == [
        f"{folder}/{i}.wav" for i in range(4)
    ]
    assert (saved["format"], saved["verdict"]) == (1, "too_little_data")
    assert saved["ends"] == saved["pauses"] == saved["splits"]["held_out"]["decisions"] / 2
    assert list(saved["curves"]) == ["Timer", "Smart Turn", "Trained"]
    assert sum(saved["layer_weights"].values()) == pytest.approx(1)
    assert saved["summary"] in page
    assert saved["summary"] in printed
    assert "&lt;b&gt;notes.txt" in page


def test_the_served_model_gives_the_offline_scores_without_torch(trained, tmp_path):
    folder, out = trained[0], tmp_path
    predictor = perturbed(stored.load(trained[1], None, "cpu"))  # so brief a training gives nearly equal scores
    stored.save(predictor, out)
    export(predictor, predictor.backbone, out / SERVED_FILE)
    lines = [json.loads(line) for line in invoke("turns-predict", out, folder / "1.wav").stdout.splitlines()]
    call = calls.read(folder / "1.wav", video=False)
    steps, scores = [each for each in lines if each["type"] == "step"], [x["score"] for x in lines if "score" in x]
    assert [each["t"] for each in steps] == pytest.approx(0.2 * np.arange(1, len(call.other) * 5 // RATE + 1))
    assert [len(steps[0][name]) for name in labels.TARGETS] == [10] * 3
    clips = [call.caller.samples[each.start : each.end] for each in labels.label(call, VoiceActivity.load()).decisions]
    np.savez(tmp_path / "clips.npz", *clips)
    script = """
import sys, numpy
from duplex_model.speech.turn_model import load_turn_model
model = load_turn_model(sys.argv[1])
print([model.probability(clip) for clip in numpy.load(sys.argv[2]).values()])
assert not {"torch", "transformers", "peft", "duplex_train"} & set(sys.modules)
"""
    served = json.loads(subprocess.check_output([sys.executable, "-c", script, out, tmp_path / "clips.npz"]))
    assert served == pytest.approx(scores, abs=1e-5)
    assert np.ptp(scores) > 1e-3


def test_an_interrupted_run_resumes_to_the_same_predictor(trained, whisper, tmp_path, monkeypatch):
    folder, out, _ = trained
    shutil.copytree(out / "cache", tmp_path / "cache", ignore=shutil.ignore_patterns("checkpoint.*"))
    first, second, *_ = sorted(tmp_path.glob("cache/*/manifest.json"))
    first.unlink()
    second.with_name("000002.safetensors").write_bytes(b"")
    some = [folder / f"{index}.wav" for index in (3, 2, 1)]
    step = Trainer.step

    def interrupted(self, batch):
        if self.done == 1:
            raise KeyboardInterrupt
        step(self, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", interrupted)
        patch.setattr(training, "_SAVE_EVERY_S", -1)
        stopped = train(folder / "0.wav", tmp_path, whisper, *some)
    assert stopped.exit_code == 130
    assert stopped.output.count("already cached") == 2
    assert "000002.safetensors is damaged" in stopped.output
    assert "Resuming at step 1 of" in train(folder / "0.wav", tmp_path, whisper, *some).output
    torch.testing.assert_close(load_file(tmp_path / WEIGHTS_FILE), load_file(out / WEIGHTS_FILE), atol=0, rtol=0)


@pytest.mark.parametrize(
    "change", [(calls, "_without_echo", lambda caller, other: caller / 2), (labels, "_ABANDONED_S", 0.5)]
)
def test_a_new_echo_canceller_or_new_labels_reuse_no_cache_and_no_training(
    trained, whisper, tmp_path, monkeypatch, change
):
    train(trained[0] / "0.wav", tmp_path, whisper)
    monkeypatch.setattr(*change)
    printed = train(trained[0] / "0.wav", tmp_path, whisper).output
    assert "already cached" not in printed
    assert "Training from the start" in printed
    assert json.loads((tmp_path / "report.json").read_text())["served_difference"] < 1e-4


def test_the_held_out_calls_do_not_change_the_predictor(trained, whisper, tmp_path, monkeypatch):
    folder, out, _ = trained
    shutil.copytree(out / "cache", tmp_path / "cache", ignore=shutil.ignore_patterns("checkpoint.*"))
    split = run.split
    monkeypatch.setattr(run, "split", lambda usable: split(usable) | {"held_out": []})
    train(folder / "0.wav", tmp_path, whisper, *(folder / f"{index}.wav" for index in (1, 2, 3)))
    torch.testing.assert_close(load_file(tmp_path / WEIGHTS_FILE), load_file(out / WEIGHTS_FILE), atol=0, rtol=0)


def test_calls_that_expire_during_a_run_are_still_reported(trained, whisper, tmp_path, monkeypatch):
    folder, out, _ = trained
    shutil.copytree(out / "cache", tmp_path / "cache")
    some, read = [shutil.copy(folder / f"{index}.wav", tmp_path) for index in range(4)], calls.read
    monkeypatch.setattr(calls, "read", lambda path, video: (read(path, video=video), path.unlink())[0])
    train(some[0], tmp_path, whisper, *some[1:], "--smart-turn", SMART_TURN)
    ours, first = (json.loads((each / "report.json").read_text()) for each in (tmp_path, out))
    assert [ours[key] for key in ("curves", "served_difference")] == [first["curves"], first["served_difference"]]


def test_a_run_that_fails_or_is_refused_leaves_the_last_result(trained, whisper, minicpmo, tmp_path, monkeypatch):
    def results():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}

    shutil.copytree(trained[1], tmp_path, dirs_exist_ok=True)
    before = results()
    with pytest.raises(StartupError, match="holds a predictor for serving"):
        train(trained[0] / "0.wav", tmp_path, minicpmo, "--backbone", "minicpmo")
    monkeypatch.setattr(report, "html", Mock(side_effect=OSError(28, "No space left on device")))
    with pytest.raises(StartupError, match="No space left"):
        train(trained[0] / "0.wav", tmp_path, whisper)
    assert results() == before


def test_a_run_removes_the_caches_of_other_calls_and_nothing_else(trained, whisper, tmp_path):
    shutil.copytree(trained[1] / "cache", tmp_path / "cache")
    foreign = [tmp_path / "cache" / (32 * digit) / name for digit, name in (("a", "mine.txt"), ("b", "manifest.json"))]
    for path in foreign:
        path.parent.mkdir()
        path.touch()
    train(trained[0] / "0.wav", tmp_path, whisper)
    assert [path.parent.stat().st_mode & 0o777 for path in tmp_path.glob("cache/*/000000.safetensors")] == [0o700]
    assert all(path.exists() for path in foreign)


def test_a_backbones_fingerprint_is_the_same_in_a_full_clone(model, tmp_path):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    for name in ("modeling_minicpmo.py", "generation_config.json"):
        (tmp_path / name).write_text("{}")
    assert predictor_on(tmp_path).backbone.fingerprint == predictor_on(model).backbone.fingerprint


def test_minicpmo_trains_on_a_video_that_changes_between_runs_and_predicts_offline(minicpmo, tmp_path):
    path, out = tmp_path / "call.mkv", tmp_path / "out"
    for shade in (0, 200):
        write_video(path, conversation(0), [shade] * 10)
        result = train(path, out, minicpmo, "--backbone", "minicpmo", "--epochs", 1)
        assert "Training from the start" in result.output
        assert "already cached" not in result.output
    assert len(list(out.glob("cache/*/manifest.json"))) == 1
    assert json.loads((out / "report.json").read_text())["auc"] is None
    lines = invoke("turns-predict", out, path).stdout.splitlines()
    assert [json.loads(line)["type"] for line in lines] == ["step"] * 28 + ["silence"] * 2
    with pytest.raises(StartupError, match="Only a predictor trained on Whisper can be served"):
        load_turn_model(str(out))
    with pytest.raises(StartupError, match="trained on other weights"):
        stored.load(out, str(TINY), "cpu")


def test_a_newer_format_is_refused(trained, tmp_path):
    graph = onnx.load(trained[1] / SERVED_FILE)
    onnx.helper.set_model_props(graph, {turn_predictor.FORMAT_KEY: "2"})
    onnx.save(graph, tmp_path / SERVED_FILE)
    save_file(load_file(trained[1] / WEIGHTS_FILE), tmp_path / WEIGHTS_FILE, {turn_predictor.FORMAT_KEY: "2"})
    for load in (lambda: load_turn_model(str(tmp_path)), lambda: stored.load(tmp_path, None, "cpu")):
        with pytest.raises(StartupError, match="has format 2, and this version reads format 1"):
            load()


def test_a_run_that_cannot_start_says_why(trained, whisper, tmp_path):
    folder = trained[0]
    for given_calls, out, model, cause in [
        (folder / "absent.wav", tmp_path, whisper, "There is no file or folder"),
        (folder / "mono.wav", tmp_path, whisper, "None of these is a call"),
        (folder, folder, whisper, "give --out another folder"),
        (folder, tmp_path, TINY, "is not a Whisper model"),
        (folder, folder / "0.wav", whisper, "0.wav/cache cannot be used"),
    ]:
        with pytest.raises((BadInputError, StartupError), match=cause):
            train(given_calls, out, model)
    with pytest.raises(StartupError, match="is not Smart Turn"):
        train(folder, tmp_path, whisper, "--smart-turn", trained[1])
    with FileLock(tmp_path / "cache/lock"), pytest.raises(StartupError, match="Another run"):
        train(folder, tmp_path, whisper)


def test_the_report_does_without_a_smart_turn_that_cannot_be_had(trained, minicpmo, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "DEFAULT_TURN_MODEL", str(tmp_path / "absent.onnx"))
    some = [trained[0] / "0.wav", trained[0] / "2.wav"]
    invoke("turns", *some, "--out", tmp_path, "--backbone", "minicpmo", "--model", minicpmo, "--epochs", 1)
    saved = json.loads((tmp_path / "report.json").read_text())
    assert (list(saved["curves"]), saved["smart_turn_auc"]) == (["Timer", "Trained"], None)
    assert "Smart Turn is left out" in (tmp_path / "report.html").read_text()


def test_the_speed_command_measures_audio_and_video(minicpmo):
    lines = invoke("turns-speed", "--model", minicpmo, "--seconds", 1, "--steps", 1).stdout.splitlines()
    audio, video = map(json.loads, lines)
    assert (audio["video"], video["video"]) == (False, True)
    assert video["cache_mib_per_minute"] > 5 * audio["cache_mib_per_minute"] > 0
    assert min(audio["cosine"], video["cosine"]) >= 0.999
