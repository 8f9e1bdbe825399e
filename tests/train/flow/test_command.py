import asyncio
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import numpy as np
import pytest
import soundfile
from filelock import FileLock
from safetensors.torch import load_file
from typer.testing import CliRunner

from duplex_model.errors import BadInputError, StartupError
from duplex_model.minicpmo import DuplexCapability, DuplexSettings, MiniCPMO, ModelOptions
from duplex_model.resources import ASSETS
from duplex_model.synthetic.script import NONSTOP_PROMPT, Scripted
from duplex_train.cli import app
from duplex_train.flow import corpus, evaluation
from duplex_train.flow.capture import Recorder
from duplex_train.flow.evaluation import MelError
from duplex_train.flow.report import MethodResult, Report
from duplex_train.flow.synthesis import Checkpoint


@pytest.fixture
def command(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_MAX_TURN_CODES", 20)
    monkeypatch.setattr(evaluation, "_ROUNDS", {"cpu": (0, 1)})

    def run(*flags):
        small = "--takes", 2, "--updates", 4, "--width", 16, "--flow-steps", 3
        arguments = "flow", "--model", folder, "--device", "cpu", "--out", tmp_path / "out", *small, *flags
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)

    return run


def clip(path, seconds, seed=0, level=0.3):
    soundfile.write(path, np.random.default_rng(seed).uniform(-level, level, int(16000 * seconds)), 16000)
    return path


def test_a_run_from_texts_reports_resumes_and_is_served(command, folder, tmp_path, monkeypatch):
    out, texts = tmp_path / "out", tmp_path / "texts.txt"
    texts.write_text("Hello.\nGoodbye.\nHello.\n")
    flags = "--texts", texts, "--voice", clip(tmp_path / "voice.wav", 1)
    assert f"--flow-predictor {out}" in command(*flags).stdout
    report = json.loads((out / "report.json").read_text())
    assert [report[key] for key in ("format", "training_turns", "held_out_turns", "replay_error")] == [1, 2, 1, 0]
    methods = report["methods"]
    assert [methods[name]["evaluations"] for name in ("full", "fewer_steps", "jump", "predictor")] == [3, 2, 2, 2]
    assert 0 == methods["full"]["held_out"]["mean"] < methods[report["winner"]]["held_out"]["mean"]
    assert methods["predictor"]["cache_bytes"] < methods["full"]["cache_bytes"]
    assert (out / "winner.safetensors").stat().st_size == (out / f"{report['winner']}.safetensors").stat().st_size
    codes = [len(load_file(path)["codes"]) for path in (out / "work" / "codes").iterdir()]
    assert (len(codes), max(codes)) == (3, 20)
    for name in methods:
        assert f'src="samples/{name}.wav"' in (out / "report.html").read_text()
        assert soundfile.info(out / "samples" / f"{name}.wav").frames in {960 * (3 + count) for count in codes}

    damaged = min((out / "work" / "captures").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"abcd")
    capture, captured = Recorder.capture, []
    with monkeypatch.context() as patch:
        patch.setattr(corpus, "MiniCPMO", None)  # the codes are kept, so the language model is not needed again
        patch.setattr(Recorder, "capture", lambda self, turn: captured.append(turn) or capture(self, turn))
        assert "Resuming after update 4 of 4" in command(*flags).stderr
    assert len(captured) == 2  # the damaged turn, and the replay
    again = json.loads((out / "report.json").read_text())
    assert again["methods"]["predictor"]["held_out"] == methods["predictor"]["held_out"]

    results = {path: path.read_bytes() for path in (*out.glob("*.*"), *out.glob("samples/*"))}
    with monkeypatch.context() as patch:
        patch.setattr(Report, "write", Mock(side_effect=KeyboardInterrupt))
        stopped = command(*flags, "--width", 8)
    assert (stopped.exit_code, stopped.stderr.splitlines()[-1]) == (130, "Interrupted. Run the same command to resume.")
    assert {path: path.read_bytes() for path in results} == results

    path = str(out / "predictor.safetensors")
    model = MiniCPMO.load(ModelOptions(str(folder), "cpu", max_calls=1, flow_steps=3, flow_predictor=path))
    assert (model.details["flow_predictor"], model.details["flow_evaluations"]) == ("predictor", 2)
    assert asyncio.run(first_second(model)).any()


