import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_bench.simulation.clips import Clip, EncodedClip, read_clip
from duplex_model.resources import ASSETS


def clip_of(parts, level=0.5, noise=0.0):
    """`parts` are the lengths in samples of a pause, a sound, a pause and so on. Also returns where it is loud."""
    loud = np.repeat(np.arange(len(parts)) % 2 == 1, parts)
    hiss = np.random.default_rng(0).uniform(-noise, noise, len(loud))
    return Clip((level * (loud * (-1.0) ** np.arange(len(loud)) + hiss)).astype(np.float32)), loud


@given(
    parts=st.lists(st.tuples(st.integers(2000, 30_000), st.integers(1600, 12_000)), min_size=1, max_size=4),
    tail=st.integers(0, 20_000),
    level=st.sampled_from([0.03, 0.9]),
    noise=st.sampled_from([0, 0.03]),
    chunk_ms=st.sampled_from([10, 40, 330]),
)
def test_utterances_are_found_to_the_sample_in_what_a_call_sends(parts, tail, level, noise, chunk_ms):
    clip, loud = clip_of([*np.ravel(parts), tail], level, noise)
    sent = np.flatnonzero(np.resize(np.pad(loud, (0, -len(loud) % (16 * chunk_ms))), 60 * 16_000))
    expected = [(run[0], run[-1] + 1) for run in np.split(sent, np.flatnonzero(np.diff(sent) > 12_800) + 1)]
    found, call_samples = EncodedClip(clip, chunk_ms).utterances(20), 20 * 16_000
    assert [(start, min(end, call_samples)) for start, end in found] == [
        (start, min(end, call_samples)) for start, end in expected if start < call_samples
    ]


def test_speech_that_runs_over_the_end_of_the_clip_is_one_utterance():
    clip, _ = clip_of([0, 8000, 32_000, 8000])
    assert EncodedClip(clip, 40).utterances(5) == [(0, 8000), (40_000, 56_000)]


@pytest.mark.parametrize(("parts", "noise"), [([32_000], 0), ([32_000], 0.001), ([16_000, 300, 16_000], 0)])
def test_silence_hiss_and_a_click_are_not_utterances(parts, noise):
    assert EncodedClip(clip_of(parts, noise=noise)[0], 40).utterances(10) == []


def test_the_shipped_call_has_eight_questions_with_room_for_their_answers():
    found = EncodedClip(read_clip(ASSETS / "sample_call.wav", 120), 40).utterances(61)
    starts_s, ends_s = np.transpose(found) / 16_000
    assert starts_s == pytest.approx(0.55 + 7.5 * np.arange(9), abs=0.05)
    assert min(starts_s[1:] - ends_s[:-1]) > 5.2
