import io
import struct

import numpy as np
import pytest
import soundfile
from PIL import Image

from duplex_model.errors import BadInputError
from duplex_model.speech import media
from duplex_model.speech.media import read_audio, read_frames
from tests.paths import VECTORS
from tests.server.clips import grey, tone, write_clip


def pixels(jpeg):
    image = Image.open(io.BytesIO(jpeg))
    assert image.format == "JPEG"
    return np.asarray(image.convert("L"))


def test_a_wav_at_the_wanted_rate_is_read_exactly():
    path = VECTORS / "inputs/speech.wav"
    expected, _ = soundfile.read(path, dtype="float32")
    assert np.array_equal(read_audio(path), expected)
    assert np.array_equal(read_audio(path.read_bytes()), expected)


@pytest.mark.parametrize(
    ("rate", "subtype", "channels"),
    [(8_000, "PCM_U8", 1), (44_100, "PCM_16", 2), (48_000, "PCM_24", 8), (96_000, "FLOAT", 2)],
)
def test_any_wav_becomes_the_same_mono_signal(tmp_path, rate, subtype, channels):
    soundfile.write(tmp_path / "a.wav", np.tile(tone(1, rate)[:, None], channels), rate, subtype)
    samples = read_audio(tmp_path / "a.wav")
    assert samples.dtype == np.float32
    assert len(samples) == 16_000
    assert np.abs(samples - tone(1, 16_000))[200:-200].max() < 0.02


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp3", "libmp3lame"), ("mp4", "aac"), ("ogg", "libopus"), ("webm", "libopus"), ("flac", "flac")],
)
def test_compressed_audio_is_detected_by_content(tmp_path, container, codec):
    path = write_clip(tmp_path / "wrong.jpg", container, codec=codec, samples=tone(1, 48_000))
    samples = read_audio(path)
    assert len(samples) == pytest.approx(16_000, abs=400)
    assert np.abs(np.fft.rfft(samples, 16_000)).argmax() == 440
    assert read_frames(path) == []


def test_joined_recordings_may_change_rate(tmp_path):
    parts = [
        write_clip(tmp_path / str(rate), "adts", codec="aac", samples=tone(1, rate), rate=rate).read_bytes()
        for rate in (48_000, 24_000)
    ]
    samples = read_audio(b"".join(parts))
    assert len(samples) == pytest.approx(32_000, abs=2_000)
    assert np.abs(np.fft.rfft(samples[-12_000:], 16_000)).argmax() == 440


def test_samples_are_finite_and_in_range(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.array([np.nan, np.inf, 3, -3, 0.5]), 16_000, "FLOAT")
    assert read_audio(tmp_path / "a.wav").tolist() == [0, 0, 1, -1, 0.5]


def test_a_video_gives_the_frame_at_the_start_of_each_second(tmp_path):
    pictures = [grey(20 * index) for index in range(10)]
    path = write_clip(tmp_path / "a", "mp4", codec="aac", samples=tone(2.5, 48_000), pictures=pictures)
    assert [pixels(jpeg).mean() for jpeg in read_frames(path)] == pytest.approx([0, 80, 160], abs=4)


def test_a_video_filmed_sideways_comes_out_upright(tmp_path):
    picture = grey(0)
    picture[:, 32:] = 255  # the right half, which a quarter turn anticlockwise puts on top
    (jpeg,) = read_frames(write_clip(tmp_path / "a", "mp4", pictures=[picture], rotation=90))
    upright = pixels(jpeg)
    assert upright.shape == (64, 48)
    assert upright[:28].min() > 200 > 50 > upright[36:].max()


def test_cover_art_is_not_video(tmp_path):
    art = b"\0image/png\0\3\0" + (VECTORS / "inputs/small.png").read_bytes()
    frame = b"APIC" + struct.pack(">IH", len(art), 0) + art
    tag = b"ID3\3\0\0" + bytes(len(frame) >> shift & 0x7F for shift in (21, 14, 7, 0)) + frame
    song = write_clip(tmp_path / "a", "mp3", codec="libmp3lame", samples=tone(1, 48_000)).read_bytes()
    with media.open_container(tag + song) as container:
        assert container.streams.video
    assert read_frames(tag + song) == []


def test_unusable_files_are_refused_with_the_cause(tmp_path):
    soundfile.write(tmp_path / "hollow.wav", np.zeros(0), 16_000)
    for source, cause in [
        (tmp_path / "absent.wav", "absent.wav.*No such file"),
        (tmp_path, "Is a directory"),
        (b"", "is empty"),
        (b"just some words " * 50, "cannot be read as audio or video"),
        (tmp_path / "hollow.wav", "empty sound track"),
        (write_clip(tmp_path / "mute", "mp4", pictures=[grey(0)]), "no sound track"),
    ]:
        with pytest.raises(BadInputError, match=cause):
            read_audio(source)


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("other.wav", tone(1, 16_000), 16_000)
    with pytest.raises(BadInputError):
        read_audio(b"ffconcat version 1.0\nfile other.wav\n")


def test_length_is_bounded(tmp_path):
    path = write_clip(tmp_path / "a", "mp4", codec="aac", samples=tone(2, 48_000), pictures=[grey(0)] * 8)
    for read in (read_audio, read_frames):
        with pytest.raises(BadInputError, match="longer than the limit of 1 s"):
            read(path, max_seconds=1)
    assert np.array_equal(read_audio(path, max_seconds=1, cut=True), read_audio(path)[:16_000])
