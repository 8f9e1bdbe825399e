"""Encodes reply audio and decodes caller audio: PCM16, G.711, whole files, and resampling."""

import io
import math
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from duplex_model.engine import OUTPUT_RATE, Samples
from duplex_server.errors import MalformedError

if TYPE_CHECKING:
    import av

FileFormat = Literal["wav", "mp3", "flac", "opus", "aac", "pcm16"]

_CONTAINERS_AND_CODECS = {
    "wav": ("wav", "pcm_s16le"),
    "mp3": ("mp3", "libmp3lame"),
    "flac": ("flac", "flac"),
    "opus": ("ogg", "libopus"),
    "aac": ("adts", "aac"),
    "pcm16": ("s16le", "pcm_s16le"),
}
_FULL_SCALE = 2**15
_STEP = np.float32(1 / _FULL_SCALE)
_SAMPLE_TIME = Fraction(1, OUTPUT_RATE)


def decode_pcm16(data: bytes) -> Samples:
    if len(data) % 2:
        raise MalformedError("bad_audio", f"PCM16 has two bytes a sample, and a frame of {len(data)} was ignored.")
    samples: Samples = np.frombuffer(data, "<i2") * _STEP
    return samples


def encode_pcm16(samples: Samples) -> bytes:
    return np.rint(samples * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1).astype("<i2").tobytes()


class G711:
    """One byte a sample: a sign bit, and one of 128 levels."""

    def __init__(self, levels: NDArray[np.int_], starts: NDArray[np.int_], inverted_bits: int) -> None:
        """Each level stands for the magnitudes from its start to the next. Both are in the units of PCM16."""
        self._starts, self._inverted_bits = starts / _FULL_SCALE, inverted_bits
        signed = np.concatenate([-levels, levels]) / _FULL_SCALE
        self._samples: Samples = signed[np.arange(256) ^ inverted_bits].astype(np.float32)

    def decode(self, data: bytes) -> Samples:
        return self._samples[np.frombuffer(data, np.uint8)]

    def encode(self, samples: Samples) -> bytes:
        levels = np.searchsorted(self._starts[1:], np.abs(samples), side="right")
        return bytes(((levels | (samples >= 0) << 7) ^ self._inverted_bits).astype(np.uint8))


