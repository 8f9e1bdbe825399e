"""The files that callers play: reading them, finding their utterances, and encoding them as messages."""

import io
from base64 import b64encode
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from duplex_bench.errors import BenchError
from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.errors import BadInputError
from duplex_model.speech.media import read_audio, read_frames

PAUSE_SAMPLES = 800 * INPUT_RATE // 1000  # a shorter pause does not end an utterance
SHORTEST_SAMPLES = 100 * INPUT_RATE // 1000  # anything shorter is a click
_FRAME_SAMPLES = 10 * INPUT_RATE // 1000
_SILENCE_LEVEL = 0.001
UNIT_SAMPLES = INPUT_RATE


class Span(NamedTuple):
    start: int  # the first loud sample
    end: int  # one past the last


def loud_spans(samples: Samples, pause_samples: int = PAUSE_SAMPLES) -> list[Span]:
    """The loud stretches of one pass through a clip, joined across pauses up to `pause_samples`."""
    frames = np.pad(samples, (0, -len(samples) % _FRAME_SAMPLES)).reshape(-1, _FRAME_SAMPLES)
    levels = np.sqrt(np.square(frames).mean(axis=1))
    peak, background = float(levels.max()), float(np.percentile(levels, 10))
    # Within 35 dB of the peak, and 10 dB above the background unless the clip has no quiet part to show one.
    threshold = max(_SILENCE_LEVEL, peak / 56, min(3 * background, peak / 4))
    loud = np.flatnonzero((np.abs(frames) >= threshold) & (levels >= threshold)[:, None])
    runs = np.split(loud, np.flatnonzero(np.diff(loud) > pause_samples) + 1)
    return [Span(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


def _join(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for span in spans:
        if joined and span.start - joined[-1].end < PAUSE_SAMPLES:
            joined[-1] = Span(joined[-1].start, span.end)
        else:
            joined.append(span)
    return joined


@dataclass(frozen=True)
class Clip:
    samples: Samples  # at INPUT_RATE
    frames: tuple[bytes, ...] = ()  # a JPEG for each second


def read_clip(path: Path, max_seconds: int, longest_pause_ms: int | None = None) -> Clip:
    if str(path).startswith(("http:", "https:", "ws:", "wss:")):
        raise BenchError("A server's address goes after --url.")
    try:
        samples, frames = read_audio(path), read_frames(path)
    except BadInputError as error:
        raise BenchError(str(error)) from error
    except ImportError as error:
        raise BenchError(
            f"'{path}' is not a 16 kHz PCM wav, and other files need PyAV ({error}). "
            "Run `pip install av`, or convert the file."
        ) from error
    if longest_pause_ms is not None:
        if frames:
            raise BenchError(f"'{path}' is a video, and --longest-pause-ms takes audio alone.")
        samples = _with_short_pauses(samples, longest_pause_ms * INPUT_RATE // 1000)
    return Clip(samples[: max_seconds * INPUT_RATE], tuple(frames[:max_seconds]))


def _with_short_pauses(samples: Samples, longest: int) -> Samples:
    """Cuts the middle out of each longer pause, and the end off the one that runs across the loop."""
    if not (spans := loud_spans(samples)):
        return samples
    kept = np.zeros(len(samples), bool)
    for start, end in spans:
        kept[max(0, start - longest // 2) : end + longest // 2] = True
    kept[spans[-1].end :][: longest - min(spans[0].start, longest // 2)] = True
    return samples[kept]


@cache
def camera_frame() -> bytes:
    """A 640x480 JPEG of coloured blurs and grain, about as large and as slow to decode as a webcam's."""
    rng, file = np.random.default_rng(0), io.BytesIO()
    blurs = Image.fromarray(rng.integers(24, 232, (24, 32, 3), np.uint8)).resize((640, 480))
    pixels = np.asarray(blurs) + rng.normal(0, 5, (480, 640, 1))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=80)
    return file.getvalue()


def append_message(samples: Samples) -> bytes:
    return b'{"type":"input.append","input":{"audio":"%b"}}' % b64encode(samples.tobytes())


SILENT_UNIT = append_message(np.zeros(UNIT_SAMPLES, np.float32))


class EncodedClip:
    """An endless loop of `input.append` messages, encoded before the run. A chunk is at most one unit long."""

    def __init__(self, clip: Clip, chunk_ms: int) -> None:
        self.chunk_samples = chunk_ms * INPUT_RATE // 1000
        padded = np.pad(clip.samples, (0, -len(clip.samples) % self.chunk_samples)).astype("<f4")
        self.one_pass: Samples = padded
        self._messages = [append_message(chunk) for chunk in padded.reshape(-1, self.chunk_samples)]
        self.first_second = append_message(np.resize(padded, UNIT_SAMPLES))
        self._frame_endings = [b',"video_frames":["%b"]}}' % b64encode(frame) for frame in clip.frames]
        self._loud = loud_spans(clip.samples)
        self.has_video = bool(clip.frames)

    def utterances(self, seconds: int) -> list[Span]:
        """Those that begin within a call of that length."""
        call_samples = seconds * INPUT_RATE
        passes = range(0, call_samples + PAUSE_SAMPLES + SHORTEST_SAMPLES, len(self.one_pass))
        joined = _join(Span(offset + start, offset + end) for offset in passes for start, end in self._loud)
        return [span for span in joined if span.start < call_samples and span.end - span.start >= SHORTEST_SAMPLES]

    def message(self, chunk: int) -> bytes:
        """A frame belongs to the unit of its message's first sample, so each unit's first such has one."""
        position = chunk % len(self._messages)
        message = self._messages[position]
        if not self.has_video or chunk * self.chunk_samples % UNIT_SAMPLES >= self.chunk_samples:
            return message
        second = min(position * self.chunk_samples // INPUT_RATE, len(self._frame_endings) - 1)
        return message.removesuffix(b"}}") + self._frame_endings[second]
