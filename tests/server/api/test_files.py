"""Audio, image and video files in common formats, and malicious ones."""

import io
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image

from duplex_model.engine import CallOptions
from duplex_model.messages import Picture
from duplex_model.speech.media import read_audio
from duplex_server.cli import talk
from tests.model.test_jpeg import progressive
from tests.paths import DATA
from tests.server.api.api import audio_part, file_part, refusal, spoken
from tests.server.api.recordings import recordings, wav
from tests.server.clips import grey, tone, write_clip
from tests.server.fakes import FakeEngine

pytestmark = pytest.mark.asyncio(loop_scope="module")

PHOTO = Image.fromarray(
    np.kron(np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8), np.ones((16, 16, 1), "B"))
)


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


async def parts_for(api, *content):
    await api.create(list(content))
    return api.engine.chats[-1].messages[0].parts


async def seen(api, data):
    (picture,) = await parts_for(api, file_part(data))
    image = Image.open(io.BytesIO(picture.data), formats=("JPEG", "PNG"))
    assert ExifTags.Base.Orientation not in image.getexif()
    return np.asarray(image).astype(int)


async def test_every_format_reaches_the_engine_as_the_clean_file_does(api, tmp_path, monkeypatch):
    clean = read_audio(DATA / "questions/italy.flac")

    async def start(_):
        api.engine.free_calls = 1
        return api.engine

    monkeypatch.setattr(talk.EngineProcess, "start", start)
    for path in recordings(clean, tmp_path):
        (in_chat,) = await parts_for(api, audio_part(path.read_bytes()))
        assert (await api.add_voice(path.stem, path.read_bytes())).status_code == 201
        await api.create(**spoken(voice=path.stem))
        await talk.talk(None, path, CallOptions(), voice=path, out=str(tmp_path), tail_s=0, turn_model=None)
        call = api.engine.conversations[-1]
        in_call = np.concatenate([item.samples for item in call.received[:-1]])
        for samples in (in_chat, api.engine.chats[-1].voice, call.options.voice, in_call):
            assert 0 <= len(samples) - len(clean) + 1 < (16_000 if samples is in_call else 400), path.name
            error = samples[: len(clean) - 1] - clean[:-1]
            assert (error**2).sum() < 0.05 * (clean**2).sum(), path.name  # 8 kHz loses the most: its top octave


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
async def test_a_photo_turned_by_exif_equals_the_upright_one(api, kind):
    exact = {"quality": 100, "subsampling": 0, "lossless": True}
    upright = await seen(api, saved(PHOTO, kind, **exact))
    assert np.abs(upright - np.asarray(PHOTO)).max() <= (2 if kind == "JPEG" else 0)
    for orientation, degrees in [(3, 180), (6, 90), (8, 270)]:
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        assert np.array_equal(
            await seen(api, saved(PHOTO.rotate(degrees, expand=True), kind, exif=exif, **exact)), upright
        )


async def test_other_pictures_look_as_they_do_on_a_screen(api):
    assert np.array_equal(await seen(api, saved(PHOTO, "GIF")), np.asarray(PHOTO))
    assert (await seen(api, saved(Image.new("RGBA", (8, 8)), "PNG")) == 255).all()
    assert (await seen(api, saved(Image.new("I;16", (8, 8), 0x8000), "PNG")) == 128).all()
    assert (await seen(api, saved(Image.new("RGB", (4096, 64)), "JPEG"))).shape == (32, 2048, 3)


async def test_a_video_gives_each_second_a_frame_and_its_audio(api, tmp_path):
    pictures = [grey(0)] * 8
    clip = write_clip(tmp_path / "a", "mov", codec="pcm_s16le", samples=tone(2, 48_000), pictures=pictures)
    parts = await parts_for(api, file_part(clip.read_bytes(), "video_url"))
    assert [part.max_slices if isinstance(part, Picture) else len(part) for part in parts] == [1, 16_000] * 2
    mute = write_clip(tmp_path / "b", "mp4", pictures=pictures)
    assert [type(part) for part in await parts_for(api, file_part(mute.read_bytes(), "video_url"))] == [Picture] * 2


async def test_unusable_files_are_refused_with_the_cause(api, tmp_path):
    png = saved(PHOTO, "PNG")

    def claiming(side):
        header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
        return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]

    long_video = write_clip(tmp_path / "a", "mp4", pictures=[grey(0)] * 302, fps=1).read_bytes()
    for parts, cause in [
        ([{"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{api.port}/icon.png"}}], "fetches no URL"),
        ([{"type": "image_url", "image_url": "data:image/png,abc"}], "data:TYPE;base64,DATA"),
        ([{"type": "input_audio", "input_audio": {"data": "é"}}], "base64"),
        ([{"type": "file"}], "one of text"),
        ([file_part(b"<svg/>")], "not a JPEG, PNG, WebP or GIF"),
        ([file_part(png[:-60])], "damaged"),
        ([file_part(claiming(9000))], "64 million pixels"),
        ([file_part(claiming(90_000))], "64 million pixels"),
        ([audio_part(b"just some words " * 50)], "cannot be read as audio"),
        ([audio_part(wav(np.zeros(10**5), rate=1))], "limit of 300 s"),
        ([audio_part(wav(np.zeros(16_000), rate=100))] * 2, "300 s in all"),
        ([file_part(wav(np.zeros(100)), "video_url")], "no video track"),
        ([file_part(long_video, "video_url")], "limit of 300 s"),
    ]:
        error = refusal(await api.post(parts), 400)
        assert cause in error["message"]
        assert error["param"].startswith(f"messages[0].content[{len(parts) - 1}]")
    assert "limit of 64 files" in refusal(await api.post([file_part(png)] * 65), 400)["message"]
    api.engine.info = replace(FakeEngine().info, vision=False)
    assert "does not see" in refusal(await api.post([file_part(png)]), 400)["message"]
    assert not api.engine.chats


async def test_the_largest_pictures_are_read_within_the_memory_limit_or_refused_by_it(api):
    assert (await seen(api, saved(Image.new("RGBA", (8000, 8000)), "PNG", compress_level=1))).shape == (2048, 2048, 3)
    large = saved(Image.new("RGB", (8000, 8000)), "WEBP", lossless=True, method=0, quality=0)
    assert "limit of 512 MiB" in refusal(await api.post([file_part(large)]), 400)["message"]
    assert "limit of 32 scans" in refusal(await api.post([file_part(progressive(5000))]), 400)["message"]
