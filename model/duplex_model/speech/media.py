"""Reads audio and video frames from media files. The format is detected from the content, never from the name.

The codecs are imported on first use, because serving needs none of them.
"""

import io
import math
import os
import wave
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.errors import BadInputError

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

Source = str | os.PathLike[str] | bytes

MAX_SECONDS = 3 * 3600
MAX_PIXELS = 64_000_000
_JPEG_QUALITY = 90
_OVERRUN_S = 2  # read past a limit, to see that there is more


def read_audio(
    source: Source, rate: int = INPUT_RATE, *, max_seconds: float = MAX_SECONDS, cut: bool = False
) -> Samples:
    """The first audio track of a file, or of a file's bytes, as mono at `rate`.

    One over `max_seconds` is refused, or with `cut` read only that far.
    """
    if (plain := _read_plain_wav(source, rate, max_seconds)) is not None:
        return plain
    with open_container(source) as container:
        if not container.streams.audio:
            raise BadInputError(f"{_name(source)} has no sound track.")
        pieces = list(resample_blocks(first_seconds(max_seconds + _OVERRUN_S, _mono_blocks(container)), rate))
    length, most = sum(map(len, pieces)), int(max_seconds * rate)
    if not length:
        raise BadInputError(f"{_name(source)} has an empty sound track.")
    if length > most and not cut:
        raise too_long_error(source, max_seconds)
    return np.concatenate(pieces)[:most].clip(-1, 1)


def has_sound(source: Source) -> bool:
    with open_container(source) as container:
        return bool(container.streams.audio)


def read_frames(source: Source, *, max_seconds: float = MAX_SECONDS, max_side: int | None = None) -> list[bytes]:
    """An upright JPEG of what shows at the start of each second. Empty if the file has no video."""
    if _read_plain_wav(source, INPUT_RATE, max_seconds) is not None:
        return []
    from av.stream import Disposition

    with open_container(source) as container:
        videos = [s for s in container.streams.video if not s.disposition & Disposition.attached_pic]
        if not videos:
            return []
        if (codec := videos[0].codec_context) is None:
            raise BadInputError(f"{_name(source)} has video of an unknown kind.")
        if codec.width * codec.height > MAX_PIXELS:
            raise BadInputError(f"{_name(source)} has frames over the limit of {MAX_PIXELS // 10**6} million pixels.")
        codec.options["max_pixels"] = str(MAX_PIXELS)  # a stream may change its size
        videos[0].thread_type, codec.thread_count = "AUTO", 2  # each holds frames of its own
        images: list[bytes] = []
        showing: VideoFrame | None = None
        origin_s, seconds = audio_start_s(container), 0.0
        for frame in container.decode(videos[0]):
            if frame.pts is None:  # a bare stream has no clock but its frame rate
                time_s = seconds + 1 / float(videos[0].guessed_rate or 25) if showing else 0.0
            else:
                origin_s = frame.time if origin_s is None else origin_s
                time_s = frame.time - origin_s
            seconds = time_s
            if seconds > max_seconds:
                raise too_long_error(source, max_seconds)
            repeat_frame(images, showing or frame, max_side, until_s=seconds - 1e-3)
            showing = frame
        if showing is not None:
            repeat_frame(images, showing, max_side, until_s=max(seconds, 0) + 1e-3)
        return images


def _read_plain_wav(source: Source, rate: int, max_seconds: float) -> Samples | None:
    """Integer PCM at `rate` needs no codec. None for any other file, and for any that has a fault to report."""
    try:
        with wave.open(io.BytesIO(source) if isinstance(source, bytes) else os.fspath(source)) as wav:
            width, channels = wav.getsampwidth(), wav.getnchannels()
            if wav.getframerate() != rate or width > 4 or wav.getnframes() > max_seconds * rate:
                return None
            data = wav.readframes(wav.getnframes())
    except (wave.Error, EOFError, OSError, RuntimeError):  # the last is for a chunk that overruns the file
        return None
    values = len(data) // (width * channels) * channels
    widened = np.zeros((values, 4), np.uint8)
    widened[:, 4 - width :] = np.frombuffer(data, np.uint8, values * width).reshape(-1, width)
    if width == 1:
        widened[:, 3] ^= 0x80  # 8-bit wav alone is unsigned
    mono: Samples = (widened.view("<i4").reshape(-1, channels).mean(axis=1) / 2**31).astype(np.float32)
    return mono if values else None


