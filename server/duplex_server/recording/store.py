"""The folder of recordings, with a writer thread and a retention thread."""

import asyncio
import errno
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from duplex_model.engine import EngineInfo
from duplex_model.errors import StartupError
from duplex_server.events import Start, public_facts
from duplex_server.media.voices import default_data_dir
from duplex_server.options import ServerOptions
from duplex_server.recording import layout
from duplex_server.recording.recorder import Backlog, Recorder
from duplex_server.recording.retention import Retention
from duplex_server.recording.writer import Writer

log = logging.getLogger(__name__)

WRITE_EVERY_S = 1.0
SWEEP_EVERY_S = 60.0
CLOSE_TIMEOUT_S = 5.0
_SWEEP_AFTER_SHARE = 0.02  # of the size limit, newly written
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class Recordings:
    """Does nothing without `--record`. Its threads are daemons, so a hung disk cannot block the server's exit."""

    def __init__(self, options: ServerOptions, on_failure: Callable[[], object]) -> None:
        self.on = options.record
        self.root = Path(os.path.expanduser(options.data_dir or default_data_dir())) / "recordings"  # noqa: PTH111
        self._on_failure, self._max_bytes = on_failure, options.record_gib * 2**30
        self._retention = Retention(self.root, options.record_days * 86_400, self._max_bytes)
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
            threading.Thread(target=self._retention_loop, name="retention", daemon=True).start()
            log.info("Every call is recorded in %s", self.root)

    async def close(self) -> None:
        self._closing.set()
        self._sweep_due.set()
        if self._writer_thread.is_alive():
            await asyncio.to_thread(self._writer_thread.join, CLOSE_TIMEOUT_S)
        if self._writer_thread.is_alive():
            log.error("The disk does not answer, so the ends of %d recordings are lost.", len(self._recorders))

    def begin(self, call_id: str, key_name: str, engine: EngineInfo, start: Start) -> Recorder:
        began = datetime.now(UTC)
        name = layout.folder_name(began, call_id)
        header = {
            "call": call_id,
            "began": began.isoformat(timespec="milliseconds"),
            "protocol": "openai" if start.speech_events else "openbmb",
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
