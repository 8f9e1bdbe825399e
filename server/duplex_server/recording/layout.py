"""What the writer, the reader and retention agree on: a recording's names, and the form of its lines."""

import re
import struct
import zlib
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import orjson

from duplex_model.engine import INPUT_RATE, OUTPUT_RATE

FORMAT = 1
KIND = "duplex_recording"
MAGIC = b'{"type":"%b","format":%d,' % (KIND.encode(), FORMAT)
NAME = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{16}")

EVENTS, CALLER, ASSISTANT, ATTACHMENTS = "events.jsonl", "caller.wav", "assistant.wav", "attachments.bin"
MEDIA = (CALLER, ASSISTANT, ATTACHMENTS)
RATES = {CALLER: INPUT_RATE, ASSISTANT: OUTPUT_RATE}

Entry = dict[str, Any]

_WAV = struct.Struct("<4sI8sIHHIIHH4sI")
_LONGEST_WAV = 2**32 - 2
_SEAL = b',"crc":"%08x"}'
_SEAL_BYTES = len(_SEAL % 0)


def folder_name(began: datetime, call_id: str) -> str:
    return f"{began:%Y%m%dT%H%M%SZ}-{call_id}"


def wav_header(rate: int, file_bytes: int = _LONGEST_WAV) -> bytes:
    """Without a size it claims the largest, which players take to mean "up to the end"."""
    size = min(file_bytes, _LONGEST_WAV)
    return _WAV.pack(b"RIFF", size - 8, b"WAVEfmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data", size - _WAV.size)


def sealed(entry: Mapping[str, object]) -> bytes:
    """A line of JSON, whose last field is a checksum of all before it."""
    body = orjson.dumps(entry, option=orjson.OPT_SERIALIZE_NUMPY)[:-1]
    return body + _SEAL % zlib.crc32(body) + b"\n"


def unsealed(line: bytes) -> Entry | None:
    """None if the line, given without its end, is not as it was written."""
    body = line[:-_SEAL_BYTES]
    if line != body + _SEAL % zlib.crc32(body):
        return None
    try:
        return dict(orjson.loads(line))
    except orjson.JSONDecodeError:
        return None
