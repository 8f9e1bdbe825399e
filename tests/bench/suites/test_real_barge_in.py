"""Barge-in on recordings: the real detector and canceller, with a scripted recogniser."""

import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest
import soxr

from duplex_bench.suites.turns.clips import RECORDED, recorded, with_recordings
from duplex_bench.suites.turns.phrases import Kind
from duplex_bench.suites.turns.real_barge_in import HEADINGS, Group, Trial, checks, rows, run_trials, summarise
from duplex_bench.suites.turns.recordings import Part, find
from duplex_bench.suites.turns.simulated_call import Condition
from duplex_model.engine import INPUT_RATE, OUTPUT_RATE
from duplex_model.resources import ASSETS
from duplex_model.speech.media import read_audio
from duplex_server.media.audio_codecs import encode_file
from tests.server.in_process import ScriptedRecogniser, audio_models

REPLY = soxr.resample(read_audio(ASSETS / "default_voice.wav") / 2, INPUT_RATE, OUTPUT_RATE)


def trials_of(recording, heard, seed=0):
    return list(run_trials(recording, [REPLY], audio_models(), ScriptedRecogniser(heard), seed))


@pytest.fixture
def recordings(tmp_path):
    """A question, and a beep that is too quiet for the level at which a synthetic clip is audible."""
    (tmp_path / "noises").mkdir()
    shutil.copy(ASSETS / "check_question.wav", tmp_path)
    beep = np.pad(0.005 * np.sin(np.arange(12_000, dtype=np.float32)), (12_000, 0))
    (tmp_path / "noises" / "beep.wav").write_bytes(encode_file(beep, "wav"))
    return sorted(find(tmp_path, Part.ALL), key=lambda each: each.name)


def test_in_each_condition_a_command_stops_the_reply_and_the_echo_alone_does_not(recordings):
    trials = [trial for each in recordings for trial in trials_of(each, "stop")]
    assert [(trial.ducked, trial.stopped) for trial in trials] == [(True, True)] * 4 + [(False, False)] * 4
    assert all(300 < trial.stopped_ms < 700 for trial in trials[:4])  # simulated
    result = summarise(trials)
    assert [check.met for check in checks(result)] == [True] * 8
    assert {len(row) for row in rows(result)} == {len(HEADINGS)}
    assert json.loads(json.dumps(asdict(result)))["summaries"][1]["condition"] == "8 kHz"


def test_speech_stops_the_reply_by_its_length_when_the_recogniser_fails(recordings):
    trials = trials_of(recordings[0], None)
    assert [trial.stopped and trial.stopped_ms > 1000 for trial in trials] == [True] * 4


def test_the_seed_picks_the_moment(recordings):
    first, again, other = (trials_of(recordings[0], "stop", seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(("group", "right_ms", "allowed"), [(Group.TURNS, 500, 5), (Group.NOISES, None, 3)])
def test_a_stop_before_the_clip_counts_against_either_target(group, right_ms, allowed):
    for early, met in ((allowed, True), (allowed + 1, False)):
        times_ms = [-100] * early + [right_ms] * (100 - early)
        result = summarise([Trial("a", group, Condition.ECHO, True, each) for each in times_ms])
        assert [check.met for check in checks(result)] == [met]


def test_live_trials_take_the_kinds_that_are_recorded_and_time_them_at_their_own_level(recordings):
    clip = with_recordings(recordings, lambda kind, number: kind)
    assert (clip(Kind.INTERRUPTION, 3).words, clip(Kind.NOISE, 0).voice) == ("check_question.wav", RECORDED)
    assert clip(Kind.COUGH, 0) is Kind.COUGH
    assert recorded(recordings[1]).seconds == pytest.approx(0.5, abs=0.01)
