"""Deletes recordings that are too old, or too many. Any number of servers may do so in one folder."""

import fcntl
import logging
import os
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from duplex_server.recording import layout

log = logging.getLogger(__name__)

_FIRST_LINE_BYTES = 2**16
_BEGINNING_S = 60  # a recording without a first line may be about to get it


class _Found(NamedTuple):
    written_at: float
    name: str
    size: int
    in_progress: bool
    key_name: str


def _worth_keeping(found: _Found) -> tuple[bool, float, str]:
    return found.in_progress, -found.size if found.in_progress else found.written_at, found.name


class Retention:
    def __init__(self, root: Path, most_s: float, most_bytes: float) -> None:
        self._root, self._most_s, self._most_bytes = root, most_s, most_bytes
        self._finished: dict[str, _Found] = {}  # these no longer change, so each is measured once
        self._undeletable: set[str] = set()

    def sweep(self, now: float) -> list[str]:
        """Returns the recordings in progress that must stop to make room. Never raises."""
        found = self._list(now)
        self._finished = {each.name: each for each in found if not each.in_progress}
        self._undeletable &= self._finished.keys()
        too_old = [each.name for each in self._finished.values() if now - each.written_at > self._most_s]
        gone = {name for name in too_old if self._delete(name)}
        return self._make_room([each for each in found if each.name not in gone])

    def _make_room(self, found: list[_Found]) -> list[str]:
        """It is always taken from the key that holds the most, so one within an equal share loses nothing."""
        held: Counter[str] = Counter()
        piles: defaultdict[str, list[_Found]] = defaultdict(list)  # the next to go is the last
        for each in sorted(found, key=_worth_keeping, reverse=True):
            held[each.key_name] += each.size
            piles[each.key_name].append(each)
        stopping, stuck_bytes = [], 0
        while held.total() + stuck_bytes > self._most_bytes and any(piles.values()):
            each = piles[max((name for name in piles if piles[name]), key=held.__getitem__)].pop()
            if not each.in_progress:
                stuck_bytes += 0 if self._delete(each.name) else each.size
            elif held.total() > self._most_bytes:
                stopping.append(each.name)
            else:  # what cannot be deleted stops no recording
                continue
            held[each.key_name] -= each.size
        return stopping

    def _list(self, now: float) -> list[_Found]:
        try:
            names = os.listdir(self._root)  # noqa: PTH208 (there may be very many)
        except OSError:
            return []
        found = (self._finished.get(name) or self._measure(name, now) for name in names)
        return [each for each in found if each]

    def _measure(self, name: str, now: float) -> _Found | None:
        """None for anything that is not a recording of this format."""
        folder = self._root / name
        try:
            if not layout.NAME.fullmatch(name) or folder.is_symlink():
                return None
            with os.fdopen(os.open(folder / layout.EVENTS, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                head = file.readline(_FIRST_LINE_BYTES)
                if not layout.MAGIC.startswith(head[: len(layout.MAGIC)]):
                    return None
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    locked = False
                except BlockingIOError:
                    locked = True
                status = os.fstat(file.fileno())
            size = status.st_size
            for media in layout.MEDIA:
                with suppress(FileNotFoundError):
                    size += (folder / media).lstat().st_size
        except OSError:
            return None
        in_progress = locked or (not head and now - status.st_mtime < _BEGINNING_S)
        header = layout.unsealed(head.removesuffix(b"\n")) or {}
        return _Found(status.st_mtime, name, size, in_progress, str(header.get("key_name") or ""))

    def _delete(self, name: str) -> bool:
        """Whatever else has been put in the folder stays, and the folder with it."""
        folder = self._root / name
        try:
            for file in (*layout.MEDIA, layout.EVENTS):  # what marks it as a recording goes last
                (folder / file).unlink(missing_ok=True)
        except OSError as error:
            if name not in self._undeletable:
                log.error("The recording %s is due to be deleted, and cannot be: %s.", name, error.strerror)
            self._undeletable.add(name)
            return False
        with suppress(OSError):
            folder.rmdir()
        del self._finished[name]
        return True
