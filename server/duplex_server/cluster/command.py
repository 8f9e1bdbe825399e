"""The life of `duplex-server cluster`: open the door, start the replicas, serve, and say goodbye."""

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
from duplex_server.auth.access import Access
from duplex_server.cluster.gateway import Gateway
from duplex_server.cluster.ray_driver import Driver
from duplex_server.cluster.registry import ReplicaRegistry
from duplex_server.cluster.reports import Plan, address_of, cluster_key, split_address
from duplex_server.engine.client import EngineFactory
from duplex_server.engine.selection import EngineChoice
from duplex_server.options import ServerOptions
from duplex_server.server import Signals, introduce, listen, unless
from duplex_server.transports.http_server import HttpServer

log = logging.getLogger(__name__)

_GOODBYES_S = 3  # for which the door outwaits a replica's drain


async def run_cluster(
    options: ServerOptions,
    choice: EngineChoice,
    factory_of: Callable[[EngineChoice], EngineFactory],
    replicas: int | None,
    reports: str,
) -> None:
    """Returns after SIGINT or SIGTERM. With 0 `replicas` it is only the door. Raises `StartupError`."""
    if replicas != 0 and not importlib.util.find_spec("ray"):
        raise StartupError("Ray is not installed.", "In this project's folder, run: pip install '.[cluster]'")
    signals, driver = Signals(), None
    key = cluster_key() if replicas == 0 else secrets.token_hex(24)
    shared_key = secrets.token_urlsafe(16) if options.share else None
    access = Access(options, shared_key)
    door = Gateway(options, access, key)
    async with AsyncExitStack() as parts:
        listener = parts.enter_context(listen(options.host, options.port, access))
        inner = parts.enter_context(_listen_for_reports(reports, key))
        certificate, greeting = introduce(listener, options, shared_key)
        await parts.enter_async_context(HttpServer(door.replicas_app(), None).serving(inner))
        if replicas != 0:
            plan = Plan(address_of(inner), replace(options, api_key=None), choice, factory_of)
            driver = await Driver.start(plan, replicas, key)
            parts.push_async_callback(driver.close)
        await parts.enter_async_context(HttpServer(door.callers_app(), certificate).serving(listener))
        parts.push_async_callback(door.close, with_replicas=driver is not None)
        parts.callback(asyncio.create_task(door.feel_pulse()).cancel)
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, _update, driver)
        ports = listener.getsockname()[1], inner.getsockname()[1]
        log.info("Waiting for replicas; port %d answers /readyz meanwhile, and port %d takes their reports", *ports)
        await unless(signals.stop, _serve(door.fleet, driver, greeting))
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, lambda: None)
        if driver and (door.fleet.ready or door.busy):
            driver.drain()
        if door.busy and not signals.hurry.is_set():
            log.info("Calls may go on for %g s. A second signal ends them now.", options.drain_seconds)
            await unless(signals.hurry, door.drain(options.drain_seconds + (_GOODBYES_S if driver else 0)))


def _listen_for_reports(address: str, key: str) -> socket:
    host, port = split_address(address)
    try:
        return listen(host, port, Access(ServerOptions(api_key=key)))
    except StartupError as error:
        raise StartupError(error.cause, "Give --reports a free port on an address of this machine.") from None


async def _serve(fleet: ReplicaRegistry, driver: Driver | None, greeting: str) -> None:
    """Ends only with a `StartupError`."""
    loaded = asyncio.create_task(_until_ready(fleet, await driver.replicas() if driver else 0))
    failed = asyncio.ensure_future(driver.replicas() if driver else asyncio.Event().wait())
    try:
        await next(asyncio.as_completed([loaded, failed]))
        print(greeting, flush=True)
        await failed
    finally:
        loaded.cancel()
        failed.cancel()


async def _until_ready(fleet: ReplicaRegistry, own_replicas: int) -> None:
    while fleet.ready < max(1, own_replicas):
        for member in fleet.members:
            if own_replicas and member.report.failure:
                raise StartupError(*member.report.failure)
        fleet.changed.clear()
        await fleet.changed.wait()


def _update(driver: Driver | None) -> None:
    if driver:
        log.info("The replicas are replaced, a few at a time.")
        driver.update()
    else:
        log.warning("SIGHUP is ignored, since these replicas are another's to replace.")