async def first_second(model):
    steer = Scripted().units(model.vocabulary, 0, NONSTOP_PROMPT)
    with DuplexCapability(model, DuplexSettings(force_listen_count=0, seed=0), steer=steer) as call:
        await call.prepare("")
        await call.prefill(model.default_voice[:16000])
        return (await call.generate()).audio


def test_recordings_are_cut_into_turns_that_share_the_voices_and_hold_one_out(open_checkpoint, tmp_path, capsys):
    (clips := tmp_path / "clips").mkdir()
    clip(clips / "long.flac", 12.5, seed=1)
    shutil.copy(clip(clips / "short.wav", 1.2, seed=2), clips / "short again.wav")
    clip(clips / "\x1b[31msilent.wav", 2, level=0)
    (clips / "notes.txt").write_text("Not audio")
    (clips / "out" / "samples").mkdir(parents=True)
    clip(clips / "out" / "samples" / "jump.wav", 2, seed=3)  # from an earlier run
    sources = corpus.read_sources(SimpleNamespace(texts=None, audio=[clips], takes=2, out=clips / "out"))
    assert sorted(map(len, sources)) == [19200, 40000, 160000]
    skipped = capsys.readouterr().err
    assert "notes.txt" in skipped
    assert "?[31msilent.wav" in skipped

    voices = corpus.read_voices([clip(tmp_path / "a.wav", 1), clip(tmp_path / "b.wav", 11)], tmp_path)
    turns = corpus.build_corpus(open_checkpoint(), sources, voices, 2, tmp_path)
    (held_out,), (other,) = turns.held_out, turns.other_voice
    assert len({(len(turn.codes), len(turn.voice.codes)) for turn in turns.training}) == 4
    assert len({turn.seed for turn in turns.training}) == 4
    assert len(held_out.codes) not in {len(turn.codes) for turn in turns.training}
    assert len(other.voice.codes) not in {len(turn.voice.codes) for turn in turns.training}
    same = corpus.read_voices([ASSETS / "check_question.wav"], tmp_path)
    assert corpus.build_corpus(open_checkpoint(), sources, same, 1, tmp_path).other_voice == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_texts_read_the_same_however_they_were_saved(tmp_path, encoding):
    (path := tmp_path / "texts.txt").write_bytes(" Café? \r\n\r\n你好。\r\n".encode(encoding))
    assert corpus.read_texts(path) == ["Café?", "你好。"]


def test_texts_that_give_no_speech_are_refused_again_from_their_stored_codes(open_checkpoint, tmp_path, monkeypatch):
    async def silent(*_):
        return np.array((), np.int64)

    monkeypatch.setattr(corpus, "MiniCPMO", SimpleNamespace(load=lambda _: "a model"))
    for read_aloud in (silent, None):
        monkeypatch.setattr(corpus, "_read_aloud", read_aloud)
        with pytest.raises(BadInputError, match="gave no speech"):
            corpus.build_corpus(open_checkpoint(), ["a", "b"], [open_checkpoint().default_voice], 1, tmp_path)


