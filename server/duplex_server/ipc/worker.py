"""An object in a process of its own, whose methods the server calls. A thread would share its interpreter."""

import asyncio
import inspect
import itertools
import logging
import socket
import sys
from collections.abc import Callable
from typing import Any

from duplex_model.errors import EngineFaultError, StartupError
from duplex_server.ipc import runtime
from duplex_server.ipc.channel import Channel, Kind
from duplex_server.ipc.process import ChildProcess, live

log = logging.getLogger("duplex_server.ipc.worker")

_RESTART_S = 1.0


class Worker:
    """A process that dies is started again. Meanwhile whatever is asked of it fails at once."""

    def __init__(self, title: str, make: Callable[[], object]) -> None:
        """`make` must survive pickling."""
        self._title, self._make = title, make
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()
        self._process: ChildProcess | None = None
        self.ready = asyncio.Event()

    async def start(self) -> None:
        """Raises `StartupError`."""
        self._link = Channel(self._on_answer)
        process = ChildProcess(self._title, self._link, self._on_exit)
        await process.spawn(__name__)
        self._process = process
        try:
            await self._exchange(Kind.LOAD, self._make)
        except EngineFaultError as error:
            raise StartupError(str(error), "Check the messages above and the free memory.") from None
        self.ready.set()

    async def keep_alive(self) -> None:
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

    async def ask(self, method: str, *arguments: object) -> Any:
        """Raises `EngineFaultError` if the method fails, or the process."""
        if not self.ready.is_set():
            raise EngineFaultError(f"{self._title} is not running.")
        return await self._exchange(Kind.ITEM, (method, arguments))

    def tell(self, method: str, *arguments: object) -> None:
        if self.ready.is_set():
            self._link.send(Kind.ITEM, next(self._numbers), (method, arguments))

    def _exchange(self, kind: Kind, payload: object) -> asyncio.Future[Any]:
        number = next(self._numbers)
        self._link.send(kind, number, payload)
        self._waiting[number] = answer = asyncio.get_running_loop().create_future()
        return answer

    def _on_answer(self, kind: Kind, number: int, payload: Any) -> None:
        if (answer := self._waiting.pop(number, None)) and not answer.done():
            (answer.set_exception if kind is Kind.END else answer.set_result)(payload)

    def _on_exit(self, ending: str) -> None:
        self.ready.clear()
        for number in list(self._waiting):
            self._on_answer(Kind.END, number, EngineFaultError(ending))


class _Host:
    def __init__(self) -> None:
        self._link = Channel(self._on_message)
        self._hosted: object = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self, end: socket.socket) -> None:
        sys.setswitchinterval(runtime.SWITCH_INTERVAL_S)
        await self._link.connect(end)
        await self._link.lost.wait()

    def _on_message(self, kind: Kind, number: int, payload: Any) -> None:
        self._tasks.add(task := asyncio.create_task(self._answer(kind, number, payload)))
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, kind: Kind, number: int, payload: Any) -> None:
        try:
            if kind is Kind.LOAD:
                self._hosted, result = payload(), None
            else:
                result = getattr(self._hosted, payload[0])(*payload[1])
            self._link.send(Kind.ITEM, number, await result if inspect.isawaitable(result) else result)
        except StartupError as error:
            self._link.send(Kind.END, number, error)
        except Exception as error:  # the one who asked does without
            log.exception("A worker failed")
            self._link.send(Kind.END, number, EngineFaultError(f"A worker failed with {type(error).__name__}."))


if __name__ == "__main__":
    live(lambda end: _Host().run(end))
