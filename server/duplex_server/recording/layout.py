"""The on-disk format of a recording: file names, wav headers and checksummed JSON lines."""

import re
import struct
import zlib
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import orjson

from duplex_model.engine import INPUT_RATE, OUTPUT_RATE

FORMAT = 2
KIND = "duplex_recording"
_MAGICS = tuple(b'{"type":"%b","format":%d,' % (KIND.encode(), version) for version in range(1, FORMAT + 1))
NAME = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{16}")

EVENTS, CALLER, ASSISTANT, ATTACHMENTS = "events.jsonl", "caller.wav", "assistant.wav", "attachments.bin"
MEDIA = (CALLER, ASSISTANT, ATTACHMENTS)
RATES = {CALLER: INPUT_RATE, ASSISTANT: OUTPUT_RATE}

Entry = dict[str, Any]

_WAV = struct.Struct("<4sI8sIHHIIHH4sI")
_LONGEST_WAV = 2**32 - 2
_CHECKSUM = b',"crc":"%08x"}'
_CHECKSUM_BYTES = len(_CHECKSUM % 0)


def folder_name(began: datetime, call_id: str) -> str:
    return f"{began:%Y%m%dT%H%M%SZ}-{call_id}"


def wav_header(rate: int, file_bytes: int = _LONGEST_WAV) -> bytes:
    """The default size is the largest possible, which makes a player read to the end of the file."""
    size = min(file_bytes, _LONGEST_WAV)
    return _WAV.pack(b"RIFF", size - 8, b"WAVEfmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data", size - _WAV.size)


def encode_line(entry: Mapping[str, object]) -> bytes:
    """A line of JSON, whose last field is a checksum of the bytes before it."""
    body = orjson.dumps(entry, option=orjson.OPT_SERIALIZE_NUMPY)[:-1]
    return body + _CHECKSUM % zlib.crc32(body) + b"\n"


def decode_line(line: bytes) -> Entry | None:
    """Takes a line without its newline. Returns None if it is damaged."""
    body = line[:-_CHECKSUM_BYTES]
    if line != body + _CHECKSUM % zlib.crc32(body):
        return None
    try:
        return dict(orjson.loads(line))
    except orjson.JSONDecodeError:
        return None


def may_be_header(line: bytes) -> bool:
    """Whether a first line starts as that of a known format does. A crash may have cut it short."""
    return any(magic.startswith(line[: len(magic)]) for magic in _MAGICS)
