"""The cluster's one port. It checks keys, keeps the queue, and passes calls and chats to replicas."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

import httpx
from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from pydantic import ValidationError
from starlette.routing import Route, WebSocketRoute

from duplex_server.agents.catalogue import Agents
from duplex_server.api.endpoint import BodyBudget, Endpoint, RequestContext
from duplex_server.app import create_app
from duplex_server.auth.access import Access
from duplex_server.cluster.metrics import merge_metrics
from duplex_server.cluster.registry import Member, ReplicaRegistry
from duplex_server.cluster.relay import Relay
from duplex_server.cluster.reports import END_CALLS, REPORTS_PATH, Report, gateway_headers
from duplex_server.cluster.requests import RequestRelay
from duplex_server.coordinator.coordinator import Coordinator
from duplex_server.errors import RESTART_RETRY_S, STOPPING, Cause, EndOfCallError
from duplex_server.options import ServerOptions
from duplex_server.protocols.selection import SOCKET_PATHS
from duplex_server.session.context import ServerContext
from duplex_server.session.manager import SessionManager
from duplex_server.telemetry import logs
from duplex_server.transports.connections import connection_of

log = logging.getLogger(__name__)

SILENT_S = 15  # without a report, a replica is lost
_PROBE_EVERY_S = 2
_CONNECT_TIMEOUT_S = 10
_METRICS_TIMEOUT_S = 3
_CLOSE_TIMEOUT_S = 5


class Gateway:
    """The page, voices, models, agents and tokens need no engine, so the gateway serves them itself."""

    def __init__(self, options: ServerOptions, access: Access, key: str, agents: Agents) -> None:
        self._access, self._key = access, key
        self._replicas_access = Access(ServerOptions(api_key=key))
        self._coordinator = Coordinator(options.max_queue)
        self._context = ServerContext(options, self._coordinator)
        self._context.agents = agents
        self.registry = ReplicaRegistry(self._coordinator.admission)
        self._reporters: set[WebSocket] = set()
        self._relays: dict[Relay, asyncio.Future[None]] = {}
        self._http = httpx.AsyncClient(
            trust_env=False,
            timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT_S),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )
        self._requests = RequestRelay(self._context, access, self.registry, self._http, key)

    @property
    def busy(self) -> bool:
        """A call that was resumed from before this gateway's start holds none of its slots."""
        return bool(self._coordinator.admission.calls or self._relays)

    def callers_app(self) -> FastAPI:
        app = create_app(SessionManager(self._context), self._access)
        endpoint = partial(Endpoint, self._access, BodyBudget(), partial(self._coordinator.count, "http_requests"))
        app.router.routes[:0] = [
            *(WebSocketRoute(path, self._serve_call) for path in SOCKET_PATHS),
            *(
                Route(path, endpoint(handlers), methods=list(handlers))
                for path, handlers in self._requests.routes().items()
            ),
            Route("/metrics", endpoint({"GET": self._show_metrics})),
        ]
        return app

    def replicas_app(self) -> FastAPI:
        return FastAPI(openapi_url=None, routes=[WebSocketRoute(REPORTS_PATH, self._read_reports)])

    def count_dropped(self, limit: str) -> None:
        self._coordinator.count("connections_dropped", limit)

    async def report_vitals(self) -> None:
        while True:
            self._coordinator.on_vitals("server", {**await self._context.monitor.measure(), **self.registry.vitals()})

    async def drain(self, within_s: float) -> None:
        """Admits no more calls, and returns when the last has been closed or the time is up."""
        self.registry.close()
        self._coordinator.close(EndOfCallError(Cause.NOT_READY, STOPPING, RESTART_RETRY_S))
        with suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                await self._coordinator.admission.emptied()
                await self._all_closed()

    async def close(self, *, with_replicas: bool) -> None:
        """A replica closes its own calls if it can, since it knows their usage."""
        self.registry.close()
        self._context.stopping = True
        self._coordinator.close(EndOfCallError(Cause.SHUTDOWN, STOPPING))
        if with_replicas:
            await asyncio.gather(*(each.send_text(END_CALLS) for each in self._reporters), return_exceptions=True)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._all_closed(), _CLOSE_TIMEOUT_S)
        for relay in self._relays:
            relay.end(EndOfCallError(Cause.SHUTDOWN))
        with suppress(TimeoutError):
            await asyncio.wait_for(self._all_closed(), _CLOSE_TIMEOUT_S)
        await self._http.aclose()
        await self._coordinator.media.close()

    async def _all_closed(self) -> None:
        if self._relays:
            await asyncio.wait(self._relays.values())

    async def _read_reports(self, websocket: WebSocket) -> None:
        try:
            await self._replicas_access.key_of(websocket)
        except EndOfCallError:
            await websocket.close()
            return
        connection_of(websocket.scope).admit()
        await websocket.accept()
        self._reporters.add(websocket)
        member: Member | None = None
        probing: asyncio.Task[None] | None = None
        try:
            while True:
                async with asyncio.timeout(SILENT_S):
                    report = Report.model_validate_json(await websocket.receive_text())
                if bool(report.engine) != bool(member and member.report.engine):
                    state = "is ready" if report.engine else "takes no new calls"
                    log.info("A replica %s", state, extra=logs.fields(replica=report.name, address=report.address))
                member = member or self.registry.join(report)
                probing = probing or asyncio.create_task(self._keep_probing(member))
                self.registry.update(member, report)
        except ValidationError:
            log.error("A replica's report cannot be read. The gateway and its replicas must be of one version.")
        except (WebSocketDisconnect, TimeoutError):
            pass
        finally:
            self._reporters.remove(websocket)
            if member and probing:
                probing.cancel()
                log.info("A replica has gone", extra=logs.fields(replica=member.report.name, calls=len(member.tickets)))
                self.registry.lose(member)

    async def _keep_probing(self, member: Member) -> None:
        """One that cannot be reached would always have the most room, and so be given every new call."""
        name, address, missed = member.report.name, member.report.address, False
        while not self._http.is_closed:
            self.registry.set_reached(member, await self._fetch(member, "/healthz", _CONNECT_TIMEOUT_S) is not None)
            was_missed, missed = missed, bool(member.report.engine) and not member.reached
            if missed and not was_missed:
                log.error("Replica %s cannot be reached at %s, and is given no calls until it can.", name, address)
            await asyncio.sleep(_PROBE_EVERY_S)

    async def _serve_call(self, websocket: WebSocket) -> None:
        relay = Relay(websocket, self.registry, self._key, self._requests.find_call)
        self._relays[relay] = asyncio.get_running_loop().create_future()
        try:
            await relay.run(
                self._access,
                self._coordinator.redeem_stream_token,
                lambda cause: self._coordinator.count("calls_ended", cause.name.lower()),
            )
        finally:
            self._relays.pop(relay).set_result(None)

    async def _show_metrics(self, request: RequestContext) -> None:
        members = list(self.registry.members)
        texts = await asyncio.gather(*(self._fetch(member, "/metrics", _METRICS_TIMEOUT_S) for member in members))
        named = {member.report.name: text for member, text in zip(members, texts, strict=True)}
        merged = await asyncio.to_thread(merge_metrics, (await self._coordinator.metrics_text()).decode(), named)
        await request.send(merged, 200, {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    async def _fetch(self, member: Member, path: str, timeout_s: float) -> str | None:
        with suppress(httpx.HTTPError):
            url = f"http://{member.report.address}{path}"
            answer = await self._http.get(url, headers=gateway_headers(self._key), timeout=timeout_s)
            return answer.raise_for_status().text
        return None