def _laws() -> tuple[G711, G711]:
    segment, step = np.divmod(np.arange(128), 16)
    mu_width, a_width = 8 << segment, 8 << np.maximum(segment, 1)
    mu_starts, a_starts = (step + 16) * mu_width - 132, (step + 16 * (segment > 0)) * a_width
    return G711(mu_starts + mu_width // 2, mu_starts, 0x7F), G711(a_starts + a_width // 2, a_starts, 0x55)


MU_LAW, A_LAW = _laws()


class Format(NamedTuple):
    """A stream of raw audio."""

    name: str
    rate: int
    sample_bytes: int
    decode: Callable[[bytes], Samples]
    encode: Callable[[Samples], bytes]

    @property
    def bytes_per_s(self) -> int:
        return self.rate * self.sample_bytes


PCM = Format("audio/pcm", 24_000, 2, decode_pcm16, encode_pcm16)
_PCMU = Format("audio/pcmu", 8000, 1, MU_LAW.decode, MU_LAW.encode)
_PCMA = Format("audio/pcma", 8000, 1, A_LAW.decode, A_LAW.encode)
FORMATS = {each.name: each for each in (PCM, _PCMU, _PCMA)}


class Resampler:
    """A streaming resampler that delays audio by `width / 2` samples of the lower rate.

    A library's resampler holds samples back, so each second of input would be complete only with the next packet.
    This one returns a second for a second.
    """

    def __init__(self, from_rate: int, to_rate: int, width: int = 48, kaiser_beta: float = 7) -> None:
        common = math.gcd(from_rate, to_rate)
        self._up, self._down = to_rate // common, from_rate // common
        self._previous, self._current = _block_filter(self._up, self._down, width, kaiser_beta)
        self._past: Samples = np.zeros(len(self._current), np.float32)  # one block, and under `_down` more samples

    def feed(self, samples: Samples) -> Samples:
        up, down, block = self._up, self._down, len(self._current)
        if up == down or not len(samples):
            return samples
        done = len(self._past) - block
        total = done + len(samples)
        audio = np.concatenate([self._past, samples, np.zeros(-total % block, np.float32)], dtype=np.float32)
        self._past = audio[total - total % down : total + block].copy()
        blocks = audio.reshape(-1, 1, block)  # one small product for each, so that BLAS starts no threads
        result: Samples = (blocks[:-1] @ self._previous + blocks[1:] @ self._current).ravel()
        return result[math.ceil(done * up / down) : math.ceil(total * up / down)].clip(-1, 1)


@cache
def _block_filter(up: int, down: int, width: int, kaiser_beta: float) -> list[Samples]:
    """A low-pass filter as two matrices, which map the previous and the current block of input to a block of output."""
    taps = width * max(up, down)
    low_pass = np.sinc((np.arange(taps) - (taps - 1) / 2) * 0.9 / max(up, down)) * np.kaiser(taps, kaiser_beta)
    block = math.ceil(taps / up / down) * down
    lags = np.arange(block * up // down) * down - np.arange(-block, block)[:, None] * up
    matrix = np.where((lags >= 0) & (lags < taps), low_pass[lags % taps] * up / low_pass.sum(), 0)
    return np.split(matrix.astype(np.float32), 2)


class FileEncoder:
    """Encodes speech as one file, piece by piece. Its methods block."""

    def __init__(self, file_format: FileFormat, speed: float = 1) -> None:
        import av

        container, codec = _CONTAINERS_AND_CODECS[file_format]
        self._written: list[bytes] = []
        sink = SimpleNamespace(write=lambda data: self._written.append(bytes(data)))  # which cannot seek
        options = {"fflags": "+bitexact", "flush_packets": "1", "page_duration": "100000"}
        self._file = av.open(sink, "w", format=container, container_options=options)
        self._stream = cast("av.AudioStream", self._file.add_stream(codec, rate=OUTPUT_RATE, layout="mono"))
        self._tempo = tempo = av.filter.Graph()
        source = tempo.add_abuffer(sample_rate=OUTPUT_RATE, format="s16", layout="mono", time_base=_SAMPLE_TIME)
        steps = [] if speed == 1 else [tempo.add("atempo", str(math.sqrt(speed))) for _ in range(2)]  # each 0.5 to 2
        tempo.link_nodes(source, *steps, tempo.add("abuffersink")).configure()
        self._samples = 0

    def encode(self, samples: Samples | None) -> bytes:
        """None ends the file."""
        import av

        if samples is None:
            self._tempo.push(None)
        elif len(samples):
            self._tempo.push(_frame(samples, self._samples))
            self._samples += len(samples)
        with suppress(BlockingIOError, EOFError):
            while isinstance(frame := self._tempo.pull(), av.AudioFrame):
                self._file.mux(self._stream.encode(frame))
        if samples is None:
            self._file.mux(self._stream.encode())
            self._file.close()
        written, self._written[:] = b"".join(self._written), []
        return written


def _frame(samples: Samples, at: int) -> "av.AudioFrame":
    import av

    frame = av.AudioFrame.from_ndarray(np.frombuffer(encode_pcm16(samples), "<i2")[None], format="s16", layout="mono")
    frame.sample_rate, frame.time_base, frame.pts = OUTPUT_RATE, _SAMPLE_TIME, at
    return frame


def encode_file(samples: Samples, file_format: FileFormat) -> bytes:
    """Encodes a whole reply as an audio file. This blocks, so it runs in a media worker."""
    import av

    container, codec = _CONTAINERS_AND_CODECS[file_format]
    file = io.BytesIO()
    # Without the flag a wav names its encoder, and players that skip 44 bytes would begin with a click.
    with av.open(file, "w", format=container, container_options={"fflags": "+bitexact"}) as out:
        stream = out.add_stream(codec, rate=OUTPUT_RATE, layout="mono")
        assert isinstance(stream, av.AudioStream)
        out.mux(stream.encode(_frame(samples, 0)) + stream.encode())
    return file.getvalue()
