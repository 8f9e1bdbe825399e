"""Records calls: each queues its events on the event loop, one thread writes them, and another deletes old ones."""

import asyncio
import errno
import logging
import math
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from duplex_model.engine import Audio, EngineInfo, Frames, Notice
from duplex_model.errors import StartupError
from duplex_server.events import Answer, Ended, Event, Pause, Played, Request, Start, public_facts
from duplex_server.options import ServerOptions
from duplex_server.options.data_dir import data_folder
from duplex_server.recording import layout
from duplex_server.recording.retention import DAY_S, Retention
from duplex_server.recording.writer import RECORDED_TYPES, Stopped, TimedItem, Writer
from duplex_server.telemetry import logs

log = logging.getLogger(__name__)

KEEP_DAYS = 7
WRITE_EVERY_S = 1.0
SWEEP_EVERY_S = 60.0
CLOSE_TIMEOUT_S = 5.0
_SWEEP_AFTER_SHARE = 0.02  # of the size limit, newly written
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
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


class Recordings:
    """Without `--record`, it only deletes recordings that have expired.

    Its threads are daemons, so a hung disk cannot block the server's exit.
    """

    def __init__(self, options: ServerOptions, on_failure: Callable[[], object]) -> None:
        self.on = options.record
        self.root = data_folder(options.data_dir) / "recordings"
        self._on_failure, self._max_bytes = on_failure, options.record_gib * 2**30
        self._keep_days = options.record_days or KEEP_DAYS
        limits = (options.record_days or math.inf) * DAY_S, self._max_bytes, self._keep_days * DAY_S
        self._retention = Retention(self.root, *limits) if self.on else Retention(self.root)
        self._recorders: dict[str, Recorder] = {}
        self._backlog = Backlog()
        self._unswept_bytes = 0
        self._closing, self._sweep_due = threading.Event(), threading.Event()
        self._writer_thread = threading.Thread(target=self._write_loop, name="recording", daemon=True)

    async def start(self) -> None:
        """Raises `StartupError`."""
        if self.on:
            await asyncio.to_thread(self._prepare)
            self._writer_thread.start()
            log.info("Every call is recorded in %s", self.root)
        else:
            self._sweep_due.set()
        threading.Thread(target=self._retention_loop, name="retention", daemon=True).start()

    async def close(self) -> None:
        self._closing.set()
        self._sweep_due.set()
        if self._writer_thread.is_alive():
            await asyncio.to_thread(self._writer_thread.join, CLOSE_TIMEOUT_S)
        if self._writer_thread.is_alive():
            log.error("The disk does not answer, so the ends of %d recordings are lost.", len(self._recorders))

    def begin(self, call_id: str, key_name: str, protocol: str, engine: EngineInfo, start: Start) -> Recorder:
        began = datetime.now(UTC)
        name = layout.folder_name(began, call_id)
        header = {
            "call": call_id,
            "began": began.isoformat(timespec="milliseconds"),
            "keep_days": self._keep_days,
            "protocol": protocol,
            "key_name": key_name or None,
            "engine": public_facts(engine),
        }
        recorder = Recorder(call_id, Writer(self.root / name, header), self._backlog, self._on_failure)
        recorder.add(start)
        if recorder.has_work:  # otherwise calls would accumulate here while the disk hangs
            self._recorders[name] = recorder
        return recorder

    def _prepare(self) -> None:
        self._retention.sweep(time.time())
        try:
            self.root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.root.mkdir(mode=0o700, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.root, buffering=0) as probe:
                probe.write(b"\n")
        except OSError as error:
            cause = f"Recordings cannot be written in {self.root}: {error.strerror}."
            if error.errno not in _DISK_FULL:
                fix = "Give --data-dir a folder that this user may write in, or leave out --record."
                raise StartupError(cause, fix) from error
            log.error("%s Calls are served, and are recorded once there is room.", cause)

    def _write_loop(self) -> None:
        """Spreads the calls' writes over each second, so that they do not delay the event loop all at once."""
        while not self._closing.is_set():
            names, began_s = list(self._recorders), time.monotonic()
            for position, name in enumerate(names, 1):
                self._write(name)
                self._closing.wait(began_s + WRITE_EVERY_S * position / len(names) - time.monotonic())
            if not names:
                self._closing.wait(WRITE_EVERY_S)
        for name in list(self._recorders):
            self._recorders[name].stop("The server has stopped.")
            self._write(name)

    def _write(self, name: str) -> None:
        self._unswept_bytes += (recorder := self._recorders[name]).write()
        if recorder.closed:
            del self._recorders[name]
        if self._unswept_bytes > self._max_bytes * _SWEEP_AFTER_SHARE:
            self._unswept_bytes = 0
            self._sweep_due.set()

    def _retention_loop(self) -> None:
        while not self._closing.is_set():
            self._sweep_due.wait(SWEEP_EVERY_S)
            self._sweep_due.clear()
            for name in self._retention.sweep(time.time()):
                if recorder := self._recorders.get(name):
                    recorder.stop("The recordings are over the limit of --record-gib.")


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
