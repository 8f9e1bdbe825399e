"""The caller's end of the Opus streams. PyAV is imported on first use."""

from duplex_bench.errors import CallFailedError
from duplex_model.engine import INPUT_RATE, OUTPUT_RATE, Samples
from duplex_server.errors import MalformedError
from duplex_server.media.audio_codecs import encode_pcm16
from duplex_server.media.opus import OpusDecoder, PacketEncoder

PACKET_MS = 40
TRACK_PACKET_MS = 20  # as a browser sends on a WebRTC track
_BIT_RATE = 24_000


class MicrophoneEncoder:
    def __init__(self, complexity: int = 3, packet_ms: int = PACKET_MS) -> None:
        self._packets = PacketEncoder(INPUT_RATE, packet_ms, _BIT_RATE, complexity, microphone=True)

    def encode(self, samples: Samples) -> list[bytes]:
        """Holds back what does not fill a packet."""
        return self._packets.encode(encode_pcm16(samples))


class SpeechDecoder:
    def __init__(self) -> None:
        self._decoder = OpusDecoder(OUTPUT_RATE)

    def decode(self, packet: bytes) -> Samples:
        try:
            return self._decoder.decode(packet)
        except MalformedError:
            raise CallFailedError("the server sent malformed audio: it is not an Opus packet") from None
