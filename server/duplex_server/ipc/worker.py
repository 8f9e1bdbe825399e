"""An object in a process of its own, whose methods the server calls. A thread would share its interpreter."""

import asyncio
import logging
import socket
import sys
from collections.abc import Callable
from typing import Any

from duplex_model.errors import EngineFaultError, StartupError
from duplex_server.ipc.channel import SocketChannel
from duplex_server.ipc.process import SWITCH_INTERVAL_S, ChildProcess, run_child
from duplex_server.ipc.rpc import Peer

log = logging.getLogger(__name__)

_RESTART_S = 1.0


class Worker:
    def __init__(self, title: str, make: Callable[[], object]) -> None:
        """`make` must survive pickling."""
        self._title, self._make = title, make
        self._process: ChildProcess | None = None
        self.ready = asyncio.Event()

    async def start(self) -> None:
        """Raises `StartupError`."""
        self._peer = Peer()
        process = ChildProcess(self._title, self._peer.channel, self._on_exit)
        await process.spawn(__name__)
        self._process = process
        try:
            await self._peer.call("load", self._make)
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
        if self._process:
            await self._process.kill()

    async def call(self, method: str, *arguments: object) -> Any:
        """Raises `EngineFaultError` if the method fails, or the process."""
        if not self.ready.is_set():
            raise EngineFaultError(f"{self._title} is not running.")
        return await self._peer.call(method, *arguments)

    def _on_exit(self, ending: str) -> None:
        self.ready.clear()
        self._peer.disconnect(ending)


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
