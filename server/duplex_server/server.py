"""The server's life: bind the port, load the engine, serve, and say goodbye."""

import asyncio
import errno
import logging
import secrets
import signal
import socket
from collections.abc import Awaitable, Callable

from duplex_model.errors import StartupError
from duplex_server.app import create_app
from duplex_server.auth.access import Access
from duplex_server.auth.origins import is_loopback
from duplex_server.auth.tls import Certificate, self_signed
from duplex_server.coordinator.node import Node
from duplex_server.engine.client import EngineFactory
from duplex_server.engine.selection import EngineChoice
from duplex_server.options import ServerOptions
from duplex_server.transports.http_server import HttpServer
from duplex_server.transports.share import invitation, reachable_addresses

log = logging.getLogger(__name__)


async def serve(
    options: ServerOptions, choice: EngineChoice, factory_of: Callable[[EngineChoice], EngineFactory]
) -> None:
    """Returns after SIGINT or SIGTERM. Raises `StartupError`, also if an engine that has died cannot start again."""
    signals = Signals()
    key = secrets.token_urlsafe(16) if options.share else None
    access, node = Access(options, key), Node(options, choice, factory_of)
    with listen(options.host, options.port, access) as listener:
        certificate, greeting = introduce(listener, options, key)
        http = HttpServer(create_app(node.sessions, access), certificate)
        serving = asyncio.create_task(http.serve([listener]))
        try:
            log.info("Loading the engine; port %d answers /readyz meanwhile", listener.getsockname()[1])
            if await unless(signals.stop, node.start()):
                print(greeting, flush=True)
                await unless(signals.stop, node.keep_running())
                if node.sessions.admission.calls and not signals.hurry.is_set():
                    log.info("Calls may go on for %g s. A second signal ends them now.", options.drain_seconds)
                    await unless(signals.hurry, node.drain())
        finally:
            await node.close()
            http.should_exit = True
            await serving


class Signals:
    """SIGTERM asks the server to `stop`. Ctrl-C, or any second signal, also asks it to `hurry`."""

    def __init__(self) -> None:
        self.stop, self.hurry = asyncio.Event(), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._take, number)

    def _take(self, number: int) -> None:
        if number == signal.SIGINT or self.stop.is_set():
            self.hurry.set()
        self.stop.set()


async def unless(stop: asyncio.Event, work: Awaitable[None]) -> bool:
    """False if `stop` came first and cancelled `work`."""
    task, stopping = asyncio.ensure_future(work), asyncio.create_task(stop.wait())
    await asyncio.wait([task, stopping], return_when=asyncio.FIRST_COMPLETED)
    stopping.cancel()
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return not task.cancelled()


def introduce(listener: socket.socket, options: ServerOptions, key: str | None) -> tuple[Certificate | None, str]:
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
