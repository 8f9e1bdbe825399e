"""Deletes recordings that have expired, or are beyond a server's limits. Several servers may share one folder."""

import fcntl
import logging
import math
import os
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import BinaryIO, NamedTuple

from duplex_server.recording import layout

log = logging.getLogger(__name__)

DAY_S = 86_400
_FIRST_LINE_BYTES = 2**16
_LAST_LINES_BYTES = 2**13
_FIRST_LINE_GRACE_S = 60  # a new recording counts as in progress for this long before its first line


class _Stored(NamedTuple):
    written_at: float
    name: str
    size: int
    in_progress: bool
    key_name: str
    expires_at: float | None  # None if it does not say


def _deletion_order(stored: _Stored) -> tuple[bool, float, str]:
    return stored.in_progress, -stored.size if stored.in_progress else stored.written_at, stored.name


class Retention:
    def __init__(
        self, root: Path, max_age_s: float = math.inf, max_bytes: float = math.inf, default_age_s: float = math.inf
    ) -> None:
        """A recording's own expiry always applies. `default_age_s` is for one that has none."""
        self._root, self._max_age_s, self._max_bytes, self._default_age_s = root, max_age_s, max_bytes, default_age_s
        self._finished: dict[str, _Stored] = {}  # these no longer change, so each is measured once
        self._undeletable: set[str] = set()

    def sweep(self, now: float) -> list[str]:
        """Returns the recordings in progress that must stop to make room. Never raises."""
        stored = self._list(now)
        self._finished = {each.name: each for each in stored if not each.in_progress}
        self._undeletable &= self._finished.keys()
        too_old = [each.name for each in self._finished.values() if now > self._due_at(each)]
        gone = {name for name in too_old if self._delete(name)}
        return self._make_room([each for each in stored if each.name not in gone])

    def _due_at(self, stored: _Stored) -> float:
        expires_at = stored.written_at + self._default_age_s if stored.expires_at is None else stored.expires_at
        return min(expires_at, stored.written_at + self._max_age_s)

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
                header = layout.decode_line(head.removesuffix(b"\n")) or {}
                expires_at = _expiry(header, file, status)
            size = status.st_size
            for media in layout.MEDIA:
                with suppress(FileNotFoundError):
                    size += (folder / media).lstat().st_size
        except OSError:
            return None
        in_progress = locked or (not head and now - status.st_mtime < _FIRST_LINE_GRACE_S)
        return _Stored(status.st_mtime, name, size, in_progress, str(header.get("key_name") or ""), expires_at)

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


def _expiry(header: layout.Entry, events: BinaryIO, status: os.stat_result) -> float | None:
    """It counts from the time of the last line, since a copy or a restored backup has a new modification time."""
    if not isinstance(days := header.get("keep_days"), int | float):
        return None
    events.seek(max(0, status.st_size - _LAST_LINES_BYTES))
    entries = filter(None, map(layout.decode_line, reversed(events.read(_LAST_LINES_BYTES).split(b"\n"))))
    ended_at = status.st_mtime
    with suppress(KeyError, TypeError, ValueError):
        ended_at = min(ended_at, datetime.fromisoformat(header["began"]).timestamp() + next(entries, {})["t"])
    return ended_at + days * DAY_S
