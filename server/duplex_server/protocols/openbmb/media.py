"""Audio and video in the OpenBMB protocol: in JSON, or in the binary frames of the `audio` extension."""

import struct
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np

from duplex_model.engine import OUTPUT_RATE, Audio, Frames, Input, Interrupt, Notice, ReplyChunk, Samples
from duplex_server import limits
from duplex_server.errors import MalformedError, quoted
from duplex_server.events import Answer, Message, Request
from duplex_server.media.audio_codecs import decode_pcm16, encode_pcm16
from duplex_server.media.opus import OpusDecoder, OpusEncoder
from duplex_server.protocols.openbmb.messages import PARSER, REPLY_NUMBERS, AudioFormats, MediaInput, VideoFrames
from duplex_server.protocols.wire_json import Json, base64_bytes, base64_text, check_size, usage_object

_INPUT_FIELDS = frozenset(MediaInput.model_fields)
HEADER = struct.Struct("<BBHI")  # kind, flags, reply, seq
PCM16, OPUS, IMAGE = 1, 2, 3
_FORCE_LISTEN = 1
_NOT_FINITE = Notice("invalid_samples", "Samples that were NaN or infinite were replaced by silence.")


class BinaryMedia:
    def __init__(self, formats: AudioFormats) -> None:
        self._formats = formats
        self._encoder = OpusEncoder(formats.frame_ms) if formats.output == "opus" else None

    @cached_property
    def _opus(self) -> OpusDecoder:
        return OpusDecoder()

    def decode(self, frame: bytes, is_new: Callable[[int], bool]) -> Iterator[Input]:
        """Raises `MalformedError`, or `EndOfCallError` for a frame that is too large."""
        check_size(len(frame))
        if len(frame) < HEADER.size:
            raise MalformedError("invalid_frame", f"A binary frame starts with a header of {HEADER.size} bytes.")
        (kind, flags, _, seq), body = HEADER.unpack_from(frame), frame[HEADER.size :]
        if not is_new(seq):
            return
        if kind not in (PCM16, OPUS, IMAGE) or (kind == OPUS and self._formats.input != "opus"):
            raise MalformedError("invalid_frame", f"A binary frame of kind {kind} was not granted, and was ignored.")
        if flags & _FORCE_LISTEN:
            yield Interrupt()
        if kind == IMAGE:
            yield Frames((body,))
        elif len(samples := decode_pcm16(body) if kind == PCM16 else self._opus.decode(body)):
            yield Audio(samples)

    def encode(self, chunk: ReplyChunk, reply: int, first_seq: int) -> list[Message]:
        samples = np.zeros(0, np.float32) if chunk.audio is None else chunk.audio
        kind = OPUS if self._encoder else PCM16
        seconds = self._formats.frame_ms / 1000 if self._encoder else len(samples) / OUTPUT_RATE
        packets = self._encoder.encode(samples, last=chunk.last) if self._encoder else [encode_pcm16(samples)]
        return [
            Message(HEADER.pack(kind, 0, reply, seq % 2**32) + packet, seq, seconds)
            for seq, packet in enumerate(filter(None, packets), first_seq)
        ]


class Float32Stream:
    """Turns little-endian float32 bytes, cut anywhere, into finite samples from -1 to 1."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> tuple[Samples, bool]:
        """Returns the samples that are now whole, and whether all of them were finite."""
        data = self._rest + data
        count = len(data) // 4
        self._rest = data[4 * count :]
        samples = np.frombuffer(data, "<f4", count).astype(np.float32)
        if not count or np.abs(samples).max() <= 1:  # NaN fails this too
            return samples, True
        finite = np.isfinite(samples)
        samples[~finite] = 0
        return samples.clip(-1, 1), bool(finite.all())


class JsonMedia:
    def __init__(self) -> None:
        self._audio = Float32Stream()
        self._warned_of_fields = False

    def decode(self, fields: object) -> Iterator[Request]:
        """Skips only the invalid fields, since dropping the audio beside them would shift the call's clock."""
        if not isinstance(fields, dict):
            raise MalformedError("invalid_field", "input must be an object.")
        if not self._warned_of_fields and not fields.keys() <= _INPUT_FIELDS:
            self._warned_of_fields = True
            yield from unknown_fields("input", (name for name in fields if name not in _INPUT_FIELDS))
        if isinstance(hints := fields.get("hints"), dict):
            fields = {name: hints.get(name) for name in ("force_listen", "max_slice_nums")} | fields

        force_listen = fields.get("force_listen")
        if force_listen not in (None, True, False):
            yield Notice("invalid_field", "input.force_listen must be true or false.")
        elif force_listen:
            yield Interrupt()

        if fields.get("video_frames") not in (None, []):
            try:
                yield _decode_frames(fields)
            except MalformedError as error:
                yield error.notice

        input_id = fields.get("input_id")
        if input_id is not None and not (isinstance(input_id, str) and len(input_id) <= limits.NAME_CHARACTERS):
            input_id = None
            yield Notice(
                "invalid_field", f"input.input_id must be a string of at most {limits.NAME_CHARACTERS} characters."
            )

        if fields.get("audio") is not None:
            samples, finite = self._audio.feed(base64_bytes(fields["audio"], "input.audio"))
            if not finite:
                yield _NOT_FINITE
            if len(samples):
                yield Audio(samples, input_id)


