"""Reads a recording, including one that is truncated or damaged."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from duplex_model.engine import Samples
from duplex_model.errors import BadInputError
from duplex_server.media.audio_codecs import decode_pcm16
from duplex_server.recording import layout
from duplex_server.recording.layout import ASSISTANT, ATTACHMENTS, CALLER, EVENTS, Entry


class Recording:
    """Takes the recording's folder, or a file in it. Raises `BadInputError`."""

    def __init__(self, path: Path) -> None:
        try:
            self.folder = path.parent if path.name in (EVENTS, *layout.MEDIA) else path
            lines = (self.folder / EVENTS).read_bytes().split(b"\n")
            first = layout.decode_line(lines[0]) or {}
            if first.get("type") == layout.KIND and first["format"] > layout.FORMAT:
                raise BadInputError(
                    f"'{path}' is a recording of format {first['format']}, and this version reads up to "
                    f"{layout.FORMAT}. Upgrade Duplex Server."
                )
            self._media = {name: _read(self.folder / name) for name in layout.MEDIA}
        except (FileNotFoundError, NotADirectoryError):
            raise BadInputError(f"'{path}' is not a recording. Give a folder that has an {EVENTS}.") from None
        except OSError as error:
            raise BadInputError(f"Cannot read '{path}': {error.strerror}.") from error
        entries = [layout.decode_line(line) for line in lines]
        if not any(entries) and not layout.may_be_header(lines[0]):
            raise BadInputError(f"'{path}' is not a recording: its {EVENTS} is of another kind.")
        self.header: Entry = first
        self.entries = [entry for entry in entries if entry and "t" in entry]
        self.problems = list(self._problems(entries[:-1].count(None)))  # a partial last line is not damage

    def of(self, kind: str) -> list[Entry]:
        return [entry for entry in self.entries if entry["type"] == kind]

    def samples(self, entry: Entry) -> Samples:
        """The samples of an `audio` or `answer` entry. Missing bytes become silence, and damaged ones are kept."""
        offset, size, _ = entry["sound"] or (0, 0, 0)
        data = self._media[CALLER if entry["type"] == "audio" else ASSISTANT][offset : offset + size]
        padded = data[: len(data) // 2 * 2].ljust(size, b"\0")
        return decode_pcm16(padded)

    def attachment(self, span: Sequence[int]) -> bytes | None:
        """None if it is damaged or missing."""
        return self._verified(ATTACHMENTS, span)

    def _verified(self, name: str, span: Sequence[int]) -> bytes | None:
        offset, size, crc = span
        data = self._media[name][offset : offset + size]
        return data if len(data) == size and zlib.crc32(data) == crc else None

    def _spans(self) -> Iterator[tuple[str, Sequence[int]]]:
        for entry in self.entries:
            if entry.get("sound"):
                yield CALLER if entry["type"] == "audio" else ASSISTANT, entry["sound"]
            attached = (*entry.get("images", ()), entry.get("voice"), entry.get("speech_voice"))
            yield from ((ATTACHMENTS, span) for span in attached if isinstance(span, list))

    def _problems(self, bad_lines: int) -> Iterator[str]:
        if bad_lines:
            yield f"Damaged lines of {EVENTS} are left out: {bad_lines}."
        for name, count in Counter(name for name, span in self._spans() if self._verified(name, span) is None).items():
            yield f"Pieces of {name} are damaged or missing: {count}."
        if stopped := self.of("stopped"):
            yield f"The recording stopped before the call did. {stopped[0]['reason']}"
        elif not self.of("end"):
            yield "The recording has no end: the call is still going on, the disk was full, or the server died."


def _read(path: Path) -> bytes:
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return b""
