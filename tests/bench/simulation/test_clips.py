"""From a file to the messages of a call."""

import json
import sys
from base64 import b64decode

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from duplex_bench.errors import BenchError
from duplex_bench.simulation.clips import Clip, EncodedClip, read_clip
from duplex_bench.simulation.plan import Plan
from tests.bench.peer import samples_of

NOISE = np.random.default_rng(0).uniform(-0.9, 0.9, (40_000, 2)).astype(np.float32)


@pytest.fixture
def without_pyav(monkeypatch):
    for name in {"av", *(name for name in sys.modules if name.startswith("av."))}:
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32"])
@pytest.mark.parametrize("channels", [1, 2])
def test_a_16_khz_pcm_wav_is_read_without_pyav(tmp_path, without_pyav, subtype, channels):
    soundfile.write(path := tmp_path / "a.wav", NOISE[:, :channels], 16_000, subtype)
    expected = soundfile.read(path, always_2d=True)[0].mean(axis=1)[:32_000]
    np.testing.assert_allclose(read_clip(path, max_seconds=2).samples, expected, atol=1e-7, rtol=0)


def test_another_rate_is_resampled(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", NOISE, 8000)
    assert len(read_clip(path, 60).samples) == 80_000


def test_a_missing_codec_library_is_named(tmp_path, without_pyav):
    soundfile.write(path := tmp_path / "a.wav", NOISE, 8000)
    with pytest.raises(BenchError, match=r"a\.wav.* need PyAV"):
        read_clip(path, 60)


def test_a_wav_cut_in_mid_sample_is_read_up_to_there(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", NOISE, 16_000)
    path.write_bytes(path.read_bytes()[:-3])
    assert len(read_clip(path, 60).samples) == len(NOISE) - 1


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "Is a directory"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_text("not sound at all"), "cannot be read as audio"),
        (lambda path: soundfile.write(path, NOISE[:0], 16_000), "empty sound track"),
    ],
)
def test_an_unusable_file_is_named(tmp_path, make, reason):
    make(path := tmp_path / "a.wav")
    with pytest.raises(BenchError, match=rf"a\.wav.*{reason}"):
        read_clip(path, 60)


@given(length=st.integers(1, 40_000), chunk_ms=st.integers(10, 1000))
def test_an_encoded_clip_loops_its_clip_exactly_and_gives_each_unit_the_one_frame_on_show(length, chunk_ms):
    samples, chunk = NOISE[:length, 0], chunk_ms * 16
    source = EncodedClip(Clip(samples, frames=(b"\x00", b"\x01")), chunk_ms)
    messages = [source.message(index) for index in range(-(-6 * 16_000 // chunk))]
    loop = np.pad(samples, (0, -length % chunk))
    sent = np.concatenate([samples_of(message) for message in messages])
    np.testing.assert_array_equal(sent, np.resize(loop, len(messages) * chunk))
    units = []
    for index, message in enumerate(messages):
        for frame in json.loads(message)["input"].get("video_frames", []):
            units.append(index * chunk // 16_000)
            assert b64decode(frame)[0] == min(index * chunk % len(loop) // 16_000, 1)
    assert units[:5] == [0, 1, 2, 3, 4]


def test_an_encoded_clip_without_video_sends_sound_alone():
    assert list(json.loads(EncodedClip(Clip(NOISE[:, 0]), 40).message(0))["input"]) == ["audio"]


def test_calls_start_all_over_the_second_at_phases_that_the_seed_fixes():
    def phases(calls, seed):
        return [Plan(calls, 1, 0, 40, seed).phase_s(call) for call in range(calls)]

    assert {int(10 * phase) for phase in phases(100, seed=0)} == set(range(10))
    assert phases(4, seed=0) == phases(100, seed=0)[:4]
    assert not set(phases(4, seed=0)) & set(phases(4, seed=1))


@pytest.mark.parametrize("start", ["midcall", "full"])
def test_fast_forwarding_does_not_move_a_calls_turns(start):
    def phases(**config):
        calls = map(Plan(20, 1, 0, 40, config=config, start=start).call_config, range(20))
        return [(call["seed"] + call["force_listen_count"]) % 10 for call in calls]

    assert (phases(), phases(seed=3)) == ([*range(10)] * 2, [3] * 20)


def test_each_call_has_its_own_seed_unless_one_is_given():
    assert Plan(9, 1, 0, 40, config={"top_k": 1}).call_config(7) == {"seed": 7, "top_k": 1}
    assert Plan(9, 1, 0, 40, config={"seed": 2}).call_config(7) == {"seed": 2}
