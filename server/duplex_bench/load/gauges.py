"""A server's memory, pools and tasks, and whether they stay as they were."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import psutil

from duplex_bench.client.address import Address, ask_status
from duplex_bench.load.launch import tree_rss_bytes

MEMORY, POOL, TASKS, BLOCKS = "_used_bytes", "_pool_share", "_tasks", "_blocks"
CACHED_VOICES = 8  # that an idle server keeps, so that its pools can be compared only once it has met as many
MIB = 2**20
_TIMEOUT_S = 40  # longer than a dropped call waits to be resumed
_POLL_S = 0.1


@dataclass(frozen=True)
class Check:
    name: str
    measured: str
    met: bool


class Gauges:
    """The server's vitals and its `calls`. On its own machine, also its processes."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._server = _server_process(address) if address.loopback else None
        self.sees_processes = self._server is not None

    def read(self) -> dict[str, float]:
        status = ask_status(self._address)
        return {**status.vitals, "calls": status.other_calls}

    def when_idle(self, calls: int = 0) -> dict[str, float]:
        """Waits until only `calls` are left, and then for new vitals. Each process takes them about once a second."""
        stale = self._first(lambda reading: reading["calls"] <= calls)
        counts = [name for name in stale if name.endswith(BLOCKS)]
        return self._first(lambda reading: all(reading.get(name) != stale[name] for name in counts))

    def idle_again(self, before: Mapping[str, float]) -> dict[str, float]:
        return self._first(lambda reading: back_to_idle(before, reading).met)

    def cpu_s(self) -> float:
        """That all the server's processes have taken so far, if it is on this machine."""
        processes = [self._server, *self._server.children(recursive=True)] if self._server else []
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    def rss_bytes(self) -> int:
        """Of all the server's processes, if it is on this machine."""
        return tree_rss_bytes(self._server) if self._server else 0

    def kill(self) -> None:
        """The server's other processes end with it."""
        if self._server:
            with suppress(psutil.NoSuchProcess):
                self._server.kill()

    def _first(self, wanted: Callable[[Mapping[str, float]], bool]) -> dict[str, float]:
        """Or the last, if none is."""
        deadline_s = time.monotonic() + _TIMEOUT_S
        while not wanted(reading := self.read()) and time.monotonic() < deadline_s:
            time.sleep(_POLL_S)
        return reading


def _server_process(address: Address) -> psutil.Process | None:
    port = urlsplit(address.http_url).port
    with suppress(psutil.Error, OSError):
        for each in psutil.net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port and each.pid:
                return psutil.Process(each.pid)
    return None


def flat_memory(early: Mapping[str, float], late: Mapping[str, float], allowed_bytes: int, when: str) -> Check:
    """A process that was there at only one of the two times fails it."""
    met, figures = True, []
    for name in dict.fromkeys(name for name in (*early, *late) if name.endswith(MEMORY)):
        before, after, label = early.get(name), late.get(name), name.removesuffix(MEMORY)
        if before is None or after is None:
            met = False
            figures.append(f"{label} came or went")
        else:
            met &= after - before <= allowed_bytes
            figures.append(f"{label} {after / MIB:,.0f} MiB ({(after - before) / MIB:+.1f})")
    name = f"No memory grows by over {allowed_bytes / MIB:g} MiB {when}"
    return Check(name, ", ".join(figures) or "nothing", met and bool(figures))


def back_to_idle(before: Mapping[str, float], after: Mapping[str, float]) -> Check:
    names = [name for name in before if name.endswith((POOL, TASKS)) or name == "calls"]
    left = [name for name in names if after.get(name, float("inf")) > before[name]]
    figures = ", ".join(f"{name} {before[name]:g} before and {after.get(name, float('nan')):g} after" for name in left)
    return Check("Calls, pools and tasks are back to idle", figures or f"all {len(names)} as before", not left)
