"""The STUN and TURN servers that the flags name. Without those flags, nothing here sends a packet."""

import asyncio
import base64
import hmac
import logging
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import TypeVar

from duplex_server import limits
from duplex_server.options import ServerOptions
from duplex_server.options.ice_url import IceUrl

log = logging.getLogger(__name__)

_PERMISSION_REFRESH_S = 240  # a permission lasts 300 s (RFC 8656, section 9), and binding a channel renews it
_Protocol = TypeVar("_Protocol", bound=asyncio.DatagramProtocol)


class IceServerError(Exception):
    """Its argument says what is wrong, and has no credential."""


def credentials(secret: str) -> tuple[str, str]:
    """A user name that holds its own expiry, and its password, as coturn's `use-auth-secret` checks them."""
    username = f"{int(time.time()) + limits.TURN_CREDENTIAL_SECONDS}:duplex"
    return username, base64.b64encode(hmac.digest(secret.encode(), username.encode(), "sha1")).decode()


def for_caller(options: ServerOptions) -> list[dict[str, object]]:
    """A browser's `iceServers`. It needs no STUN server, since we learn its address from its checks."""
    if not (options.turn_server and options.turn_secret):
        return []
    username, password = credentials(options.turn_secret)
    return [{"urls": [str(url) for url in options.turn_urls], "username": username, "credential": password}]


@dataclass(frozen=True)
class TurnServer:
    url: IceUrl
    secret: str = field(repr=False)

    async def allocate(self, new_protocol: Callable[[], _Protocol]) -> _Protocol:
        """Gives the protocol a relayed address as its transport's `sockname`. Raises `IceServerError`."""
        from aioice.turn import create_turn_endpoint

        async with _asking(url := self.url):
            _, protocol = await create_turn_endpoint(
                new_protocol,
                (url.host, url.port),
                *credentials(self.secret),
                channel_refresh_time=_PERMISSION_REFRESH_S,
                ssl=url.scheme == "turns" or None,
                transport=url.transport,
            )
        return protocol


async def checked(options: ServerOptions) -> ServerOptions:
    """Tries each server once and logs its fault, if any. The result has the address that the STUN server saw."""
    address, *_ = await asyncio.gather(
        _public_address(options), *(_check(TurnServer(url, options.turn_secret or "")) for url in options.turn_urls)
    )
    return replace(options, webrtc_address=address)


async def _public_address(options: ServerOptions) -> str | None:
    if not options.stun_server:
        return options.webrtc_address
    url = IceUrl.parse(options.stun_server, "stun")
    try:
        address = await _ask_address(url)
    except IceServerError as error:
        instead = options.webrtc_address or "the address of each request"
        log.warning("%s Until a restart, WebRTC callers are given %s.", error, instead)
        return options.webrtc_address
    log.info("WebRTC callers are given the address %s, which %s saw.", address, url)
    return address


async def _ask_address(url: IceUrl) -> str:
    """Over IPv4, which is what a NAT translates."""
    from aioice import Connection, stun
    from aioice.ice import StunProtocol

    loop, protocol = asyncio.get_running_loop(), StunProtocol(Connection(ice_controlling=False))
    async with _asking(url):
        transport, _ = await loop.create_datagram_endpoint(
            lambda: protocol, remote_addr=(url.host, url.port), family=socket.AF_INET
        )
        try:
            request = stun.Message(stun.Method.BINDING, stun.Class.REQUEST)
            response, _ = await protocol.request(request, transport.get_extra_info("peername"))
        finally:
            transport.close()
    if not (mapped := response.attributes.get("XOR-MAPPED-ADDRESS")):
        raise IceServerError(f"{url} answered without an address.")
    return str(mapped[0])


async def _check(server: TurnServer) -> None:
    from aioice import Connection
    from aioice.ice import StunProtocol

    try:
        protocol = await server.allocate(lambda: StunProtocol(Connection(ice_controlling=False)))
        async with _asking(server.url):
            await protocol.close()
    except IceServerError as error:
        log.warning("%s WebRTC calls that need it may not connect.", error)


@asynccontextmanager
async def _asking(url: IceUrl) -> AsyncIterator[None]:
    from aioice.stun import TransactionFailed

    try:
        async with asyncio.timeout(limits.ICE_SERVER_SECONDS):
            yield
    except TimeoutError:
        raise IceServerError(f"{url} did not answer within {limits.ICE_SERVER_SECONDS} s.") from None
    except TransactionFailed as error:
        if (code := error.response.error_code) == 401 and url.scheme != "stun":
            problem = "refused the credentials. Check DUPLEX_TURN_SECRET, and both machines' clocks"
            raise IceServerError(f"{url} {problem}.") from None
        raise IceServerError(f"{url} answered with the STUN error {code}.") from None
    except OSError as error:
        raise IceServerError(f"{url} cannot be used: {error}.") from None
