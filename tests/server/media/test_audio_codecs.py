import io

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from duplex_server.media.audio_codecs import A_LAW, MU_LAW, Resampler
from tests.server.clips import tone

LAWS = [(MU_LAW, "ULAW"), (A_LAW, "ALAW")]
RATES = [(24_000, 16_000), (8000, 16_000), (24_000, 8000)]


@pytest.mark.parametrize(
    ("law", "levels"),
    [
        (MU_LAW, {0xFF: 0, 0xFE: 8, 0x7E: -8, 0xEF: 132, 0x80: 32124, 0x00: -32124}),
        (A_LAW, {0xD5: 8, 0x55: -8, 0xC5: 264, 0xAA: 32256, 0x2A: -32256}),
    ],
)
def test_g711_has_the_standards_levels(law, levels):
    assert (law.decode(bytes(levels)) * 32768).tolist() == list(levels.values())
    assert law.encode(np.array(list(levels.values()), np.float32) / 32768) == bytes(levels)


@pytest.mark.parametrize(("law", "subtype"), LAWS)
def test_g711_agrees_with_libsndfile_on_every_code_and_sample(law, subtype):
    raw = {"format": "RAW", "subtype": subtype, "samplerate": 8000}
    codes, samples, file = bytes(range(256)), np.arange(-32767, 32768, dtype=np.int16), io.BytesIO()
    assert (law.decode(codes) * 32768 == soundfile.read(io.BytesIO(codes), channels=1, dtype="int16", **raw)[0]).all()
    soundfile.write(file, samples, **raw)
    assert law.encode(samples / np.float32(32768)) == file.getvalue()


@pytest.mark.parametrize(("from_rate", "to_rate"), RATES)
def test_a_tone_keeps_its_pitch_and_level_and_no_sample_is_held_back(from_rate, to_rate):
    result = Resampler(from_rate, to_rate).feed(tone(1, from_rate, 3000))
    spectrum = np.abs(np.fft.rfft(result[to_rate // 2 :])) * 4 / to_rate
    assert len(result) == to_rate
    assert spectrum[1500] == pytest.approx(0.5, abs=0.002)
    assert np.delete(spectrum, 1500).max() < 0.001


@pytest.mark.parametrize("to_rate", [8000, 16_000])
def test_a_tone_above_the_new_band_is_removed(to_rate):
    assert np.abs(Resampler(24_000, to_rate).feed(tone(1, 24_000, to_rate // 2 + 100))[100:]).max() < 0.001


@given(st.sampled_from(RATES), st.lists(st.integers(0, 600)))
def test_resampling_does_not_depend_on_where_the_audio_is_cut(rates, cuts):
    sound, resampler = np.random.default_rng(0).uniform(-1, 1, 600).astype(np.float32), Resampler(*rates)
    pieces = np.concatenate([resampler.feed(piece) for piece in np.split(sound, sorted(cuts))])
    np.testing.assert_allclose(pieces, Resampler(*rates).feed(sound), atol=1e-6)
    assert np.abs(pieces).max() <= 1
