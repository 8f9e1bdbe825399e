from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from duplex_model.errors import StartupError
from duplex_model.speech import activity
from duplex_model.speech.activity import FRAME_SAMPLES, VoiceActivity, speech_probabilities


@pytest.fixture(scope="module")
def model():
    return VoiceActivity.load()


def frames(samples):
    return samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)


def test_speech_is_found_where_it_is(model, say):
    speech = frames(say("What is the capital of France?"))
    silence = np.zeros((30, FRAME_SAMPLES), np.float32)
    heard = np.array(list(map(model.stream(), [*silence, *speech, *silence]))) > 0.5
    assert not heard[:30].any()
    assert heard[34 : 30 + len(speech) - 15].mean() > 0.9
    assert not heard[-25:].any()


def test_it_gives_what_the_packages_own_onnx_model_does(model, say, noise):
    session = onnxruntime.InferenceSession(Path(find_spec("silero_vad").origin).parent / "data" / "silero_vad.onnx")
    audio = frames(np.concatenate([np.zeros(2000, np.float32), say("What is the capital of France?"), noise[:16_000]]))
    state, context, expected = np.zeros((2, 1, 128), np.float32), np.zeros(64, np.float32), []
    for frame in audio:
        window, context, at = np.concatenate([context, frame]), frame[-64:], np.arange(576)
        level = (window - np.polyval(np.polyfit(at, window, 1), at)).astype(np.float32)
        probability, state = session.run(None, {"input": level[None], "state": state, "sr": np.array(16_000)})
        expected.append(probability.item())
    assert min(expected) < 0.1 < 0.9 < max(expected)
    np.testing.assert_allclose(list(map(model.stream(), audio)), expected, atol=1e-4)


def test_frames_in_batches_give_the_same_also_through_a_silence(model, say):
    speech = say("What is the capital of France?")
    audio, detector = list(frames(np.concatenate([speech, np.zeros(8000, np.float32), speech]))), model.stream()
    cuts = np.random.default_rng(0).integers(0, 7, len(audio)).cumsum()
    batched = [each for start, end in pairwise([0, *cuts]) for each in speech_probabilities(detector, audio[start:end])]
    np.testing.assert_allclose(batched, list(map(model.stream(), audio)), atol=1e-4)


def test_noise_is_not_speech(model, noise):
    assert max(map(model.stream(), frames(noise))) < 0.5


def test_each_call_has_its_own_memory(model, say):
    speech = frames(say("What is the capital of France?"))
    alone = list(map(model.stream(), speech))
    first, second = model.stream(), model.stream()
    assert [(first(frame), second(frame[::-1]))[0] for frame in speech] == alone
    assert [model.stream()(frame) for frame in speech] != alone


def test_a_frame_of_another_size_is_refused(model):
    with pytest.raises(ValueError, match="512 samples"):
        model.stream()(np.zeros(1, np.float32))


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr(activity, "find_spec", lambda name: None)
    with pytest.raises(StartupError, match="silero-vad"):
        VoiceActivity.load()
