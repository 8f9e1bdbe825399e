"""The server's life: bind the port, load the engine, serve, and say goodbye."""

import asyncio
import errno
import gc
import ipaddress
import logging
import secrets
import signal
import socket
from collections.abc import Awaitable, Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import uvicorn

from duplex_model.errors import EngineFaultError, StartupError
from duplex_server import limits
from duplex_server.app import create_app
from duplex_server.engine_process import EngineFactory, EngineProcess
from duplex_server.events import Cause
from duplex_server.sharing import invitation, reachable_addresses
from duplex_server.switchboard import Switchboard
from duplex_server.tls import Certificate, self_signed
from duplex_server.turn_taking.ears import open_ears
from duplex_server.turn_taking.listener import EarOptions

log = logging.getLogger(__name__)

_GOODBYES_TIMEOUT_S = 10.0

T = TypeVar("T")


async def serve(
    factory: EngineFactory,
    ears: EarOptions,
    host: str,
    port: int,
    certificate: Certificate | None,
    *,
    share: bool,
    data_dir: Path | None = None,
) -> None:
    """Returns after SIGINT or SIGTERM. Raises `StartupError`, or `EngineFaultError` if the engine dies."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    switchboard = Switchboard(data_dir)
    with _listen(host, port) as listener:
        bound, port = listener.getsockname()[:2]
        shared, key = (reachable_addresses(bound), secrets.token_urlsafe(16)) if share else ([], None)
        if share and not certificate:
            certificate = self_signed(shared)
            log.info("The certificate is self-signed, so each browser will ask once whether to trust it.")
        if certificate:
            certificate.check()
        own, *others = (_url(address, port, certificate) for address in (bound, *shared))
        greeting = f"Duplex Server is ready at {own}"
        if key:
            greeting += f"\n{invitation(others, key)}"
        else:
            warn_if_exposed(bound)
        http = _HttpServer(switchboard, certificate, key)
        serving = asyncio.create_task(http.serve([listener]))
        try:
            log.info("Loading the engine; port %d answers /readyz meanwhile", port)
            if engine := await _unless(stop, EngineProcess.start(factory)):
                await _take_calls(engine, ears, switchboard, greeting, stop)
        finally:
            http.should_exit = True
            await serving
            await switchboard.media.close()


def warn_if_exposed(address: str) -> None:
    if not ipaddress.ip_address(address).is_loopback:
        log.warning("Listening on %s with no authentication: anyone who reaches it can place calls.", address)


async def _take_calls(
    engine: EngineProcess, ears: EarOptions, switchboard: Switchboard, greeting: str, stop: asyncio.Event
) -> None:
    async with AsyncExitStack() as stack:
        stack.push_async_callback(engine.close)
        if not (opened := await _unless(stop, stack.enter_async_context(open_ears(ears, engine.info)))):
            return
        switchboard.admission.ears = opened
        stack.callback(asyncio.create_task(switchboard.watch_loop()).cancel)
        gc.freeze()
        switchboard.admission.engine = engine
        print(greeting, flush=True)
        death = await _unless(stop, engine.wait())
        with suppress(TimeoutError):
            async with asyncio.timeout(_GOODBYES_TIMEOUT_S):
                await switchboard.end_all(Cause.FAULT if death else Cause.SHUTDOWN, death or "")
    if death:
        raise EngineFaultError(death)


async def _unless(stop: asyncio.Event, work: Awaitable[T]) -> T | None:
    """The result of `work`, or None if `stop` came first and cancelled it."""
    task, stopping = asyncio.ensure_future(work), asyncio.create_task(stop.wait())
    await asyncio.wait([task, stopping], return_when=asyncio.FIRST_COMPLETED)
    stopping.cancel()
    task.cancel()
    await asyncio.wait([task])
    return None if task.cancelled() else task.result()


class _HttpServer(uvicorn.Server):
    def __init__(self, switchboard: Switchboard, certificate: Certificate | None, key: str | None) -> None:
        config = uvicorn.Config(
            create_app(switchboard, key),
            ssl_certfile=certificate.chain if certificate else None,
            ssl_keyfile=certificate.key if certificate else None,
            lifespan="off",
            log_config=None,
            access_log=False,
            ws="websockets-sansio",
            ws_max_size=limits.SOCKET_MESSAGE_BYTES,
            ws_ping_interval=limits.PING_INTERVAL_S,
            ws_ping_timeout=limits.PING_TIMEOUT_S,
            ws_per_message_deflate=False,  # it would spend the loop's time on every frame of audio
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leaves signals to `serve`, since uvicorn would cut the calls off without a goodbye."""
        yield


def _listen(host: str, port: int) -> socket.socket:
    try:
        # IPv4 first: `localhost` should answer at 127.0.0.1.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda a: a[0])
        return socket.create_server(address, family=family)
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
