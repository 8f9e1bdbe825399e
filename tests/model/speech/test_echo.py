import numpy as np
import pytest

from duplex_model.resources import ASSETS
from duplex_model.speech.echo import AFTER_SAMPLES, EchoCanceller
from duplex_model.speech.media import read_audio

VOICE = np.tile(read_audio(ASSETS / "default_voice.wav") / 2, 2)
NOISE = np.random.default_rng(0).normal(0, 10 ** (-45 / 20), len(VOICE)).astype(np.float32)


def cancel(microphone):
    canceller, played = EchoCanceller(float(microphone[:640].mean())), np.pad(VOICE, (0, AFTER_SAMPLES + 640))
    starts = range(0, len(VOICE) - 640, 640)
    pieces = [canceller.process(microphone[at:][:640], played[at:][: 640 + AFTER_SAMPLES]) for at in starts]
    return canceller, np.concatenate(pieces)


@pytest.mark.parametrize("offset", [0, 0.2])
def test_a_noisy_room_without_an_echo_is_only_delayed_and_needs_no_canceller(offset):
    canceller, output = cancel(NOISE + offset)
    assert canceller.ruled_out
    assert np.array_equal(output[288:], NOISE[: len(output) - 288] + offset)


@pytest.mark.parametrize(("delay", "offset"), [(800, 0), (6400, 0), (800, -0.3)])
def test_an_echo_in_that_room_is_removed_down_to_its_noise(delay, offset):
    canceller, output = cancel(NOISE + offset + 0.3 * np.pad(VOICE, (delay, 0))[: len(VOICE)])
    assert not canceller.ruled_out
    assert output[16_000:].std() < NOISE.std()
    assert output[16_000:].mean() == pytest.approx(offset, abs=0.001)


@pytest.mark.parametrize("onset", range(0, 32_000, 4000))
def test_a_caller_whose_first_syllable_sounds_like_one_of_the_replys_keeps_the_rest(onset):
    """After a silence of the reply, such a syllable is an echo for all that anyone can tell, until it has ended."""
    first = onset + np.flatnonzero(np.abs(VOICE[onset:]) > 0.05)[0]
    words = read_audio(ASSETS / "check_question.wav")
    words = words[np.flatnonzero(np.abs(words) > 0.02)[0] :][:24_000] / 4
    microphone = np.concatenate([np.zeros(first + 8000, np.float32), VOICE[first:][:3200], words])
    _, output = cancel(np.pad(microphone, (0, len(VOICE) - len(microphone))))
    assert output[len(microphone) - 16_000 : len(microphone)].std() > 0.9 * words[-16_000:].std()
