"""Deletes recordings beyond the age and size limits. Several servers may share one folder."""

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
_FIRST_LINE_GRACE_S = 60  # a new recording counts as in progress for this long before its first line


class _Stored(NamedTuple):
    written_at: float
    name: str
    size: int
    in_progress: bool
    key_name: str


def _deletion_order(stored: _Stored) -> tuple[bool, float, str]:
    return stored.in_progress, -stored.size if stored.in_progress else stored.written_at, stored.name


class Retention:
    def __init__(self, root: Path, max_age_s: float, max_bytes: float) -> None:
        self._root, self._max_age_s, self._max_bytes = root, max_age_s, max_bytes
        self._finished: dict[str, _Stored] = {}  # these no longer change, so each is measured once
        self._undeletable: set[str] = set()

    def sweep(self, now: float) -> list[str]:
        """Returns the recordings in progress that must stop to make room. Never raises."""
        stored = self._list(now)
        self._finished = {each.name: each for each in stored if not each.in_progress}
        self._undeletable &= self._finished.keys()
        too_old = [each.name for each in self._finished.values() if now - each.written_at > self._max_age_s]
        gone = {name for name in too_old if self._delete(name)}
        return self._make_room([each for each in stored if each.name not in gone])

    def _make_room(self, stored: list[_Stored]) -> list[str]:
        """Always deletes from the key that holds the most, so a key within an equal share loses nothing."""
        held: Counter[str] = Counter()
        by_key: defaultdict[str, list[_Stored]] = defaultdict(list)  # the last is deleted first
        for each in sorted(stored, key=_deletion_order, reverse=True):
            held[each.key_name] += each.size
            by_key[each.key_name].append(each)
        stopping, undeletable_bytes = [], 0
        while held.total() + undeletable_bytes > self._max_bytes and any(by_key.values()):
            each = by_key[max((name for name in by_key if by_key[name]), key=held.__getitem__)].pop()
            if not each.in_progress:
                undeletable_bytes += 0 if self._delete(each.name) else each.size
            elif held.total() > self._max_bytes:
                stopping.append(each.name)
            else:  # an undeletable recording is no reason to stop a live one
                continue
            held[each.key_name] -= each.size
        return stopping

    def _list(self, now: float) -> list[_Stored]:
        try:
            names = os.listdir(self._root)  # noqa: PTH208 (there may be very many)
        except OSError:
            return []
        stored = (self._finished.get(name) or self._measure(name, now) for name in names)
        return [each for each in stored if each]

    def _measure(self, name: str, now: float) -> _Stored | None:
        """None for anything that is not a recording of a known format."""
        folder = self._root / name
        try:
            if not layout.NAME.fullmatch(name) or folder.is_symlink():
                return None
            with os.fdopen(os.open(folder / layout.EVENTS, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                head = file.readline(_FIRST_LINE_BYTES)
                if not layout.may_be_header(head):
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
        in_progress = locked or (not head and now - status.st_mtime < _FIRST_LINE_GRACE_S)
        header = layout.decode_line(head.removesuffix(b"\n")) or {}
        return _Stored(status.st_mtime, name, size, in_progress, str(header.get("key_name") or ""))

    def _delete(self, name: str) -> bool:
        """Deletes only the recording's own files. The folder stays if it holds any others."""
        folder = self._root / name
        try:
            for file in (*layout.MEDIA, layout.EVENTS):  # the file that identifies a recording is deleted last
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
