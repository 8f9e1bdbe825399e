"""An object in a process of its own, whose methods the server calls. A thread would share its interpreter."""

import asyncio
import logging
import os
import socket
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from duplex_model.errors import EngineFaultError, StartupError
from duplex_server.ipc.channel import SocketChannel
from duplex_server.ipc.process import SWITCH_INTERVAL_S, ChildProcess, run_child
from duplex_server.ipc.rpc import Peer

log = logging.getLogger(__name__)

_RESTART_S = 1.0
_LOAD_S = 120.0
_IDLE_NICENESS = 19


class ModelWorker(Protocol):
    """What a pool needs of a `Worker`."""

    ready: asyncio.Event

    async def call(self, method: str, *arguments: object) -> Any: ...

    async def kill(self) -> None: ...

    def usage(self) -> tuple[float, int]: ...


class Worker:
    def __init__(self, title: str, make: Callable[[], object]) -> None:
        """`make` must survive pickling."""
        self._title, self._make = title, make
        self._process: ChildProcess | None = None
        self.ready = asyncio.Event()

    async def start(self, timeout_s: float | None = None) -> None:
        """Raises `StartupError`."""
        self._peer, timeout_s = Peer(), timeout_s or _LOAD_S
        process = ChildProcess(self._title, self._peer.channel, self._on_exit)
        await process.spawn(__name__)
        self._process = process
        try:
            await asyncio.wait_for(self._peer.call("load", self._make), timeout_s)
        except TimeoutError:
            raise StartupError(f"{self._title} did not load within {timeout_s:g} s.", "Check the disk.") from None
        except EngineFaultError as error:
            raise StartupError(str(error), "Check the messages above and the free memory.") from None
        self.ready.set()

    async def keep_alive(self) -> None:
        """Starts the process again whenever it dies. Meanwhile every call fails at once."""
        while self._process:
            log.error("%s It is started again.", await self._process.wait())
            await asyncio.sleep(_RESTART_S)
            try:
                await self.start()
            except StartupError as error:
                log.error("%s", error)
                await self.kill()

    async def kill(self) -> None:
        self.ready.clear()
        if self._process:
            await self._process.kill()

    def died_of(self, signal_number: int) -> bool:
        return self._process is not None and self._process.exit_code == -signal_number

    def usage(self) -> tuple[float, int]:
        """The cores that it has used since the last time, and its resident bytes."""
        return self._process.usage() if self._process else (0, 0)

    async def call(self, method: str, *arguments: object) -> Any:
        """Raises `EngineFaultError` if the method fails, or the process."""
        if not self.ready.is_set():
            raise EngineFaultError(f"{self._title} is not running.")
        return await self._peer.call(method, *arguments)

    def _on_exit(self, ending: str) -> None:
        self.ready.clear()
        self._peer.disconnect(ending)


def vitals_of(name: str, workers: Iterable[ModelWorker]) -> dict[str, float]:
    uses = [worker.usage() for worker in workers]
    return {
        f"{name}_cpu_cores": round(sum(cores for cores, _ in uses), 3),
        f"{name}_used_bytes": sum(size for _, size in uses),
    }


def yield_cpu(niceness: int = _IDLE_NICENESS) -> None:
    """Lowers this process's priority. Linux may schedule each session as a group, and then only the group's counts."""
    os.nice(niceness)
    with suppress(OSError, AttributeError):
        if niceness == _IDLE_NICENESS:
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        Path("/proc/self/autogroup").write_text(str(niceness))


class _Loader:
    def __init__(self) -> None:
        self.peer = Peer(self)

    def load(self, make: Callable[[], object]) -> None:
        self.peer.served = make()


async def _serve(end: socket.socket, _: SocketChannel) -> None:
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    channel = _Loader().peer.channel
    await channel.connect(end)
    await channel.lost.wait()


if __name__ == "__main__":
    run_child(_serve)
