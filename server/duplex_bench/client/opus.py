"""The caller's end of the Opus streams. PyAV is imported on first use."""

import numpy as np

from duplex_bench.errors import CallFailedError
from duplex_model.engine import INPUT_RATE, Samples

PACKET_MS = 40
PACKET_SAMPLES = PACKET_MS * INPUT_RATE // 1000
_BIT_RATE = 24_000


class MicrophoneEncoder:
    def __init__(self, complexity: int = 3) -> None:
        import av

        self._codec = av.AudioCodecContext.create("libopus", "w")
        self._codec.options = {
            "frame_duration": str(PACKET_MS),
            "application": "voip",
            "compression_level": str(complexity),
        }
        self._codec.sample_rate, self._codec.bit_rate = INPUT_RATE, _BIT_RATE
        self._codec.layout, self._codec.format = "mono", "flt"
        self._held: Samples = np.zeros(0, np.float32)

    def encode(self, samples: Samples) -> list[bytes]:
        """Holds back what does not fill a packet."""
        import av

        audio = np.concatenate([self._held, samples], dtype=np.float32)
        whole = len(audio) - len(audio) % PACKET_SAMPLES
        self._held, packets = audio[whole:], list[bytes]()
        for piece in audio[:whole].reshape(-1, 1, PACKET_SAMPLES):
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
