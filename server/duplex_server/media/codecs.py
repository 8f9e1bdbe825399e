"""Encodes reply audio and decodes caller audio: PCM16, G.711, Opus, whole files, and resampling."""

import importlib.util
import io
import math
from typing import Literal, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from duplex_model.engine import INPUT_RATE, OUTPUT_RATE, Samples
from duplex_server.errors import MalformedError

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
_OPUS_BIT_RATE = 32_000
_OPUS_DELAY_SAMPLES = OUTPUT_RATE * 13 // 2000  # the encoder holds 6.5 ms back

# FFmpeg decodes Opus at 48 kHz, whatever is asked. A library's resampler holds samples back, so that each second would
# be complete only with the next packet, and costs more than the decoder. This filter only delays them, by 0.5 ms.
_DECIMATION = 48_000 // INPUT_RATE
_LOW_PASS = np.sinc((np.arange(48) - 23.5) * 2 * 7200 / 48_000) * np.kaiser(48, 6)
_LOW_PASS = (_LOW_PASS / _LOW_PASS.sum() / _FULL_SCALE).astype(np.float32)


def has_opus() -> bool:
    return importlib.util.find_spec("av") is not None


class Encoder(Protocol):
    def encode(self, samples: Samples, *, last: bool) -> list[bytes]:
        """Takes sound at `OUTPUT_RATE`. It may hold a little back, until more comes or a turn's `last` has."""


def decode_pcm16(data: bytes) -> Samples:
    if len(data) % 2:
        raise MalformedError("bad_audio", f"PCM16 has two bytes a sample, and a frame of {len(data)} was ignored.")
    samples: Samples = np.frombuffer(data, "<i2").astype(np.float32) / np.float32(_FULL_SCALE)
    return samples


def encode_pcm16(samples: Samples) -> bytes:
    return np.rint(samples * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1).astype("<i2").tobytes()


class Pcm16Encoder:
    def encode(self, samples: Samples, *, last: bool) -> list[bytes]:
        return [encode_pcm16(samples)] if len(samples) else []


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


class Resampler:
    """Delays sound by 24 samples of the lower rate, and holds none back: a second in is a second out."""

    def __init__(self, from_rate: int, to_rate: int) -> None:
        common = math.gcd(from_rate, to_rate)
        self._up, self._down = to_rate // common, from_rate // common
        wider = max(self._up, self._down)
        taps = 48 * wider
        low_pass = np.sinc((np.arange(taps) - (taps - 1) / 2) * 0.9 / wider) * np.kaiser(taps, 7)
        low_pass *= self._up / low_pass.sum()
        self._phases = [low_pass[phase :: self._up][::-1].astype(np.float32) for phase in range(self._up)]
        self._past: Samples = np.zeros(taps // self._up - 1, np.float32)
        self._next = 0  # the next output's place after `_past`, in steps of 1 / `_up` of a sample

    def feed(self, samples: Samples) -> Samples:
        up, down = self._up, self._down
        if up == down or not len(samples):
            return samples
        sound = np.concatenate([self._past, samples])
        windows = sliding_window_view(sound, len(self._past) + 1)
        places = range(self._next, len(samples) * up, down)
        result = np.empty(len(places), np.float32)
        for index, place in enumerate(places[:up]):
            result[index::up] = np.einsum("ij,j", windows[place // up :: down], self._phases[place % up])
        self._past, self._next = sound[len(samples) :], self._next + len(places) * down - len(samples) * up
        return result.clip(-1, 1)


class OpusDecoder:
    """Takes packets of any rate, length and number of channels, and gives mono at `INPUT_RATE`."""

    def __init__(self) -> None:
        import av

        self._codec = av.AudioCodecContext.create("libopus", "r")
        self._codec.layout = "mono"
        self._unfiltered: Samples = np.zeros(len(_LOW_PASS) - _DECIMATION, np.float32)

    def decode(self, packet: bytes) -> Samples:
        import av

        if not packet:  # FFmpeg would take it for the stream's end
            raise MalformedError("bad_audio", "An empty Opus packet was ignored.")
        try:
            frames = self._codec.decode(av.Packet(packet))
        except av.FFmpegError:
            raise MalformedError("bad_audio", "A frame that is not one raw Opus packet was ignored.") from None
        decoded = (np.frombuffer(memoryview(frame.planes[0]), np.int16, frame.samples) for frame in frames)
        sound = np.concatenate([self._unfiltered, *decoded], dtype=np.float32)
        self._unfiltered = sound[len(sound) - len(self._unfiltered) :]
        samples: Samples = np.correlate(sound, _LOW_PASS)[::_DECIMATION].clip(-1, 1)
        return samples if frames else samples[:0]


class OpusEncoder:
    def __init__(self, frame_ms: int) -> None:
        import av

        self._codec = av.AudioCodecContext.create("libopus", "w")
        self._codec.sample_rate, self._codec.layout, self._codec.format = OUTPUT_RATE, "mono", "s16"
        self._codec.bit_rate = _OPUS_BIT_RATE
        # This runs on the event loop, so it gives up a little quality for speed.
        self._codec.options = {"frame_duration": str(frame_ms), "vbr": "constrained", "compression_level": "3"}
        self._frame_samples = OUTPUT_RATE * frame_ms // 1000
        self._held: Samples = np.zeros(0, np.float32)
        self._in_turn = False

    def encode(self, samples: Samples, *, last: bool) -> list[bytes]:
        import av

        sound = np.concatenate([self._held, samples])
        self._in_turn |= len(samples) > 0
        if last and self._in_turn:
            sound = np.pad(sound, (0, _OPUS_DELAY_SAMPLES + -(len(sound) + _OPUS_DELAY_SAMPLES) % self._frame_samples))
            self._in_turn = False
        *whole, self._held = np.split(sound, range(self._frame_samples, len(sound) + 1, self._frame_samples))
        packets: list[bytes] = []
        for piece in whole:
            frame = av.AudioFrame("s16", "mono", len(piece))
            frame.planes[0].update(encode_pcm16(piece))
            frame.sample_rate = OUTPUT_RATE
            packets += map(bytes, self._codec.encode(frame))
        return packets


def encode_file(samples: Samples, file_format: FileFormat) -> bytes:
    """Encodes a whole reply as an audio file. This blocks, so it runs in a media worker."""
    import av

    container, codec = _CONTAINERS_AND_CODECS[file_format]
    frame = av.AudioFrame.from_ndarray(np.frombuffer(encode_pcm16(samples), "<i2")[None], format="s16", layout="mono")
    frame.sample_rate, frame.pts = OUTPUT_RATE, 0
    file = io.BytesIO()
    # Without the flag a wav names its encoder, and players that skip 44 bytes would begin with a click.
    with av.open(file, "w", format=container, container_options={"fflags": "+bitexact"}) as out:
        stream = out.add_stream(codec, rate=OUTPUT_RATE, layout="mono")
        assert isinstance(stream, av.AudioStream)
        out.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()
