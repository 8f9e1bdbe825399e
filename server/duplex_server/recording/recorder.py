"""Queues one call's requests and events on the event loop, for the writer thread to store."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from duplex_model.engine import Audio, Frames, Notice
from duplex_server.events import Answer, Ended, Event, Pause, Played, Request, Start
from duplex_server.recording.writer import RECORDED_TYPES, Stopped, TimedItem, Writer
from duplex_server.telemetry import logs

log = logging.getLogger(__name__)

CALL_BACKLOG_BYTES = 64 * 2**20
ALL_BACKLOG_BYTES = 256 * 2**20
_ITEM_BYTES = 400  # the overhead of an item's Python objects
_SKIPPED_REQUESTS = frozenset((Notice, Pause, Start))  # two come back as events, and a second start is ignored


@dataclass
class Backlog:
    """Bytes that are waiting to be written. Only one thread changes each count."""

    queued: int = 0
    done: int = 0

    @property
    def size(self) -> int:
        return self.queued - self.done


class Recorder:
    """An `Observer` that records its call. If the disk falls behind, the recording stops and the call goes on."""

    def __init__(self, call_id: str, writer: Writer, shared: Backlog, on_failure: Callable[[], object]) -> None:
        self._call_id, self._writer, self._on_failure = call_id, writer, on_failure
        self._own, self._shared = Backlog(), shared
        self._clock = asyncio.get_running_loop().time
        self._began_s = self._clock()
        self._items: deque[tuple[TimedItem, int]] = deque()
        self._queueing = True
        self._written_s = 0.0
        self._failure: str | None = None
        self._lock = threading.Lock()  # never held during disk I/O
        self.closed = False

    @property
    def has_work(self) -> bool:
        return bool(self._items)

    def on_request(self, request: Request) -> None:
        if type(request) not in _SKIPPED_REQUESTS:
            self.add(request)

    def on_event(self, event: Event) -> None:
        self.add(event)

    def add(self, item: object) -> None:
        if type(item) not in RECORDED_TYPES:
            return
        size = _ITEM_BYTES + _content_bytes(item)
        if self._own.size + size > CALL_BACKLOG_BYTES or self._shared.size + size > ALL_BACKLOG_BYTES:
            self.stop("The disk is not keeping up.")
        with self._lock:
            if self._queueing:
                self._own.queued += size
                self._shared.queued += size
                self._items.append(((self._clock() - self._began_s, item), size))
                self._queueing = not isinstance(item, Ended)

    def stop(self, reason: str) -> None:
        """Thread-safe. Items that are already queued are still written."""
        with self._lock:
            if not self._queueing:
                return
            self._queueing, self._failure = False, reason
        self._report(reason)

    def write(self) -> int:
        """Writes the queued items, on the writer thread. Returns the number of bytes."""
        with self._lock:
            items, self._items, last = self._items, deque(), not self._queueing
        batch, written = [timed for timed, _ in items], 0
        if last and self._failure:
            batch.append((batch[-1][0] if batch else self._written_s, Stopped(self._failure)))
        try:
            written = self._writer.write(batch)
            self._written_s = batch[-1][0] if batch else self._written_s
        except Exception as error:  # the thread serves other calls too
            with self._lock:
                last, self._queueing = True, False
                items += self._items
                self._items.clear()
            if not self._failure:
                self._report(f"{error.strerror}." if isinstance(error, OSError) else f"{type(error).__name__}.")
        size = sum(size for _, size in items)
        self._own.done += size
        self._shared.done += size
        if last:
            self._writer.close()
            self.closed = True
        return written

    def _report(self, reason: str) -> None:
        self._on_failure()
        log.error("The recording has stopped, and the call goes on. %s", reason, extra=logs.fields(call=self._call_id))


def _content_bytes(item: object) -> int:
    if type(item) is Audio:  # the common case
        return item.samples.nbytes
    match item:
        case Played():
            return 0
        case Answer(chunk=chunk):
            return len(chunk.text) + (0 if chunk.audio is None else chunk.audio.nbytes) if chunk else 0
        case Frames(images):
            return sum(map(len, images))
        case Start(options):
            clips = sum(getattr(clip, "nbytes", 0) for clip in (options.voice, options.speech_voice))
            return clips + len(repr((options.system_prompt, options.settings, options.tools)))
    return len(repr(item))
