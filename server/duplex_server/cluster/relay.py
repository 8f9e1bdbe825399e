"""A client's socket at the gateway. It waits for a slot, and its messages are then relayed to and from a replica."""

import asyncio
import logging
import string
from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import quote

from fastapi import WebSocket
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.typing import Subprotocol

from duplex_model.engine import Usage
from duplex_server.app import authenticate, selection_of
from duplex_server.auth.access import Access, Redeem
from duplex_server.auth.keys import ANYONE, Owner
from duplex_server.cluster.registry import Member, ReplicaRegistry, replica_lost, unless_lost
from duplex_server.cluster.reports import gateway_headers
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import Ended, Event, Queued
from duplex_server.session.manager import NO_SUCH_CALL, read_resume_request
from duplex_server.session.task_scope import TaskScope
from duplex_server.telemetry import logs
from duplex_server.transports.connections import connection_of
from duplex_server.transports.early_messages import EarlyMessages
from duplex_server.transports.websocket import AsgiSocket

log = logging.getLogger(__name__)

_CLOSE_TIMEOUT_S = 5.0
_REPORTED_S = 2.0
_IN_A_QUERY = string.punctuation.replace("#", "")

FindCall = Callable[[Owner, str], Awaitable[Member]]
"""The replica that has this owner's live call. Raises `EndOfCallError`."""


class Relay:
    """It reads one side only as fast as the other takes it, so the replica's limits reach the caller unchanged."""

    def __init__(self, websocket: WebSocket, registry: ReplicaRegistry, key: str, find_call: FindCall) -> None:
        self._websocket, self._registry, self._key, self._find_call = websocket, registry, key, find_call
        self._socket, self._connection = AsgiSocket(websocket), connection_of(websocket.scope)
        self._user_agent = quote(websocket.headers.get("user-agent", "")[:256])  # which keeps a product's name
        self._selection = selection_of(websocket)
        self._protocol, self._subprotocol = self._selection.protocol, self._selection.subprotocol
        self._owner, self._claims = ANYONE, b""
        self._early = EarlyMessages(self._socket.receive, self._protocol)
        self._tasks = TaskScope()  # it ends without a reason if the replica has closed the call

    async def run(self, access: Access, redeem: Redeem, count: Callable[[Cause], None]) -> None:
        """`count` is given each ending that no replica has counted."""
        await self._websocket.accept(self._subprotocol)
        self._tasks.spawn(self._serve(access, redeem))
        try:
            await self._tasks.wait()
        finally:
            end = await self._tasks.close()
        if end:
            count(end.cause)
            logs.calls.info(
                "Call ended at the gateway", extra=logs.fields(cause=end.cause.name.lower(), key=self._owner.name)
            )
            with suppress(EndOfCallError, TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                    await self._send(Ended(end.cause, str(end), Usage(), end.retry_after_s))
                    await self._socket.close(self._protocol.close_code(end.cause))

    def end(self, end: EndOfCallError) -> None:
        self._tasks.end(end)

    async def _serve(self, access: Access, redeem: Redeem) -> None:
        self._owner, self._claims = await authenticate(self._websocket, self._selection, access, redeem)
        if (call_id := self._selection.call_id) is not None:
            member = await self._find_call(self._owner, call_id)
            await unless_lost(member, self._relay(await self._connect(member)))
        else:
            await (self._resume() if self._selection.resuming else self._place())
        self._tasks.end(None)

    async def _resume(self) -> None:
        message, request = await read_resume_request(self._socket, self._protocol)
        if not (member := self._registry.holder_of(request.call_id)):
            raise EndOfCallError(Cause.RESUME_FAILED, NO_SUCH_CALL)
        self._early.kept.append(message)
        await unless_lost(member, self._relay(await self._connect(member)))

    async def _place(self) -> None:
        """The slot lasts as long as the replica's call, which may end before this socket does or outlive it."""
        async with self._registry.place(self._owner, self._on_queued) as place:
            self._connection.admit()
            await self._early.stop()
            replica = await self._connect(place.member, place.ticket)
            relaying = self._tasks.spawn(unless_lost(place.member, self._relay(replica)))
            # A replica does not report the end of a call that never asked it for a slot.
            while not place.ended.is_set() and (not relaying.done() or place.ticket in place.member.report.calls):
                with suppress(TimeoutError):
                    await asyncio.wait_for(place.ended.wait(), _REPORTED_S)
        await relaying

    async def _send(self, event: Event) -> None:
        for message in self._protocol.encode(event):
            await self._socket.send(message.data)

    def _on_queued(self, queued: Queued) -> None:
        self._early.start(self._tasks.spawn)
        self._tasks.spawn(self._send(queued))

    async def _connect(self, member: Member, ticket: str = "") -> ClientConnection:
        query = quote(self._websocket.scope["query_string"], safe=_IN_A_QUERY)
        try:
            return await connect(
                f"ws://{member.report.address}{quote(self._websocket.scope['path'])}?{query}",
                subprotocols=[Subprotocol(self._subprotocol)] if self._subprotocol else None,
                additional_headers=gateway_headers(self._key, self._owner, ticket, self._claims),
                user_agent_header=self._user_agent,  # the protocol adapts to some clients
                proxy=None,
                compression=None,
                ping_interval=None,  # its reports show that it lives
                close_timeout=1,
                max_size=None,
                max_queue=4,
            )
        except (OSError, WebSocketException) as error:
            log.error("Replica %s cannot be reached at %s: %s", member.report.name, member.report.address, error)
            raise replica_lost() from None

    async def _relay(self, replica: ClientConnection) -> None:
        """Returns when either side has closed. Raises `EndOfCallError` if the replica went without closing."""
        inward = asyncio.create_task(self._pass_inward(replica))
        try:
            with suppress(EndOfCallError):  # the caller has gone
                while True:
                    message = await replica.recv()
                    self._connection.admit()  # a replica's answer to a resume is its call, or it closes at once
                    await self._socket.send(message)
        except ConnectionClosed as closed:
            if closed.rcvd:
                await self._socket.close(closed.rcvd.code)
            elif not closed.sent:
                raise replica_lost() from None
        finally:
            inward.cancel()
            replica.transport.close()

    async def _pass_inward(self, replica: ClientConnection) -> None:
        with suppress(ConnectionClosed):
            try:
                while True:
                    await replica.send(await self._early.receive())
            except EndOfCallError:
                await replica.close()
