"""Bounds what a JPEG file costs to decode, which neither its size nor its pixels do."""

import re

from duplex_model.errors import BadInputError

MAX_SCANS = 32  # each goes over the whole picture; encoders write 1, or about 10 for a progressive file
_MAX_SEGMENTS = 1024
_START, _SCAN, _END = b"\xff\xd8", 0xDA, 0xD9
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # the others are data, padding, or have no length


def check_scans(data: bytes, what: str) -> None:
    """Passes any file that is not a JPEG, and whatever follows the picture, such as a phone's video."""
    at, scans, segments = 0, 0, 0
    while data[:2] == _START and (marker := _MARKER.search(data, at)) and not (marker[0][1] == _END and scans):
        kind, at = marker[0][1], marker.end()
        at += 0 if kind == _END else int.from_bytes(data[at : at + 2])
        scans, segments = scans + (kind == _SCAN), segments + 1
        if scans > MAX_SCANS or segments > _MAX_SEGMENTS:
            raise BadInputError(f"{what} is over the limit of {MAX_SCANS} scans or {_MAX_SEGMENTS} JPEG segments.")
