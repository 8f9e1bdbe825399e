import numpy as np
import pytest

from duplex_bench.suites.turns.sounds import in_a_room, through_a_small_speaker
from duplex_model.resources import ASSETS
from duplex_model.speech import echo as echo_module
from duplex_model.speech.echo import AFTER_SAMPLES, EchoCanceller
from duplex_model.speech.media import read_audio

VOICE = np.tile(read_audio(ASSETS / "default_voice.wav") / 2, 2)
NOISE = np.random.default_rng(0).normal(0, 10 ** (-45 / 20), len(VOICE)).astype(np.float32)


def cancel(microphone, played=VOICE):
    canceller, played = EchoCanceller(float(microphone[:640].mean())), np.pad(played, (0, AFTER_SAMPLES + 640))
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


WORDS = read_audio(ASSETS / "check_question.wav")
LOUDSPEAKERS = {
    "flat": lambda voice: voice,
    "small": lambda voice: through_a_small_speaker(np.random.default_rng(0), voice, 16_000)[: len(voice)],
    "tiny": lambda voice: 3 * np.diff(in_a_room(np.random.default_rng(0), voice), prepend=0)[: len(voice)],
}


def echo_of(loudspeaker, delay=2400):
    return np.pad(0.3 * LOUDSPEAKERS[loudspeaker](VOICE), (delay, 0))[: len(VOICE)].astype(np.float32)


def decibels(samples, against):
    return 20 * np.log10(samples.std() / against.std() + 1e-9)


@pytest.mark.parametrize("loudspeaker", LOUDSPEAKERS)
def test_an_echo_is_removed_whatever_the_loudspeaker_does_to_its_bass(loudspeaker):
    echo = echo_of(loudspeaker)
    assert decibels(cancel(echo + NOISE / 6)[1][16_000:], echo) < -25


@pytest.mark.parametrize("loudspeaker", LOUDSPEAKERS)
def test_a_caller_as_loud_as_the_echo_is_kept_and_the_echo_under_them_is_not(loudspeaker):
    echo, during = echo_of(loudspeaker), slice(32_000, 32_000 + len(WORDS))
    words = WORDS * echo.std() / WORDS.std()
    microphone = echo + NOISE / 6
    microphone[during] += words
    assert decibels(cancel(microphone)[1][288:][during] - words, words) < -10


@pytest.mark.parametrize("jump", [37, -900, 2000])
def test_an_echo_stays_removed_when_its_delay_changes_in_a_pause(jump):
    played = np.concatenate([VOICE[:32_000], np.zeros(24_000, np.float32), VOICE[32_000:]])[: len(VOICE)]
    echo = np.pad(0.3 * played, (2400, 4000))
    echo = np.concatenate([echo[:48_000], echo[48_000 + jump :]])[: len(VOICE)]
    assert decibels(cancel(echo + NOISE / 6, played)[1][48_000:], echo) < -25


def test_a_loud_noise_does_not_undo_the_finding_of_an_echo():
    echo = echo_of("flat")
    first = np.flatnonzero(np.abs(echo) > 0.02)[0] + 4800
    microphone = echo + NOISE / 6
    microphone[first : first + 3200] += 0.7 * np.sin(np.arange(3200, dtype=np.float32) / 3)
    after = slice(first + 4000, first + 16_000)
    assert decibels(cancel(microphone)[1][after], echo[after]) < -12


def interrupted_replies(microphone):
    """Six replies of 1.5 s, each with 2 s of silence after it. Returns the canceller, and its output for the last."""
    canceller, played = EchoCanceller(0), np.pad(VOICE[8000:32_000], (0, 32_320 + AFTER_SAMPLES))
    microphone = microphone[:56_320] + NOISE[:56_320] / 6
    for _ in range(6):
        starts = range(0, len(microphone), 640)
        pieces = [canceller.process(microphone[at:][:640], played[at:][: 640 + AFTER_SAMPLES]) for at in starts]
    return canceller, np.concatenate(pieces)


def test_a_caller_who_talks_over_most_of_several_replies_is_not_taken_for_an_echo():
    words = np.pad(np.tile(WORDS[np.abs(WORDS) > 0.002], 4) / 2, (6400, 0))
    _, output = interrupted_replies(words)
    assert decibels(output[288:][6400:24_000] - words[6400:24_000], words[6400:24_000]) < -20


def test_a_sound_that_ends_with_each_reply_is_taken_for_an_echo_even_if_a_caller_follows_it():
    unmatched = np.tile(WORDS[np.abs(WORDS) > 0.002], 4)[:24_000] / 4
    canceller, _ = interrupted_replies(np.concatenate([np.pad(unmatched, (3200, 12_000)), unmatched]))
    assert not canceller.ruled_out


@pytest.mark.parametrize("delay", [0, 8452, 8456, 16_912, 19_200])
def test_the_search_has_no_gap_between_its_thirds(delay):
    assert cancel(0.3 * np.pad(NOISE * 30, (delay, 0))[: len(VOICE)], NOISE * 30)[0]._delay.samples == delay


def test_a_search_that_keeps_failing_slows_down_and_still_finds_an_echo_that_begins(monkeypatch):
    searches, correlation = [], echo_module._correlation
    monkeypatch.setattr(echo_module, "_correlation", lambda *both: searches.append(1) or correlation(*both))
    other = np.random.default_rng(1).normal(0, 0.03, len(VOICE)).astype(np.float32)
    cancel(other)
    assert 64 < len(searches) < 64 + (len(VOICE) // 640 - 64) / 3
    echo = echo_of("flat")
    output = cancel(np.concatenate([other[:64_000], (echo + NOISE / 6)[64_000:]]))[1]
    assert decibels(output[80_000:], echo) < -25


@pytest.mark.parametrize("loudspeaker", LOUDSPEAKERS)
def test_a_delay_that_jumps_in_mid_reply_is_followed_within_half_a_second(loudspeaker):
    microphone = np.concatenate([echo_of(loudspeaker)[:48_000], echo_of(loudspeaker, 4000)[48_000:]]) + NOISE / 6
    canceller, played = EchoCanceller(0), np.pad(VOICE, (0, AFTER_SAMPLES))
    for at in range(0, 56_000, 640):
        canceller.process(microphone[at:][:640], played[at:][: 640 + AFTER_SAMPLES])
    assert canceller._delay.samples == pytest.approx(4000, abs=40)
