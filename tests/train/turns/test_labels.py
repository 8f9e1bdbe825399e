import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st

from duplex_model.speech.activity import VoiceActivity
from duplex_server.recording.reader import Recording
from duplex_train.turns import calls, labels
from tests.paths import DATA
from tests.train.turns.made import (
    RATE,
    conversation,
    write_audio,
)


def test_a_pause_and_an_end_are_found_200_ms_into_their_silences_at_any_rate(tmp_path):
    stereo, found = conversation(0), []
    for name, rate in (("plain.wav", RATE), ("a call.flac", 44_100)):
        call = calls.read(write_audio(tmp_path / name, soxr.resample(stereo, RATE, rate), rate), video=True)
        found.append(labels.label(call, VoiceActivity.load()))
    for each in found:
        pause, end = each.decisions
        assert (pause.pause_ms, end.pause_ms) == (pytest.approx(600, abs=130), None)
        assert [pause.end / RATE, end.end / RATE] == pytest.approx([span[1] + 0.192 for span in each.caller])
        assert pause.start == end.start < RATE / 2
        assert np.ravel(each.other) == pytest.approx([3.63, 5.12], abs=0.13)


@pytest.mark.parametrize(
    ("other", "resumed_s", "pause_ms"),
    [
        ([], 4.5, [2500]),
        ([], 5.5, [None]),
        ([(2.8, 4.0)], 3.6, [1600]),  # the assistant cut in, and the caller went on
        ([(2.8, 4.0)], 4.2, [None]),
        ([(0.5, 6.0)], 7.0, []),  # a backchannel
        ([(0.5, 2.1), (2.25, 6.0)], 7.0, []),  # and one during which the reply takes a breath
        ([(0.1, 0.9), (1.3, 2.1), (2.9, 6.0)], 7.0, []),
        ([(0.1, 0.9), (2.3, 6.0)], 7.0, [None]),  # a quick answer to a question
        ([(0.5, 1.5), (2.6, 6.0)], 7.0, [None]),  # an interruption, which is answered
    ],
)
def test_a_silence_is_an_end_only_if_the_caller_does_not_go_on(other, resumed_s, pause_ms):
    found = labels.from_activity(8, [(1, 2), (resumed_s, 7.5)], other, {0: (0, 1), 1: (2, 3)})
    assert [each.pause_ms for each in found.decisions] == pause_ms  # the call ends too soon to judge the last


@given(st.lists(st.integers(1, 4000), max_size=12), st.lists(st.integers(1, 4000), max_size=12), st.floats(0, 30))
def test_targets_are_the_activity_at_each_horizon_and_unknown_after_the_call(caller_ms, other_ms, now_s):
    edges = [np.cumsum(each) / 1000 for each in (caller_ms, other_ms)]
    caller, other = (list(zip(each[::2], each[1::2], strict=False)) for each in edges)
    seconds = max([0, *edges[0], *edges[1]]) + 0.5
    (targets,) = labels.from_activity(seconds, caller, other, {}).targets(np.array([now_s]))
    for horizon, (speaks, answers, over) in enumerate(targets.T, 1):
        if (at_s := now_s + 0.2 * horizon) >= seconds:
            assert np.isnan([speaks, answers, over]).all()
        else:
            assert [speaks, answers] == [any(a <= at_s < b for a, b in side) for side in (caller, other)]
            assert not (speaks and over)


def test_echo_of_the_other_side_is_not_the_caller_speaking(tmp_path):
    stereo = conversation(0, turns=3)
    stereo[:, 0] += 0.3 * np.roll(stereo[:, 1], RATE // 8)
    found = labels.label(calls.read(write_audio(tmp_path / "call.wav", stereo), video=False), VoiceActivity.load())
    assert [each.pause_ms is None for each in found.decisions] == [False, True] * 3
    assert len(found.caller) == 6


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_recording_of_either_format_gives_the_callers_own_samples_and_frames(name, monkeypatch):
    monkeypatch.setattr(calls, "_without_echo", lambda caller, other: caller)
    recording = Recording(path := DATA / "recordings" / name)
    call, heard = calls.read(path, video=True), recording.samples(recording.of("audio")[0])
    assert np.array_equal(call.caller.samples[: len(heard) // 2], heard[: len(heard) // 2])
    assert call.caller.piece(0).frame == recording.attachment(recording.of("frames")[0]["images"][0])
    assert call.other.any()
    assert calls.find([path / "caller.wav", path.parent], DATA / "out").count(path) == 1
