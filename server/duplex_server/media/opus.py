"""Raw Opus packets, by the libopus that comes with PyAV.

It is called directly, since FFmpeg decodes only to 48 kHz and makes several objects for each packet. Together those
cost more than the codec does.
"""

import ctypes
from ctypes import c_char_p, c_int, c_void_p
from functools import cache
from importlib import import_module

from duplex_model.engine import INPUT_RATE, OUTPUT_RATE, Samples
from duplex_server.errors import MalformedError
from duplex_server.media.audio_codecs import decode_pcm16, encode_pcm16

# From opus_defines.h
_VOIP, _AUDIO = 2048, 2049
_SET_BIT_RATE, _SET_COMPLEXITY, _SET_VBR_CONSTRAINT = 4002, 4010, 4020
_LONGEST_PACKET_MS = 120
_MOST_PACKET_BYTES = 4000

_SPEECH_BIT_RATE = 32_000
_SPEECH_COMPLEXITY = 3  # it runs on the event loop. 2 saves only 7%, 1 is worse by PESQ, and 0 smears plosives
_DELAY_BYTES = 2 * OUTPUT_RATE * 13 // 2000  # the encoder holds 6.5 ms back


def has_opus() -> bool:
    try:
        _libopus()
    except (ImportError, AttributeError):  # PyAV is missing, or was built on an FFmpeg without a shared libopus
        return False
    return True


@cache
def _libopus() -> ctypes.CDLL:
    """A search for a symbol goes on from PyAV's module to the libraries that it links to, bundled or the system's."""
    library = ctypes.CDLL(import_module("av.codec.codec").__file__)
    library.opus_decode.argtypes = c_void_p, c_char_p, c_int, c_void_p, c_int, c_int
    library.opus_encode.argtypes = c_void_p, c_char_p, c_int, c_void_p, c_int
    library.opus_encoder_ctl.argtypes = c_void_p, c_int  # and then a variable number
    return library


@cache
def _buffer_type(size: int) -> type[ctypes.Array[ctypes.c_char]]:
    """ctypes would make this type anew after each collection, and a type is a reference cycle."""
    return ctypes.c_char * size


def _checked(result: int) -> int:
    if result < 0:
        raise ValueError(f"libopus refused its arguments, with the code {result}.")
    return result


class OpusDecoder:
    """Decodes packets of any rate, length and number of channels to mono at `rate`."""

    def __init__(self, rate: int = INPUT_RATE) -> None:
        self._state = _buffer_type(_libopus().opus_decoder_get_size(1))()
        _checked(_libopus().opus_decoder_init(self._state, rate, 1))
        self._most_samples = rate * _LONGEST_PACKET_MS // 1000
        self._pcm = _buffer_type(2 * self._most_samples)()

    def decode(self, packet: bytes) -> Samples:
        if not packet:  # libopus would make up audio for a lost one
            raise MalformedError("bad_audio", "An empty Opus packet was ignored.")
        count = _libopus().opus_decode(self._state, packet, len(packet), self._pcm, self._most_samples, 0)
        if count < 0:
            raise MalformedError("bad_audio", "A frame that is not one raw Opus packet was ignored.")
        return decode_pcm16(self._pcm.raw[: 2 * count])


class PacketEncoder:
    """Encodes mono PCM16 as packets of one length."""

    def __init__(self, rate: int, packet_ms: int, bit_rate: int, complexity: int, *, microphone: bool) -> None:
        """For a `microphone` it favours speech, and lets the bit rate vary freely."""
        library = _libopus()
        self._state = _buffer_type(library.opus_encoder_get_size(1))()
        _checked(library.opus_encoder_init(self._state, rate, 1, _VOIP if microphone else _AUDIO))
        settings = {_SET_BIT_RATE: bit_rate, _SET_COMPLEXITY: complexity, _SET_VBR_CONSTRAINT: not microphone}
        for request, value in settings.items():
            _checked(library.opus_encoder_ctl(self._state, request, c_int(value)))
        self.packet_bytes = 2 * rate * packet_ms // 1000  # of PCM16
        self.held = b""  # what did not fill a packet
        self._packet = _buffer_type(_MOST_PACKET_BYTES)()

    def encode(self, pcm: bytes) -> list[bytes]:
        pcm, size, encode = self.held + pcm, self.packet_bytes, _libopus().opus_encode
        whole = len(pcm) - len(pcm) % size
        self.held, packets = pcm[whole:], []
        for start in range(0, whole, size):
            length = encode(self._state, pcm[start : start + size], size // 2, self._packet, _MOST_PACKET_BYTES)
            packets.append(self._packet.raw[: _checked(length)])
        return packets


class OpusEncoder:
    """Encodes one reply after another."""

    def __init__(self, frame_ms: int) -> None:
        self._packets = PacketEncoder(OUTPUT_RATE, frame_ms, _SPEECH_BIT_RATE, _SPEECH_COMPLEXITY, microphone=False)
        self._in_reply = False

    def encode(self, samples: Samples, *, last: bool) -> list[bytes]:
        """Buffers less than one packet of audio, until more comes or the reply's `last` chunk does."""
        pcm, packets = encode_pcm16(samples), self._packets
        self._in_reply |= len(samples) > 0
        if last and self._in_reply:
            missing = -(len(packets.held) + len(pcm) + _DELAY_BYTES) % packets.packet_bytes
            pcm, self._in_reply = pcm + bytes(_DELAY_BYTES + missing), False
        return packets.encode(pcm)
