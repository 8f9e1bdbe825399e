"""Stored voices: one JSON file for each, under the data folder."""

import asyncio
import base64
import hashlib
import os
import re
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import orjson
from filelock import FileLock

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.errors import BadInputError
from duplex_model.fairness import FairExecutor
from duplex_model.speech.clips import checked_voice
from duplex_server import limits
from duplex_server.errors import quoted
from duplex_server.media.audio_codecs import decode_pcm16, encode_pcm16
from duplex_server.options.data_dir import data_folder

FORMAT = 1
DEFAULT_NAMES = frozenset(
    ("default", "alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx", "sage")
) | {"shimmer", "verse"}
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_FILE_BYTES = 2**20  # over twice the longest voice
_LOCK_TIMEOUT_S = 10
_HEAD = re.compile(rb'{"format":%d,"created":(\d+),"crc32":\d+,"pcm16":"' % FORMAT)
_THREAD = FairExecutor("voices")

T = TypeVar("T")


class UnknownVoiceError(BadInputError):
    def __init__(self, name: str) -> None:
        super().__init__(f"There is no voice called {quoted(name)}. GET /v1/voices lists them.")


class VoiceExistsError(BadInputError):
    pass


class StorageError(BadInputError):
    """The disk failed. It is a `BadInputError` so that a call handles it like an unknown voice."""


@dataclass(frozen=True)
class Voice:
    name: str
    seconds: float | None = None
    created: int | None = None
    problem: str | None = None  # why it cannot be used


def check_name(name: str) -> str:
    """Checks a new voice's name. Returns it in lower case, since some file systems ignore case."""
    if not _NAME.fullmatch(name):
        raise BadInputError(
            f"{quoted(name)} cannot name a voice. Use 1 to 64 of a-z, 0-9, - and _, and begin with a letter or digit."
        )
    if name.lower() in DEFAULT_NAMES:
        raise BadInputError(f"{quoted(name)} means the default voice. Choose another name.")
    return name.lower()


class Voices:
    """Each owner has separate voices. Every method raises `BadInputError` or one of its subclasses above."""

    def __init__(self, data_dir: Path | None = None) -> None:
        self._root = data_folder(data_dir) / "voices"

    async def read(self, owner: str, name: str) -> Samples | None:
        """None for a name of the default voice."""
        if name.lower() in DEFAULT_NAMES:
            return None
        return (await _on_disk("read", lambda: _load(self._path(owner, name))))[1]

    async def all(self, owner: str) -> list[Voice]:
        return await _on_disk("listed", lambda: [_describe(path) for path in _files(self._folder(owner))])

    async def add(self, owner: str, name: str, clip: Samples) -> Voice:
        path = self._path(owner, check_name(name))
        return await _on_disk("saved", lambda: _save(path, checked_voice(clip)))

    async def delete(self, owner: str, name: str) -> None:
        if name.lower() in DEFAULT_NAMES:
            raise BadInputError("The default voice cannot be deleted.")

        def delete() -> None:
            try:
                self._path(owner, name).unlink()
            except FileNotFoundError:
                raise UnknownVoiceError(name) from None

        await _on_disk("deleted", delete)

    def _folder(self, owner: str) -> Path:
        return self._root / (hashlib.sha256(owner.encode(errors="surrogatepass")).hexdigest() if owner else "open")

    def _path(self, owner: str, name: str) -> Path:
        if not _NAME.fullmatch(name):
            raise UnknownVoiceError(name)
        return self._folder(owner) / f"{name.lower()}.json"


async def _on_disk(done: str, work: Callable[[], T]) -> T:
    try:
        return await asyncio.get_running_loop().run_in_executor(_THREAD, work)
    except OSError as error:  # its own text would show the server's paths
        cause = error.strerror or "it is locked"
        raise StorageError(f"Voices cannot be {done} in the server's data folder (--data-dir): {cause}.") from error


def _files(folder: Path) -> list[Path]:
    try:
        paths = sorted(folder.iterdir())
    except FileNotFoundError:
        return []
    return [path for path in paths if _NAME.fullmatch(path.stem) and path.name == f"{path.stem.lower()}.json"]


def _describe(path: Path) -> Voice:
    """From the two ends of a file that is laid out as `_save` does it. Any other is read whole, for its problem."""
    try:
        with path.open("rb") as file:
            if head := _HEAD.match(file.read(128)):
                end = file.seek(-4, os.SEEK_END)
                tail, characters = file.read(), end + 2 - head.end()
                if tail.endswith(b'"}') and characters % 4 == 0:
                    samples = (characters // 4 * 3 - tail.count(b"=")) // 2
                    return Voice(path.stem, samples / INPUT_RATE, int(head[1]))
        return _load(path)[0]
    except BadInputError as error:
        return Voice(path.stem, problem=str(error))
    except OSError as error:
        return Voice(path.stem, problem=f"The voice's file cannot be read: {error.strerror}.")


def _load(path: Path) -> tuple[Voice, Samples]:
    try:
        with path.open("rb") as file:
            record = orjson.loads(file.read(_FILE_BYTES))
        if (version := record["format"]) == FORMAT:
            data = base64.b64decode(record["pcm16"], validate=True)
            if zlib.crc32(data) == record["crc32"]:
                clip = checked_voice(decode_pcm16(data))
                return Voice(path.stem, len(clip) / INPUT_RATE, int(record["created"])), clip
    except FileNotFoundError:
        raise UnknownVoiceError(path.stem) from None
    except (ValueError, TypeError, KeyError):
        version = None
    if isinstance(version, int) and version > FORMAT:
        raise BadInputError(
            f"The voice {path.stem!r} has format {version}, and this server reads up to {FORMAT}. Upgrade the server."
        )
    raise BadInputError(f"The file of the voice {path.stem!r} is damaged. Delete the voice and add it again.")


def _save(path: Path, clip: Samples) -> Voice:
    data, created = encode_pcm16(clip), int(time.time())
    record = {"format": FORMAT, "created": created, "crc32": zlib.crc32(data), "pcm16": base64.b64encode(data).decode()}
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(path.parent / ".lock", timeout=_LOCK_TIMEOUT_S):  # two servers may share the folder
        if path.exists():
            raise VoiceExistsError(f"There is a voice called {path.stem!r} already. Delete it, or choose another name.")
        if len(_files(path.parent)) >= limits.VOICES:
            raise BadInputError(f"The limit of {limits.VOICES} voices is reached. Delete one first.")
        temporary = path.parent / ".draft"
        try:
            with temporary.open("wb") as file:
                file.write(orjson.dumps(record))
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    return Voice(path.stem, len(clip) / INPUT_RATE, created)
