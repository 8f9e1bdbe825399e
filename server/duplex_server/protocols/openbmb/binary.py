"""MediaPool in binary frames: the `audio` extension of the OpenBMB protocol, as docs/protocol.md describes it."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from duplex_model.engine import OUTPUT_RATE, Audio, Frames, Input, Interrupt, ReplyChunk
from duplex_server.errors import MalformedError
from duplex_server.events import Message
from duplex_server.media.codecs import Encoder, OpusDecoder, OpusEncoder, Pcm16Encoder, decode_pcm16, has_opus
from duplex_server.protocols.decoding import check_size

_HEADER = struct.Struct("<BBHI")  # kind, flags, reply, seq
_PCM16, _OPUS, _IMAGE = 1, 2, 3
_FORCE_LISTEN = 1
_OPUS_FRAMES_MS = (20, 40, 60)


@dataclass(frozen=True)
class AudioFormats:
    input: str
    output: str
    frame_ms: int  # of the Opus packets that the server sends

    @classmethod
    def grant(cls, input: object, output: object, frame_ms: object) -> "AudioFormats":
        """What cannot be had becomes what every client of this extension can do."""
        up, down = ("opus" if asked == "opus" and has_opus() else "pcm16" for asked in (input, output))
        return cls(up, down, next((each for each in _OPUS_FRAMES_MS if each == frame_ms), 40))


class BinaryMedia:
    def __init__(self, formats: AudioFormats) -> None:
        self._formats = formats
        self._opus_out = formats.output == "opus"
        self._encoder: Encoder = OpusEncoder(formats.frame_ms) if self._opus_out else Pcm16Encoder()

    @cached_property
    def _opus(self) -> OpusDecoder:
        return OpusDecoder()

    def decode(self, frame: bytes, is_new: Callable[[int], bool]) -> Iterator[Input]:
        """Raises `MalformedError`, or `EndOfCallError` for a frame that is too large."""
        check_size(len(frame))
        if len(frame) < _HEADER.size:
            raise MalformedError("invalid_frame", f"A binary frame starts with a header of {_HEADER.size} bytes.")
        (kind, flags, _, seq), body = _HEADER.unpack_from(frame), frame[_HEADER.size :]
        if not is_new(seq):
            return
        if kind not in (_PCM16, _OPUS, _IMAGE) or (kind == _OPUS and self._formats.input != "opus"):
            raise MalformedError("invalid_frame", f"A binary frame of kind {kind} was not granted, and was ignored.")
        if flags & _FORCE_LISTEN:
            yield Interrupt()
        if kind == _IMAGE:
            yield Frames((body,))
        elif len(samples := decode_pcm16(body) if kind == _PCM16 else self._opus.decode(body)):
            yield Audio(samples)

    def encode(self, chunk: ReplyChunk, reply: int, first_seq: int) -> list[Message]:
        samples = np.zeros(0, np.float32) if chunk.audio is None else chunk.audio
        kind = _OPUS if self._opus_out else _PCM16
        seconds = self._formats.frame_ms / 1000 if self._opus_out else len(samples) / OUTPUT_RATE
        return [
            Message(_HEADER.pack(kind, 0, reply, seq % 2**32) + packet, seq, seconds)
            for seq, packet in enumerate(self._encoder.encode(samples, last=chunk.last), first_seq)
        ]
