"""Finds and reads calls: our recordings, and stereo audio or video files with the caller on the left."""

import hashlib
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import soxr

from duplex_model.engine import INPUT_RATE, OUTPUT_RATE, Samples
from duplex_model.errors import BadInputError
from duplex_model.speech import echo, media
from duplex_model.speech.turn_predictor import BLOCK_SAMPLES, whole_blocks
from duplex_server.recording import export, layout
from duplex_server.recording.reader import Recording

if TYPE_CHECKING:
    from av import VideoFrame

PHASES = 5
STEP_SAMPLES = BLOCK_SAMPLES // PHASES
STEP_S = STEP_SAMPLES / INPUT_RATE

_ECHO_SAMPLES = STEP_SAMPLES // 5  # divides a step, so that the canceller never reads past one
_FRAME_SIDE = 640
_FRAME_STEPS = 10  # after which a recorded camera counts as off

Frames = Sequence[bytes | None]  # for each step, the latest image from before its time


class Piece(NamedTuple):
    """All that a tower is given for a step: its block up to the step's time."""

    block: int
    samples: Samples
    frame: bytes | None


@dataclass(frozen=True)
class Stream:
    """The caller's side. Step 0 ends at 0.2 s."""

    samples: Samples
    frames: Frames = ()

    @property
    def blocks(self) -> int:
        return -(-len(self.samples) // BLOCK_SAMPLES)

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.samples.tobytes())

    def piece(self, step: int) -> Piece:
        block, phase = divmod(step, PHASES)
        samples = self.samples[block * BLOCK_SAMPLES : (step + 1) * STEP_SAMPLES]
        return Piece(block, np.pad(samples, (0, (phase + 1) * STEP_SAMPLES - len(samples))), self._frame(step))

    def clip(self, start: int, end: int) -> "Stream":
        """Samples [start, end) as a served predictor cuts them into blocks."""
        samples, steps = whole_blocks(self.samples[start:end]), end // STEP_SAMPLES
        return Stream(samples, [self._frame(step) for step in range(steps - len(samples) // STEP_SAMPLES, steps)])

    def _frame(self, step: int) -> bytes | None:
        return self.frames[step] if 0 <= step < len(self.frames) else None


class Call(NamedTuple):
    caller: Stream
    other: Samples  # of the same length
    problems: Sequence[str] = ()


def find(paths: Sequence[Path], out: Path) -> list[Path]:
    """Files and recordings' folders. Other folders are searched, apart from `out` and what is hidden."""
    found: dict[Path, Path] = {}
    seen = {out.resolve()}

    def visit(path: Path) -> None:
        if path.name in (layout.EVENTS, *layout.MEDIA) and (path.parent / layout.EVENTS).is_file():
            path = path.parent
        if not path.is_dir() or (path / layout.EVENTS).is_file():
            found.setdefault(path.resolve(), path)
        elif path.resolve() not in seen:
            seen.add(path.resolve())
            for child in sorted(path.glob("[!.]*")):
                visit(child)

    for path in paths:
        if not path.exists():
            raise BadInputError(f"There is no file or folder '{path}'.")
        if path.resolve() == out.resolve():
            raise BadInputError(f"'{path}' holds the calls, so give --out another folder.")
        visit(path)
    return list(found.values())


def digest(files: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:32]


def identify(path: Path) -> str:
    """By content, so a call may be moved or renamed."""
    if not (path.is_dir() or path.is_file()):
        raise BadInputError(f"'{path}' is not a regular file.")
    try:
        names = (layout.EVENTS, *layout.MEDIA)
        return digest([path / name for name in names if (path / name).is_file()] if path.is_dir() else [path])
    except OSError as error:
        raise BadInputError(f"'{path}' cannot be read: {error.strerror}.") from error


def read(path: Path, *, video: bool) -> Call:
    """Raises `BadInputError`, which names the file."""
    (caller, other), frames, problems = _read_recording(path, video) if path.is_dir() else _read_file(path, video)
    if not (caller.any() or other.any()):
        raise BadInputError(f"'{path}' is silent.")
    if np.array_equal(caller, other):
        raise BadInputError(f"'{path}' has the same audio on both channels. Each side needs its own.")
    length = max(len(caller), len(other))
    caller, other = (np.pad(side, (0, length - len(side))) for side in (caller, other))
    return Call(Stream(_without_echo(caller, other), frames), other, problems)


def _without_echo(caller: Samples, other: Samples) -> Samples:
    """A server's turn model hears the canceller's output, and a recording has its input.

    The canceller reads the loudspeaker ahead of the microphone. So that side is delayed, and it reads no future.
    """
    canceller, size = echo.EchoCanceller(0.0), _ECHO_SAMPLES
    near, far = np.pad(caller, (0, size)), np.pad(other, (echo.AFTER_SAMPLES, size))
    for at in range(0, len(caller), size):
        near[at : at + size] = canceller.process(near[at : at + size], far[at : at + size + echo.AFTER_SAMPLES])
    return near[: len(caller)]


class _Timeline(export.Timeline):
    def sides(self) -> list[Samples]:
        """As `stereo`, but the caller's samples are the very ones that the server heard."""
        placed = zip(self._caller, self._ends_s + self._delays_s, strict=True)
        caller = export.mixed_track(
            [(round(end * INPUT_RATE) - len(each.samples), each.samples) for each, end in placed]
        )
        return [caller, soxr.resample(export.mixed_track(self._speech), OUTPUT_RATE, INPUT_RATE)]


def _read_recording(path: Path, video: bool) -> tuple[list[Samples], Frames, Sequence[str]]:
    recording = Recording(path)
    if not recording.of("audio"):
        raise BadInputError(f"'{path}' has no audio from the caller.")
    if (seconds := max(entry["t"] for entry in recording.entries)) > media.MAX_SECONDS:
        raise media.too_long_error(path, media.MAX_SECONDS)
    frames: list[bytes | None] = [None] * (int(seconds / STEP_S) + _FRAME_STEPS)
    for entry in recording.of("frames") if video else ():
        first = int(entry["t"] / STEP_S)
        for span in entry["images"][-1:]:
            frames[first : first + _FRAME_STEPS] = [recording.attachment(span)] * _FRAME_STEPS
    return _Timeline(recording).sides(), frames, recording.problems


def _read_file(path: Path, video: bool) -> tuple[list[Samples], Frames, Sequence[str]]:
    sides = [
        list(media.resample_blocks(media.first_seconds(media.MAX_SECONDS + 2, _channel(path, i)), INPUT_RATE))
        for i in (0, 1)
    ]
    if not (length := sum(map(len, sides[0]))):
        raise BadInputError(f"'{path}' has an empty sound track.")
    if length > media.MAX_SECONDS * INPUT_RATE:
        raise media.too_long_error(path, media.MAX_SECONDS)
    frames = _video(path, -(-length // STEP_SAMPLES)) if video else ()
    return [np.concatenate(side).clip(-1, 1) for side in sides], frames, ()


def _channel(path: Path, index: int) -> Iterator[tuple[Samples, int]]:
    import av

    with media.open_container(path) as container:
        if not container.streams.audio:
            raise BadInputError(f"'{path}' has no sound track.")
        shape = None
        for frame in container.decode(audio=0):
            if (count := len(frame.layout.channels)) != 2:
                kind = "is mono" if count == 1 else f"has {count} channels"
                raise BadInputError(f"'{path}' {kind}. A call has the caller on the left, and the other side right.")
            if shape != (frame_shape := (frame.format.name, frame.layout.name, frame.sample_rate)):
                shape, to_float = frame_shape, av.AudioResampler(format="fltp")
            for block in to_float.resample(frame):
                samples = np.asarray(block.to_ndarray()[index], np.float32)
                yield np.nan_to_num(samples, nan=0.0, posinf=0.0, neginf=0.0), block.sample_rate


def _video(path: Path, steps: int) -> Frames:
    from av.stream import Disposition

    frames: list[bytes | None] = []
    showing: VideoFrame | None = None

    def fill(until: int) -> None:
        image: list[bytes] = []
        if showing is not None and until > len(frames):
            media.repeat_frame(image, showing, _FRAME_SIDE, until_s=1)
        frames.extend([image[0] if image else None] * (until - len(frames)))

    with media.open_container(path) as container:
        videos = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
        if not videos:
            return ()
        if (codec := videos[0].codec_context) is None:
            raise BadInputError(f"'{path}' has video of an unknown kind.")
        codec.options["max_pixels"] = str(media.MAX_PIXELS)
        origin_s = media.audio_start_s(container) or 0.0
        for frame in container.decode(videos[0]):
            if frame.pts is None:
                raise BadInputError(f"'{path}' has video frames without times.")
            fill(min(steps, math.floor((frame.time - origin_s) / STEP_S + 1e-6)))
            showing = frame
        fill(steps)
    return frames
