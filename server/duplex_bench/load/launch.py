"""Starts a server on loopback for the runs, watches what it costs, and stops it."""

import os
import re
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from itertools import pairwise
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import Any

import psutil
import pynvml

from duplex_bench.client.address import Address
from duplex_bench.errors import BenchError
from duplex_bench.results.report import Launch

KEY_VARIABLE = "DUPLEX_API_KEY"
STOP_TIMEOUT_S = 20.0
_INTERVAL_S = 0.25
_LOADING_INTERVAL_S = 0.05  # loading has brief peaks


def server_at(
    url: str | None, flags: Sequence[str], key: str | None = None
) -> AbstractContextManager[tuple[Address, Launch | None]]:
    """The running server at `url`, or else one that is started on entering."""
    if url is None:
        return launched_server(flags, key=key)
    if flags:
        shown = " ".join(without_secrets(flags))
        raise BenchError(f"The server at --url is already running, so it cannot take {shown}.")
    return nullcontext((Address.parse(url, key), None))


@contextmanager
def launched_server(
    flags: Sequence[str], variables: Mapping[str, str] | None = None, key: str | None = None
) -> Iterator[tuple[Address, Launch]]:
    """Yields once the server is ready. All that it prints goes to standard error."""
    # The last value of a flag wins, so neither `flags` nor a DUPLEX_ variable can open it to the network.
    local = "--host", "127.0.0.1", "--port", "0", "--drain-seconds", "0", "--no-call-log"
    command = [sys.executable, "-m", "duplex_server", *flags, *local]
    gpu_before = _gpu_used_bytes()
    launch, started_s, stopping = Launch(without_secrets(flags)), time.perf_counter(), threading.Event()
    env = {**os.environ, **(variables or {})}
    process = Popen(command, env=env, stdin=DEVNULL, stdout=PIPE, text=True, errors="replace")
    assert process.stdout is not None
    try:
        watched = psutil.Process(process.pid), launch, gpu_before, stopping
        threading.Thread(target=_watch, args=watched, daemon=True).start()
        for line in process.stdout:
            sys.stderr.write(line)
            if "ready at https://" in line:
                raise BenchError("The server that it starts must serve plain HTTP: leave out --share and --tls-cert.")
            if found := re.search(r"http://127\.0\.0\.1:[1-9]\d*", line):
                break
        else:
            raise BenchError(f"The server exited with status {process.wait()} before it was ready; see above.")
        launch.ready_s = round(time.perf_counter() - started_s, 3)
        threading.Thread(target=sys.stderr.writelines, args=(process.stdout,), daemon=True).start()
        yield Address.parse(found[0], _key_in(flags) or key or env.get(KEY_VARIABLE)), launch
    finally:
        stopping.set()
        _stop(process)


def without_secrets(flags: Sequence[str]) -> list[str]:
    """Hides keys, and an address's password and query."""
    secrets = r"(?<=api-key=).*|(?<=-secret=).*|(?<=-token=).*|(?<=://)[^/]*(?=@)|(?<=\?)[^/]*=.*"
    pairs = pairwise(["", *flags])
    return [
        "***" if before.endswith(("api-key", "-secret", "-token")) else re.sub(secrets, "***", flag)
        for before, flag in pairs
    ]


def _key_in(flags: Sequence[str]) -> str | None:
    joined = (f"{before}={flag}" if before == "--api-key" else flag for before, flag in pairwise(["", *flags]))
    keys = [flag.removeprefix("--api-key=") for flag in joined if flag.startswith("--api-key=")]
    return keys[-1] if keys else None


def tree_rss_bytes(root: psutil.Process) -> int:
    """Of a process and all its descendants. A page that they share counts once for each."""
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):  # it ended meanwhile
                total += process.memory_info().rss
    return total


def _watch(root: psutil.Process, launch: Launch, gpu_before: int | None, stopping: threading.Event) -> None:
    while not stopping.wait(_INTERVAL_S if launch.ready_s or gpu_before is None else _LOADING_INTERVAL_S):
        launch.peak_rss_bytes = max(launch.peak_rss_bytes, tree_rss_bytes(root))
        if gpu_before is not None and (used := _gpu_used_bytes()) is not None:
            launch.peak_gpu_bytes = max(launch.peak_gpu_bytes or 0, used - gpu_before)


def _stop(process: Popen[str]) -> None:
    """The engine has a process of its own, which would keep the GPU if only its parent were killed."""
    if process.poll() is not None:
        return
    descendants = psutil.Process(process.pid).children(recursive=True)
    try:
        process.terminate()
        with suppress(TimeoutExpired):
            process.wait(STOP_TIMEOUT_S)
    finally:
        process.kill()
        process.wait()
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()


@cache
def _gpus() -> list[Any]:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    return []


def _gpu_used_bytes() -> int | None:
    """Of all GPUs and all processes, since in a container NVML's process ids are not ours. None without a GPU."""
    with suppress(pynvml.NVMLError):
        return sum(pynvml.nvmlDeviceGetMemoryInfo(gpu).used for gpu in _gpus()) if _gpus() else None
    return None