@contextmanager
def open_container(source: Source) -> Iterator["InputContainer"]:
    import av

    try:
        with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
            if not file.read(1):
                raise BadInputError(f"{_name(source)} is empty.")
            file.seek(0)
            # FFmpeg would take a hint from the file's name, and a playlist would make it open other files.
            nameless = SimpleNamespace(read=file.read, seek=file.seek, tell=file.tell)
            options = {"protocol_whitelist": "none"}
            with av.open(nameless, "r", container_options=options, metadata_errors="ignore") as container:
                yield container
    except av.FFmpegError as error:
        raise BadInputError(f"{_name(source)} cannot be read as audio or video: {error.strerror}.") from error
    except OSError as error:
        raise BadInputError(f"{_name(source)} cannot be read: {error.strerror or error}.") from error


def _mono_blocks(container: "InputContainer") -> Iterator[tuple[Samples, int]]:
    """Yields samples with their rate. Joined recordings change rate and channels in mid-stream."""
    import av

    shape = None
    for frame in container.decode(audio=0):
        if shape != (frame_shape := (frame.format.name, frame.layout.name, frame.sample_rate)):
            shape, to_float = frame_shape, av.AudioResampler(format="flt")
        for block in to_float.resample(frame):
            channels = block.to_ndarray().reshape(block.samples, -1)
            finite = np.nan_to_num(channels, nan=0.0, posinf=0.0, neginf=0.0)
            yield finite.mean(axis=1, dtype=np.float32), block.sample_rate


def first_seconds(seconds: float, blocks: Iterator[tuple[Samples, int]]) -> Iterator[tuple[Samples, int]]:
    """Limits the length before resampling, which would turn one block that claims 1 Hz into hours of audio."""
    for samples, rate in blocks:
        yield samples[: math.ceil(seconds * rate)], rate
        if (seconds := seconds - len(samples) / rate) <= 0:
            return


def resample_blocks(blocks: Iterator[tuple[Samples, int]], rate: int) -> Iterator[Samples]:
    import soxr

    for block_rate, run in groupby(blocks, key=lambda block: block[1]):
        if block_rate == rate:
            yield from (samples for samples, _ in run)
            continue
        stream = soxr.ResampleStream(block_rate, rate, 1, dtype="float32")
        yield from (stream.resample_chunk(samples) for samples, _ in run)
        yield stream.resample_chunk(np.zeros(0, np.float32), last=True)


def audio_start_s(container: "InputContainer") -> float | None:
    for stream in container.streams.audio[:1]:
        if stream.start_time is not None and stream.time_base is not None:
            return float(stream.start_time * stream.time_base)
    return None


def repeat_frame(images: list[bytes], frame: "VideoFrame", max_side: int | None, until_s: float) -> None:
    """Gives `frame` to every second that begins before `until_s` and has no image yet."""
    if len(images) >= until_s:
        return
    jpeg = io.BytesIO()
    picture = Image.fromarray(frame.to_ndarray(format="rgb24"))
    if max_side:
        picture.thumbnail((max_side, max_side))
    picture.rotate(frame.rotation, expand=True).save(jpeg, "JPEG", quality=_JPEG_QUALITY)
    images += [jpeg.getvalue()] * int(np.ceil(until_s) - len(images))


def _name(source: Source) -> str:
    return "The clip" if isinstance(source, bytes) else repr(os.fspath(source))


def too_long_error(source: Source, seconds: float) -> BadInputError:
    limit = f"{seconds / 3600:g} hours" if seconds > 3600 else f"{seconds:g} s"
    return BadInputError(f"{_name(source)} is longer than the limit of {limit}.")
