import subprocess

import numpy as np
import pytest
import soundfile

from duplex_server.cli import commands
from duplex_server.engine.client import EngineProcess
from tests.server.clips import grey, tone, write_clip
from tests.server.fakes import PROGRAM, FakeEngine
from tests.serving import ROOT, environment


def talk(*arguments):
    command = [*PROGRAM, "talk", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True, timeout=60)


@pytest.fixture
def recording(tmp_path):
    """Audio in seconds 1, 2 and 6, at a level that tells them apart."""
    levels = [0, 0.4, 0.8, 0, 0, 0, 1.2]
    soundfile.write(tmp_path / "ask.wav", np.concatenate([x * tone(1, 16_000) for x in levels]), 16_000)
    return tmp_path / "ask.wav"


def test_replies_are_placed_after_their_input_and_never_overlap(recording, tmp_path):
    result = talk(recording, "--out", tmp_path, "--tail", 1, "--set", "speech_s=1.5")
    assert result.returncode == 0, result.stderr
    assert result.stdout == "[00:02.0] unit 1 unit 2\n[00:07.0] unit 6\n"
    assert (tmp_path / "ask-call.txt").read_text() == result.stdout

    audio, rate = soundfile.read(tmp_path / "ask-call.wav")
    caller, assistant = np.abs(audio).reshape(-1, rate // 2, 2)[:, 200:-200].max(axis=1).T.round(1).tolist()
    assert rate == 24_000
    assert caller == [0, 0, 0.2, 0.2, 0.4, 0.4, 0, 0, 0, 0, 0, 0, 0.6, 0.6, 0, 0, 0]
    assert assistant == [0, 0, 0, 0, 0.2, 0.2, 0.2, 0.4, 0.4, 0.4, 0, 0, 0, 0, 0.6, 0.6, 0.6]


def test_a_turn_based_reply_is_placed_where_the_engine_began_it(recording, tmp_path):
    result = talk(recording, "--out", tmp_path, "--tail", 1, "--set", "paced=1")
    assert result.stdout == "[00:01.5] unit 1\n[00:02.5] unit 2\n[00:06.5] unit 6\n"
    assert result.stderr.count("Heard: sound") == 3


def test_a_video_sends_a_frame_with_each_second(tmp_path):
    video = write_clip(tmp_path / "a.mp4", "mp4", codec="aac", samples=tone(2.5, 48_000), pictures=[grey(9)] * 8)
    result = talk(video, "--out", tmp_path / "new/run.1", "--tail", 0)
    assert result.stdout == "[00:01.0] unit 0 seen unit 1 seen unit 2\n"
    assert "cut off" in result.stderr
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["run.1.txt", "run.1.wav"]


def test_the_engine_gets_the_mode_and_a_long_voice_cut_with_a_warning(recording, tmp_path, monkeypatch, capsys):
    async def start(factory):
        return engine

    engine, voice = FakeEngine(), tmp_path / "voice.wav"
    monkeypatch.setattr(EngineProcess, "start", start)
    soundfile.write(voice, tone(11, 16_000), 16_000)
    arguments = ["talk", str(recording), "--out", str(tmp_path), "--tail", "0", "--voice", str(voice), "--half-duplex"]
    commands.app(arguments, standalone_mode=False)
    options = engine.conversations[0].options
    assert (options.half_duplex, len(options.voice)) == (True, 160_000)
    assert capsys.readouterr().err.count("Warning: Only the first 10 s") == 1


def test_mistakes_are_named_before_the_model_loads(recording, tmp_path):
    soundfile.write(tmp_path / "silent.wav", np.zeros(32_000), 16_000)
    soundfile.write(tmp_path / "short.wav", tone(0.5, 16_000), 16_000)
    for arguments, cause in [
        ([recording, "--voice", tmp_path / "silent.wav"], "The voice clip is silent."),
        ([recording, "--voice", tmp_path / "short.wav"], "lasts 0.50 s; it needs at least 1 s."),
        ([tmp_path / "absent.wav"], "absent.wav' cannot be read: No such file"),
        ([recording, "--voice", __file__], "test_talk.py' cannot be read as audio"),
        ([recording, "--out", tmp_path / "ask"], "would overwrite"),
        ([recording, "--out", recording / "x"], "Cannot make the folder"),
        ([recording, "--set", "seed"], "NAME=VALUE"),
    ]:
        result = talk(*arguments, "--model", "refused")
        assert result.returncode != 0
        assert cause in result.stderr
        assert "Traceback" not in result.stderr
