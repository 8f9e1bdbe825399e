"""The caller's end of the Opus streams. PyAV is imported on first use."""

import numpy as np

from duplex_bench.errors import CallFailedError
from duplex_model.engine import INPUT_RATE, Samples

PACKET_MS = 40
TRACK_PACKET_MS = 20  # as a browser sends on a WebRTC track
_BIT_RATE = 24_000


class MicrophoneEncoder:
    def __init__(self, complexity: int = 3, packet_ms: int = PACKET_MS) -> None:
        import av

        self._codec = av.AudioCodecContext.create("libopus", "w")
        self._codec.options = {
            "frame_duration": str(packet_ms),
            "application": "voip",
            "compression_level": str(complexity),
        }
        self._codec.sample_rate, self._codec.bit_rate = INPUT_RATE, _BIT_RATE
        self._codec.layout, self._codec.format = "mono", "flt"
        self._packet_samples = packet_ms * INPUT_RATE // 1000
        self._held: Samples = np.zeros(0, np.float32)

    def encode(self, samples: Samples) -> list[bytes]:
        """Holds back what does not fill a packet."""
        import av

        audio = np.concatenate([self._held, samples], dtype=np.float32)
        whole = len(audio) - len(audio) % self._packet_samples
        self._held, packets = audio[whole:], list[bytes]()
        for piece in audio[:whole].reshape(-1, 1, self._packet_samples):
            frame = av.AudioFrame.from_ndarray(piece, "flt", "mono")
            frame.sample_rate = INPUT_RATE
            packets += map(bytes, self._codec.encode(frame))
        return packets


class SpeechDecoder:
    def __init__(self) -> None:
        import av

        self._codec = av.AudioCodecContext.create("libopus", "r")
        self._codec.layout = "mono"

    def decode(self, packet: bytes) -> Samples:
        import av

        try:
            (frame,) = self._codec.decode(av.Packet(packet))
        except (av.FFmpegError, ValueError) as error:
            raise CallFailedError(f"the server sent malformed audio: {error}") from error
        # FFmpeg decodes to 16 bits at 48 kHz. The stream was made at 24 kHz, so half the samples hold all of it.
        samples: Samples = frame.to_ndarray()[0, ::2].astype(np.float32) / np.float32(2**15)
        return samples