def _decode_frames(fields: Json) -> Frames:
    frames = PARSER.parse(VideoFrames, fields)
    images = tuple(base64_bytes(frame, "A frame of input.video_frames") for frame in frames.video_frames)
    slices = frames.max_slice_nums
    return Frames(images, tuple(slices) if isinstance(slices, list) else slices)


def decode_clip(text: str | None, field: str, notices: list[Notice]) -> Samples | None:
    if not text:
        return None
    data = base64_bytes(text, field)
    if len(data) % 4 or data.startswith(b"RIFF"):
        raise MalformedError("invalid_field", f"{field} must be mono float32 samples at 16 kHz, without a file header.")
    samples, finite = Float32Stream().feed(data)
    if not finite:
        notices.append(_NOT_FINITE)
    return samples


def unknown_fields(owner: str, names: Iterable[str]) -> list[Notice]:
    listed = ", ".join(map(quoted, list(names)[:8]))
    message = f"These fields of {owner} are not supported and were ignored: {listed}."
    return [Notice("unknown_field", message)] if listed else []


def encode_samples(samples: Samples) -> str:
    return base64_text(samples.astype("<f4", copy=False).tobytes())


def encode_deltas(answer: Answer, session_id: str | None, *, numbered: bool) -> list[Json]:
    output, unit, chunk = answer.output, answer.unit, answer.chunk
    usage = usage_object(answer.usage)
    deltas: list[Json] = []
    if chunk and not chunk.interrupted:
        audio = "" if chunk.audio is None else encode_samples(chunk.audio)
        if chunk.text or (unit and not audio):
            deltas.append({"kind": "text", "text": chunk.text, "end_of_turn": chunk.last})
        if audio:
            # The SDK reads usage from audio deltas alone.
            deltas.append({"kind": "audio", "audio": audio, "usage": usage})
    if chunk and chunk.last:
        # The SDK completes a turn on any `listen` that has a text.
        deltas.append({"kind": "listen", "text": "", "end_of_turn": True})
        if chunk.at_limit:
            deltas[-1]["incomplete"] = True
    elif not deltas:
        # The SDK skips a delta without a text. An empty text would put it back in its speaking state.
        deltas.append({"kind": "listen" if unit and unit.listening else "speak"})
    deltas[0] |= {"usage": usage, "chunk_usage": usage_object(output.usage)}
    if unit:
        deltas[0]["chunk_index"] = unit.index
        deltas[-1]["unit_done"] = True

    stages = {f"{stage}_ms": round(float(ms), 2) for stage, ms in output.timings_ms.items()}
    metrics = {
        "kv_cache_length": output.context_tokens,
        **stages,
        "prefill_ms": stages.get("prefill_ms", 0.0),
        "wall_clock_ms": stages.get("total_ms", 0.0),
    }
    common = {
        "type": "response.output.delta",
        "session_id": session_id,
        "response_id": None if answer.reply is None else f"{session_id}-{answer.reply}",
        "server_send_ts": time.time(),
        "metrics": metrics,
    }
    if numbered:
        common["reply"] = None if answer.reply is None else answer.reply % REPLY_NUMBERS
    if unit and unit.input_id is not None:
        common["input_id"] = unit.input_id
    return [common | delta for delta in deltas]
