"""A child process of the server, as its parent sees it and as it runs itself."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

import psutil
import uvloop

from duplex_model.errors import StartupError
from duplex_server.ipc.channel import Channel, SocketChannel
from duplex_server.telemetry import logs

# Worker threads share the interpreter with the event loop, and by default would wait 5 ms for it.
SWITCH_INTERVAL_S = 0.0002
_EXIT_TIMEOUT_S = 5.0
_KILL_TIMEOUT_S = 30.0


class ChildProcess:
    sockets: SocketChannel
    _process: asyncio.subprocess.Process
    _watcher: asyncio.Task[str]
    _measured: psutil.Process | None = None

    def __init__(self, title: str, channel: Channel, on_exit: Callable[[str], None]) -> None:
        """`on_exit` is given a sentence on how the process ended."""
        self._title, self._channel, self._on_exit = title, channel, on_exit

    async def spawn(self, module: str) -> None:
        """Runs a `module` that calls `run_child`. Raises `StartupError`."""
        try:
            await self._spawn(module)
        except OSError as error:
            cause = f"{self._title} could not be started: {error.strerror}."
            raise StartupError(cause, "Check the free memory, and the limits on processes and open files.") from None
        self._watcher = asyncio.create_task(self._watch())

    @property
    def exit_code(self) -> int | None:
        return self._process.returncode

    async def wait(self) -> str:
        """Waits for the process to end, and says how it did."""
        return await asyncio.shield(self._watcher)

    def usage(self) -> tuple[float, int]:
        """The cores that it has used since the last time, and its resident bytes."""
        with suppress(psutil.Error):
            if self._process.returncode is None:
                self._measured = self._measured or psutil.Process(self._process.pid)
                return self._measured.cpu_percent() / 100, self._measured.memory_info().rss
        return 0, 0

    async def close(self) -> None:
        self._channel.close()  # which asks the process to finish and exit
        try:
            await asyncio.wait([self._watcher], timeout=_EXIT_TIMEOUT_S)
        finally:
            await self.kill()

    async def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                self._process.kill()
        await asyncio.wait([self._watcher], timeout=_KILL_TIMEOUT_S)  # one that is stuck in a driver may never end

    async def _spawn(self, module: str) -> None:
        messages, their_messages = socket.socketpair()
        sockets, their_sockets = socket.socketpair(type=socket.SOCK_DGRAM)
        with their_messages, their_sockets:
            descriptors = their_messages.fileno(), their_sockets.fileno()
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", module, *map(str, descriptors)),
                pass_fds=descriptors,
                stdin=subprocess.PIPE,  # never written: it closes when this process is gone
                # numpy's products here are small, and its threads would spin on every core after each.
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C reaches the parent alone, which closes the calls first
            )
        self.sockets = SocketChannel(sockets)
        await self._channel.connect(messages)

    async def _watch(self) -> str:
        code = await self._process.wait()
        if code >= 0:
            ending = f"{self._title} exited with code {code}."
        elif -code == signal.SIGKILL:
            ending = f"{self._title} was killed, which often means that the machine ran out of memory."
        else:
            ending = f"{self._title} died of signal {-code} ({signal.strsignal(-code)})."
        self._channel.close()
        self.sockets.close()
        self._on_exit(ending)
        return ending


def run(main: Coroutine[Any, Any, None]) -> None:
    """Starts the log and the event loop of any of the program's processes."""
    logs.start()
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.run(main)


def run_child(serve: Callable[[socket.socket, SocketChannel], Awaitable[None]]) -> None:
    """`serve` gets the child's end of the `Channel`, and its `SocketChannel`."""

    def exit_with_parent() -> None:  # in a thread, because loading may hold the loop for minutes
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    async def main() -> None:
        messages, sockets = (socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:])
        messages.set_inheritable(False)
        sockets.set_inheritable(False)
        await serve(messages, SocketChannel(sockets))

    # A service manager signals every process at once. The parent stops this one after its calls have ended.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is the parent's, for its results
    threading.Thread(target=exit_with_parent, daemon=True).start()
    run(main())
