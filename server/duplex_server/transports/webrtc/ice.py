"""Gives a call one UDP port, from which it sends only to a peer that has reached it with the answer's password.

With a relay the call also has an address on a TURN server, which admits only what that same server relays from a
caller. So no address in an offer is ever used, not even for a permission.
"""

import asyncio
import errno
import logging
import random
import re
import socket
from contextlib import suppress
from typing import Any, NamedTuple

from aioice import Candidate, Connection
from aioice.candidate import candidate_foundation, candidate_priority
from aioice.ice import StunProtocol
from aioice.stun import TransactionError

from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.telemetry import logs
from duplex_server.transports.rate_limiter import Bucket
from duplex_server.transports.webrtc.ice_servers import IceServerError, TurnServer

# Without these, aioice knows no address until an authenticated check comes from one, and never takes the lead.
_PEERS_ADDRESSES = re.compile(r"\s*a=\s*(candidate|end-of-candidates|ice-lite)\b", re.IGNORECASE)
_PACKET_BYTES = 1000  # that each counts for at least, since a small one costs about as much
_MOST_PEERS = 16  # addresses of one caller

_no_relay = logs.OccasionalWarning(logging.getLogger(__name__), "A WebRTC call cannot use its relay.")


class UdpAddress(NamedTuple):
    bound: str
    public: str
    ports: range | None = None  # None: any
    relay: TurnServer | None = None


def without_candidates(offer: str) -> str:
    return "".join(f"{line}\r\n" for line in offer.splitlines() if line and not _PEERS_ADDRESSES.match(line))


class _LimitedProtocol(StunProtocol):
    """Drops what is over the rate. Strangers have a small rate of their own, so they cannot use up the caller's."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._callers = Bucket(limits.WEBRTC_BYTES_PER_S, limits.WEBRTC_BYTES_PER_S)
        self._strangers = Bucket(limits.WEBRTC_BYTES_PER_S / 16, limits.WEBRTC_BYTES_PER_S / 16)

    def datagram_received(self, data: bytes | str, addr: tuple[Any, ...]) -> None:
        is_caller = self.receiver.is_paired(self, (addr[0], addr[1]))
        bucket, cost = self._callers if is_caller else self._strangers, max(len(data), _PACKET_BYTES)
        if bucket.spend(cost):
            bucket.spend(-cost)
        elif is_caller or len(self.receiver.remote_candidates) < _MOST_PEERS:
            super().datagram_received(data, addr)


class _RelayedProtocol(_LimitedProtocol):
    def error_received(self, exc: Exception) -> None:
        _no_relay.note(cause=f"The TURN server must allow its own relay address as a peer: {exc}")


def listen_at(connection: Connection, address: UdpAddress) -> None:
    """Replaces aioice's gathering, which takes a random port on every interface but the loopback."""

    async def gather(component: int, addresses: list[str], timeout: int = 0) -> list[Candidate]:  # noqa: ASYNC109
        loop, bound = asyncio.get_running_loop(), _bound(address)
        _, protocol = await loop.create_datagram_endpoint(lambda: _LimitedProtocol(connection), sock=bound)
        connection._protocols.append(protocol)
        protocol.local_candidate = _candidate(component, "host", address.public, bound.getsockname()[1])
        if address.relay:
            await _add_relay(connection, component, address.relay)
        return [each.local_candidate for each in connection._protocols]

    connection.get_component_candidates = gather  # type: ignore[method-assign]


async def is_reachable(connection: Connection) -> bool:
    """Sends one consent check (RFC 7675), which has half a second to be answered."""
    for pair in list(connection._nominated.values()):
        with suppress(TransactionError):
            await connection._pair_request(pair, connection.build_request(pair, nominate=False), consent=True)
            return True
    return False


async def _add_relay(connection: Connection, component: int, server: TurnServer) -> None:
    try:
        protocol = await server.allocate(lambda: _RelayedProtocol(connection))
    except IceServerError as error:
        _no_relay.note(cause=str(error))
        return
    connection._protocols.append(protocol)
    relayed = protocol.transport.get_extra_info("sockname")
    protocol.local_candidate = _candidate(component, "relay", *relayed)
    # aioice asks for a permission only when it sends. One covers every port of an IP address (RFC 8656, section 9).
    protocol.transport.sendto(bytes(4), relayed)


def _candidate(component: int, kind: str, host: str, port: int) -> Candidate:
    foundation, priority = candidate_foundation(kind, "udp", host), candidate_priority(component, kind)
    related = ("0.0.0.0", 9) if kind == "relay" else (None, None)  # required, and may be hidden (RFC 8839, section 5.1)
    return Candidate(foundation, component, "udp", priority, host, port, kind, *related)


def _bound(address: UdpAddress) -> socket.socket:
    """Raises `EndOfCallError`."""
    udp = socket.socket(socket.AF_INET6 if ":" in address.bound else socket.AF_INET, socket.SOCK_DGRAM)
    ports = address.ports or range(1)
    first = random.randrange(len(ports))
    for port in (*ports[first:], *ports[:first]):
        try:
            udp.bind((address.bound, port))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                udp.close()
                raise EndOfCallError(Cause.FAULT, f"No UDP port can be opened: {error.strerror}.") from None
        else:
            return udp
    udp.close()
    raise EndOfCallError(Cause.FULL, f"All {len(ports)} of --webrtc-ports are in use.")
