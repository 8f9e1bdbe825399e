"""A folder of real recordings, and its split into a part to tune on and a part to report."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from pydantic import BaseModel, ValidationError

from duplex_bench.errors import BenchError
from duplex_model.engine import Samples
from duplex_model.speech.media import read_audio

INDEX = "index.jsonl"
_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".webm")
_LONGEST_S = 60


class Content(StrEnum):
    """A file is a whole turn, unless it is in a folder with one of the other names."""

    TURNS = "turns"
    WORDS = "words"
    NOISES = "noises"


class Part(StrEnum):
    TUNE = "tune"
    REPORT = "report"
    ALL = "all"


class _Entry(BaseModel, coerce_numbers_to_str=True):
    file: str
    speaker: str | None = None
    group: str | None = None  # any other source, such as a recordist
    label: object = None
    speech_end: float | None = None
    speakers: list[str] = []  # of a conversation, which is no single turn


@dataclass(frozen=True)
class Recording:
    path: Path
    name: str  # within the folder
    content: Content
    source: str  # its speaker or group, or else its own name
    label: str = ""  # the word or the kind of noise
    speech_end_s: float | None = None

    @property
    def part(self) -> Part:
        return Part.REPORT if hashlib.sha256(self.source.encode()).digest()[0] % 2 else Part.TUNE

    def read(self) -> Samples:
        """At `INPUT_RATE`. Raises `BadInputError`."""
        return read_audio(self.path, max_seconds=_LONGEST_S)


def find(folder: Path, part: Part) -> list[Recording]:
    """In an order that mixes their sources, so the first few are a fair sample. Raises `BenchError`."""
    if not folder.is_dir():
        raise BenchError(f"There is no folder {folder}.")
    every = [each for inner in (folder, *filter(Path.is_dir, folder.rglob("*"))) for each in _inside(inner, folder)]
    if not every:
        raise BenchError(f"{folder} has no recordings of one speaker. They end in {', '.join(_SUFFIXES)}.")
    if not (chosen := [each for each in every if part in (each.part, Part.ALL)]):
        raise BenchError(f"None of the {len(every)} recordings is in the part {part}. Add --part all.")
    return sorted(chosen, key=lambda each: hashlib.sha256(each.name.encode()).digest()[::-1])


def _inside(folder: Path, top: Path) -> Iterator[Recording]:
    entries, names = _index(folder / INDEX), {name.lower() for name in (top.name, *folder.relative_to(top).parts)}
    content = next((each for each in (Content.WORDS, Content.NOISES) if each in names), Content.TURNS)
    for path in folder.iterdir():
        entry = entries.get(path.name, _Entry(file=path.name))
        if path.suffix.lower() in _SUFFIXES and not path.name.startswith(".") and not entry.speakers:
            name, label = path.relative_to(top).as_posix(), entry.label if isinstance(entry.label, str) else ""
            yield Recording(path, name, content, entry.speaker or entry.group or path.name, label, entry.speech_end)


def _index(path: Path) -> dict[str, _Entry]:
    """An index beside no recording may be about anything."""
    if not path.is_file() or not any(each.suffix.lower() in _SUFFIXES for each in path.parent.iterdir()):
        return {}
    entries = {}
    try:
        for number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):  # noqa: B007
            if line.strip():
                entry = _Entry.model_validate_json(line)
                entries[entry.file] = entry
    except ValidationError as error:
        problem = error.errors()[0]
        raise BenchError(f"{path}, line {number}: {': '.join([*map(str, problem['loc']), problem['msg']])}.") from None
    except (OSError, UnicodeError) as error:
        raise BenchError(f"Cannot read {path} as UTF-8: {error}.") from None
    if missing := next((name for name in entries if not (path.parent / name).is_file()), None):
        raise BenchError(f"{path} names {missing!r}, which is not there.")
    return entries
