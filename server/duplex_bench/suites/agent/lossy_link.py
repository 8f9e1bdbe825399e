"""A link with delay and loss in front of a server on loopback. It carries IP packets, so TCP resends what is lost.

What is sent to `FAR` leaves by a TUN device, and comes back readdressed to the loopback. Answers take the same way.
"""

import fcntl
import os
import random
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue

from duplex_bench.errors import BenchError

NEAR, FAR = "10.7.0.1", "10.7.0.2"
_DEVICE = "lossy"
_TUNSETIFF, _PLAIN_TUN = 0x400454CA, 0x1001
_CHECKSUM_AT = {socket.IPPROTO_TCP: 16, socket.IPPROTO_UDP: 6}
_NEAR, _FAR, _LOOPBACK = map(socket.inet_aton, (NEAR, FAR, "127.0.0.1"))


@dataclass(frozen=True)
class LinkTrial:
    transport: str
    loss: float
    question: str
    answer: str
    right: bool
    latency_ms: int | None  # None: nothing was heard
    gaps: int


@dataclass
class Link:
    round_trip_s: float
    loss: float = 0  # in each direction
    _draw: random.Random = field(default_factory=lambda: random.Random(0))

    def carry(self, device: int) -> None:
        """Runs until the process ends."""
        on_the_way: SimpleQueue[tuple[float, bytes]] = SimpleQueue()

        def deliver() -> None:
            while True:
                due_at, packet = on_the_way.get()
                time.sleep(max(0, due_at - time.monotonic()))
                os.write(device, packet)

        threading.Thread(target=deliver, daemon=True).start()
        while True:
            packet = os.read(device, 2**16)
            if packet[0] == 0x45 and packet[9] in _CHECKSUM_AT and self._draw.random() >= self.loss:
                on_the_way.put((time.monotonic() + self.round_trip_s / 2, readdressed(packet)))


def readdressed(packet: bytes) -> bytes:
    old, changed = packet[12:20], bytearray(packet)
    changed[12:20] = new = _FAR + (_NEAR if old[:4] == _LOOPBACK else _LOOPBACK)
    for at in (10, 20 + _CHECKSUM_AT[packet[9]]):  # both are sums modulo 65,535 that include the addresses
        checksum = (int.from_bytes(packet[at : at + 2]) + int.from_bytes(old) - int.from_bytes(new)) % 0xFFFF
        changed[at : at + 2] = (checksum or 0xFFFF).to_bytes(2)
    return bytes(changed)


@contextmanager
def lossy_link(round_trip_s: float) -> Iterator[Link]:
    """Only in a network namespace that has no other use."""
    if not Path("/proc/net/route").exists() or len(Path("/proc/net/route").read_text().splitlines()) > 1:
        raise BenchError("This changes the network, so it needs an empty one. On Linux, put `unshare -rn` before it.")
    try:
        device = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", _DEVICE.encode(), _PLAIN_TUN))
        for command in ("link set lo up", f"address add {NEAR}/24 dev {_DEVICE}", f"link set {_DEVICE} up"):
            subprocess.run(["ip", *command.split()], check=True)
        Path(f"/proc/sys/net/ipv4/conf/{_DEVICE}/route_localnet").write_text("1")
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchError(f"The link needs /dev/net/tun and the program ip: {error}") from error
    threading.Thread(target=(link := Link(round_trip_s)).carry, args=(device,), daemon=True).start()
    yield link
