"""`duplex-server cluster`: starts the gateway and its replicas, serves, drains and stops."""

import asyncio
import importlib.util
import logging
import secrets
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from socket import socket

from duplex_model.errors import StartupError
from duplex_server.agents.catalogue import Agents
from duplex_server.auth.access import Access
from duplex_server.cluster.gateway import Gateway
from duplex_server.cluster.ray_driver import Driver
from duplex_server.cluster.registry import ReplicaRegistry
from duplex_server.cluster.reports import ReplicaConfig, address_of, cluster_key, split_address
from duplex_server.engine.client import EngineFactory
from duplex_server.engine.selection import EngineChoice
from duplex_server.options import ServerOptions
from duplex_server.server import Signals, run_until
from duplex_server.transports.http_server import HttpServer
from duplex_server.transports.listener import certificate_and_banner, listen
from duplex_server.transports.webrtc import ice_servers

log = logging.getLogger(__name__)

_DRAIN_MARGIN_S = 3  # by which the gateway's drain outlasts a replica's


async def run_cluster(
    options: ServerOptions,
    choice: EngineChoice,
    factory_of: Callable[[EngineChoice], EngineFactory],
    replicas: int | None,
    reports: str,
) -> None:
    """Returns after SIGINT or SIGTERM. With 0 `replicas` it is only the gateway. Raises `StartupError`."""
    if replicas != 0 and not importlib.util.find_spec("ray"):
        raise StartupError("Ray is not installed.", "In this project's folder, run: pip install '.[cluster]'")
    signals, driver = Signals(), None
    key = cluster_key() if replicas == 0 else secrets.token_hex(24)
    shared_key = secrets.token_urlsafe(16) if options.share else None
    access = Access(options, shared_key)
    gateway = Gateway(await ice_servers.checked(options), access, key, Agents.load(options, signs=replicas != 0))
    async with AsyncExitStack() as parts:
        listener = parts.enter_context(listen(options.host, options.port, access))
        inner = parts.enter_context(_listen_for_reports(reports, key))
        certificate, banner = certificate_and_banner(listener, options, shared_key)
        await parts.enter_async_context(HttpServer(gateway.replicas_app(), None, gateway.count_dropped).serving(inner))
        if replicas != 0:
            config = ReplicaConfig(
                address_of(inner), replace(options, api_key=None, turn_secret=None), choice, factory_of
            )
            driver = await Driver.start(config, replicas, key)
            parts.push_async_callback(driver.close)
        await parts.enter_async_context(
            HttpServer(gateway.callers_app(), certificate, gateway.count_dropped).serving(listener)
        )
        parts.push_async_callback(gateway.close, with_replicas=driver is not None)
        parts.callback(asyncio.create_task(gateway.report_vitals()).cancel)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, _update, driver)
        ports = listener.getsockname()[1], inner.getsockname()[1]
        log.info("Waiting for replicas; port %d answers /readyz meanwhile, and port %d takes their reports", *ports)
        await run_until(signals.stop, _serve(gateway.registry, driver, banner))
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, lambda: None)
        if driver and (gateway.registry.ready or gateway.busy):
            driver.drain()
        if gateway.busy and not signals.force.is_set():
            log.info("Calls may go on for %g s. A second signal ends them now.", options.drain_seconds)
            await run_until(signals.force, gateway.drain(options.drain_seconds + (_DRAIN_MARGIN_S if driver else 0)))


def _listen_for_reports(address: str, key: str) -> socket:
    host, port = split_address(address)
    try:
        return listen(host, port, Access(ServerOptions(api_key=key)))
    except StartupError as error:
        raise StartupError(error.cause, "Give --reports a free port on an address of this machine.") from None


async def _serve(registry: ReplicaRegistry, driver: Driver | None, banner: str) -> None:
    """Ends only with a `StartupError`."""
    loaded = asyncio.create_task(_until_ready(registry, await driver.replicas() if driver else 0))
    failed = asyncio.ensure_future(driver.replicas() if driver else asyncio.Event().wait())
    try:
        await next(asyncio.as_completed([loaded, failed]))
        print(banner, flush=True)
        await failed
    finally:
        loaded.cancel()
        failed.cancel()


async def _until_ready(registry: ReplicaRegistry, own_replicas: int) -> None:
    while registry.ready < max(1, own_replicas):
        for member in registry.members:
            if own_replicas and member.report.failure:
                raise StartupError(*member.report.failure)
        registry.changed.clear()
        await registry.changed.wait()


def _update(driver: Driver | None) -> None:
    if driver:
        log.info("The replicas are replaced, a few at a time.")
        driver.update()
    else:
        log.warning("SIGHUP is ignored, since these replicas are another's to replace.")
