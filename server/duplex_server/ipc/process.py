"""A process of the server's own, and the link to it: from the parent's side, and from the child's."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress

from duplex_model.errors import StartupError
from duplex_server.ipc import runtime
from duplex_server.ipc.channel import Channel

_EXIT_TIMEOUT_S = 5.0
_KILL_TIMEOUT_S = 30.0


class ChildProcess:
    _process: asyncio.subprocess.Process
    _watcher: asyncio.Task[str]

    def __init__(self, title: str, link: Channel, on_exit: Callable[[str], None]) -> None:
        """`on_exit` is given a sentence on how the process ended."""
        self._title, self._link, self._on_exit = title, link, on_exit

    async def spawn(self, module: str) -> None:
        """Runs a `module` that calls `live`. Raises `StartupError`."""
        try:
            await self._spawn(module)
        except OSError as error:
            cause = f"{self._title} could not be started: {error.strerror}."
            raise StartupError(cause, "Check the free memory, and the limits on processes and open files.") from None
        self._watcher = asyncio.create_task(self._watch())

    async def _spawn(self, module: str) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", module, str(theirs.fileno())),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,  # never written: its closing tells the process that we are gone
                # numpy's products here are small, and its threads would spin on every core after each.
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C reaches us alone, and we say goodbye to the callers first
            )
        await self._link.connect(ours)

    async def wait(self) -> str:
        """Waits for the process to end, and says how it did."""
        return await asyncio.shield(self._watcher)

    async def close(self) -> None:
        self._link.close()  # which tells the process to finish and leave
        try:
            await asyncio.wait([self._watcher], timeout=_EXIT_TIMEOUT_S)
        finally:
            await self.kill()

    async def kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                self._process.kill()
        await asyncio.wait([self._watcher], timeout=_KILL_TIMEOUT_S)  # one that is stuck in a driver may never end

    async def _watch(self) -> str:
        code = await self._process.wait()
        if code >= 0:
            ending = f"{self._title} exited with code {code}."
        elif -code == signal.SIGKILL:
            ending = f"{self._title} was killed, which often means that the machine ran out of memory."
        else:
            ending = f"{self._title} died of signal {-code} ({signal.strsignal(-code)})."
        self._link.close()
        self._on_exit(ending)
        return ending


def live(serve: Callable[[socket.socket], Awaitable[None]]) -> None:
    """The child's whole life. `serve` gets its end of the link."""

    def exit_with_parent() -> None:  # in a thread, because loading may hold the loop for minutes
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    async def main() -> None:
        end = socket.socket(fileno=int(sys.argv[1]))
        end.set_inheritable(False)
        await serve(end)

    # A service manager signals every process at once. The server stops this one after its goodbyes.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is the server's, for its results
    threading.Thread(target=exit_with_parent, daemon=True).start()
    runtime.run(main())