def test_codes_are_made_again_after_a_fine_tune_in_place(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MiniCPMO", SimpleNamespace(load=lambda _: "a model"))
    checkpoint = Checkpoint(ModelOptions(str(shutil.copytree(folder, tmp_path / "model")), "cpu"))

    def first_code(read):
        monkeypatch.setattr(corpus, "_read_aloud", AsyncMock(return_value=np.array([read])))
        return corpus.build_corpus(checkpoint, ["a", "b"], [checkpoint.default_voice], 1, tmp_path).training[0].codes[0]

    assert [first_code(1), first_code(2)] == [1, 1]
    min(checkpoint.folder.glob("model*.safetensors")).touch()
    assert first_code(3) == 3


def test_the_built_in_texts_are_the_default(tmp_path):
    assert len(corpus.read_sources(SimpleNamespace(texts=None, audio=(), takes=4, out=tmp_path))) == 80


def test_bad_input_is_named_before_anything_is_written(command, tmp_path):
    (one := tmp_path / "one.txt").write_text("Hello.\nHello.\n")
    (latin := tmp_path / "latin.txt").write_bytes("Café".encode("latin-1"))
    (many := tmp_path / "many.txt").write_text("\n".join(map(str, range(101))))
    (empty := tmp_path / "empty").mkdir()
    for flags, message in [
        (("--evaluations", 3), "less than --flow-steps"),
        (("--texts", tmp_path / "missing.txt"), "missing.txt cannot be read"),
        (("--texts", one), "It takes two"),
        (("--texts", latin), "latin.txt is not text in UTF-8"),
        (("--texts", many, "--takes", 100), "at most 100 lines"),
        (("--audio", tmp_path / "missing.wav"), "missing.wav"),
        (("--audio", clip(tmp_path / "silent.wav", 2, level=0)), "silent.wav is silent"),
        (("--voice", clip(tmp_path / "short.wav", 0.5)), "short.wav: The voice clip lasts 0.50 s"),
        (("--voice", empty), "no usable voice clip"),
        (("--model", empty), "has no file .*config.json"),
        (("--out", one), "one.txt/work/codes cannot be used: Not a directory"),
    ]:
        with pytest.raises((BadInputError, StartupError), match=message):
            command(*flags)
    assert not (tmp_path / "out").exists()


def test_a_folder_in_use_or_without_room_is_refused(command, tmp_path, monkeypatch):
    flags = "--audio", clip(tmp_path / "a.wav", 1), "--audio", clip(tmp_path / "b.wav", 1, seed=1)
    with FileLock(tmp_path / "out" / "work" / "lock"), pytest.raises(StartupError, match="Another run is using"):
        command(*flags)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(StartupError, match="The captures need"):
        command(*flags)


def report(held_out, other_voice=(3, 2, 1), **changes):
    """The errors are those of fewer steps, the jump and the predictor. None is speech that was not finite."""
    errors = zip(("full", "fewer_steps", "jump", "predictor"), (0, *held_out), (0, *other_voice), strict=True)
    methods = {
        name: MethodResult(2, *(None if e is None else MelError(e, e) for e in pair), 1, 2, 0.5, 3, 0)
        for name, *pair in errors
    }
    usual = Report("<b>", "", False, "a GPU", "float16", 2, 1, 1, 9, 900, 1, 9, 0, None, methods, [0.5, 0.4])
    return replace(usual, **changes)


@pytest.mark.parametrize(
    ("result", "winner", "warning"),
    [
        (report((3, 2, 1)), "predictor", None),
        (report((1, 2, 1)), "fewer_steps", "no better than a free method"),
        (report((3, 2, None)), "jump", "no better than a free method"),
        (report((3, 2, 1), (3, 2, 4)), "predictor", "Add voices"),
        (report((3, 2, 1), (None,) * 3, training_seconds=60), "predictor", "60 s of speech"),
        (report((3, 2, 1), random_weights=True), "predictor", "nothing about quality"),
    ],
)
def test_the_report_names_the_winner_and_its_doubts(tmp_path, result, winner, warning):
    result.write(tmp_path)
    written, page = json.loads((tmp_path / "report.json").read_text()), (tmp_path / "report.html").read_text()
    assert written["winner"] == winner
    assert [warning in note and note in page for note in written["notes"][:-1]] == ([True] if warning else [])
    assert "<b>" not in page
