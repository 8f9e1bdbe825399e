"""Speech on a microphone's DC offset is heard as it is without one."""

import numpy as np
import pytest

from duplex_model.minicpmo.processing.mel import MelStream, clip_mel
from duplex_model.speech.activity import VoiceActivity, whole_frames
from duplex_model.speech.media import read_audio
from duplex_model.speech.offset import without_offset
from tests.paths import DATA

RECORDED = read_audio(DATA / "questions" / "dc.flac")
QUIET = RECORDED - RECORDED.mean()
SECONDS = np.arange(len(QUIET), dtype=np.float32) / 16_000
OFFSETS = {"recorded": RECORDED.mean(), "negative": -0.7, "drifting": 0.1 * SECONDS - 0.4}


@pytest.mark.parametrize("offset", OFFSETS)
def test_the_detector_finds_the_same_speech(offset):
    model = VoiceActivity.load()
    plain, shifted = (
        np.array(list(map(model.stream(), whole_frames(QUIET[:0], audio)[0]))) > 0.5
        for audio in (QUIET, QUIET + np.float32(OFFSETS[offset]))
    )
    assert plain.sum() > 50
    assert np.array_equal(plain, shifted)


@pytest.mark.parametrize("offset", OFFSETS)
def test_the_offset_is_removed(offset):
    error = without_offset(QUIET + np.float32(OFFSETS[offset])) - QUIET
    assert error[800:-1600].std() < QUIET.std() / 30


def test_audio_without_one_is_untouched():
    loud = (QUIET * 60).clip(-1, 1)
    assert without_offset(loud) is loud


def test_minicpmo_gets_the_same_mel_frames():
    second = QUIET[np.abs(QUIET).argmax() - 2000 :][:16_000]
    for mel in (lambda audio: clip_mel(audio, 80), lambda audio: MelStream(80).advance(audio)[1]):
        assert np.abs(mel(second + np.float32(0.2)) - mel(second)).mean() < 0.01
