"""The listening socket: binding it, accepting from it, and the address that is printed for it."""

import asyncio
import errno
import logging
import socket
from collections.abc import Callable

from duplex_model.errors import StartupError
from duplex_server.auth.access import Access
from duplex_server.auth.origins import is_loopback
from duplex_server.auth.tls import Certificate, self_signed
from duplex_server.options import ServerOptions
from duplex_server.transports.share import invitation, reachable_addresses

log = logging.getLogger(__name__)

_RETRY_S = 0.1


async def accept_forever(listener: socket.socket, on_connection: Callable[[socket.socket], None]) -> None:
    listener.setblocking(False)
    while True:
        try:
            client, _ = await asyncio.get_running_loop().sock_accept(listener)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except OSError:  # the client has gone already, or there are too many open files
            await asyncio.sleep(_RETRY_S)
        else:
            on_connection(client)
            await asyncio.sleep(0)


def certificate_and_banner(
    listener: socket.socket, options: ServerOptions, key: str | None
) -> tuple[Certificate | None, str]:
    """The certificate to serve with, and what to print once ready."""
    bound, port = listener.getsockname()[:2]
    shared = reachable_addresses(bound) if key else []
    certificate = Certificate(options.tls_cert, options.tls_key) if options.tls_cert else None
    if key and not certificate:
        certificate = self_signed(shared)
        log.info("The certificate is self-signed, so each browser will ask once whether to trust it.")
    if certificate:
        certificate.check()
    own, *others = (_url(address, port, certificate) for address in (bound, *shared))
    return certificate, f"Duplex Server is ready at {own}" + (f"\n{invitation(others, key)}" if key else "")


def listen(host: str, port: int, access: Access) -> socket.socket:
    """Raises `StartupError`. An address that `access` must not serve is never bound."""
    try:
        # IPv4 first: `localhost` should answer at 127.0.0.1.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda a: a[0])
        access.check_exposure(host, loopback=is_loopback(str(address[0])))
        return socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        match getattr(error, "errno", None):
            case errno.EADDRINUSE:
                cause = f"Port {port} on {host} is already in use."
                fix = "Stop the program that holds it, or choose another with --port."
            case errno.EACCES:
                cause = f"This user may not listen on port {port}."
                fix = "Choose a port above 1023 with --port."
            case _:
                cause = f"Cannot listen on {host!r}: {error}."
                fix = "Give --host an address of this machine, such as 127.0.0.1."
        raise StartupError(cause, fix) from error


def _url(host: str, port: int, certificate: Certificate | None) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{'https' if certificate else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
