"""A caller's socket at the door: it waits for a slot, and is then joined to a replica, message for message."""

import asyncio
import logging
import string
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import quote

from fastapi import WebSocket
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.typing import Subprotocol

from duplex_model.engine import Usage
from duplex_server.app import AsgiSocket
from duplex_server.auth.access import Access
from duplex_server.auth.keys import ANYONE
from duplex_server.cluster.registry import Member, ReplicaRegistry, replica_lost, unless_lost
from duplex_server.cluster.reports import door_headers
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import Ended, Event, Queued
from duplex_server.protocols.selection import select_protocol
from duplex_server.session.manager import NO_SUCH_CALL, request_to_resume
from duplex_server.session.task_scope import TaskScope
from duplex_server.telemetry import logs
from duplex_server.transports.early_messages import EarlyMessages

log = logging.getLogger(__name__)

_CLOSE_TIMEOUT_S = 5.0
_IN_A_QUERY = string.punctuation.replace("#", "")


class Relay:
    """It reads one side only as fast as the other takes it, so the replica's limits reach the caller unchanged."""

    def __init__(self, websocket: WebSocket, fleet: ReplicaRegistry, key: str) -> None:
        self._websocket, self._fleet, self._key = websocket, fleet, key
        self._socket = AsgiSocket(websocket)
        self._adapter, self._subprotocol, self._resuming = select_protocol(
            websocket.query_params, websocket.scope["subprotocols"]
        )
        self._owner = ANYONE
        self._early = EarlyMessages(self._socket.receive, self._adapter)
        self._life = TaskScope[EndOfCallError | None](_end_of)  # None if the replica has said the goodbye

    async def run(self, access: Access, count: Callable[[Cause], None]) -> None:
        """`count` is given each ending that no replica has counted."""
        await self._websocket.accept(self._subprotocol)
        self._life.spawn(self._serve(access))
        try:
            await self._life.wait()
        finally:
            end = await self._life.close(None)
        if end:
            count(end.cause)
            logs.calls.info(
                "Call ended at the door", extra=logs.fields(cause=end.cause.name.lower(), key=self._owner.name)
            )
            with suppress(EndOfCallError, TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT_S):
                    await self._tell(Ended(end.cause, str(end), Usage(), end.retry_after_s))
                    await self._socket.close(self._adapter.close_code(end.cause))

    def end(self, end: EndOfCallError) -> None:
        self._life.end(end)

    async def _serve(self, access: Access) -> None:
        self._owner = access.caller_of(self._websocket, resuming=self._resuming)
        self._adapter.check_url()
        await (self._resume() if self._resuming else self._place())
        self._life.end(None)

    async def _resume(self) -> None:
        message, request = await request_to_resume(self._socket, self._adapter)
        if not (member := self._fleet.holder_of(request.call_id)):
            raise EndOfCallError(Cause.RESUME_FAILED, NO_SUCH_CALL)
        self._early.kept.append(message)
        await unless_lost(member, self._join(await self._dial(member)))

    async def _place(self) -> None:
        """The slot lasts as long as the replica's call, which may end before this socket does or outlive it."""
        async with self._fleet.place(self._owner, self._tell_place) as place:
            await self._early.stop()
            replica = await self._dial(place.member, place.ticket)
            joined = self._life.spawn(unless_lost(place.member, self._join(replica)))
            await place.ended.wait()
        await joined

    async def _tell(self, event: Event) -> None:
        for message in self._adapter.encode(event):
            await self._socket.send(message.data)

    async def _tell_place(self, queued: Queued) -> None:
        self._early.start(self._life.spawn)
        await self._tell(queued)

    async def _dial(self, member: Member, ticket: str = "") -> ClientConnection:
        query = quote(self._websocket.scope["query_string"], safe=_IN_A_QUERY)
        try:
            return await connect(
                f"ws://{member.report.address}/v1/realtime?{query}",
                subprotocols=[Subprotocol(self._subprotocol)] if self._subprotocol else None,
                additional_headers=door_headers(self._key, self._owner, ticket),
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

    async def _join(self, replica: ClientConnection) -> None:
        """Returns when either side has closed. Raises `EndOfCallError` if the replica went without a goodbye."""
        inward = asyncio.create_task(self._pass_inward(replica))
        try:
            with suppress(EndOfCallError):  # the caller has gone
                while True:
                    await self._socket.send(await replica.recv())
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


def _end_of(error: BaseException) -> EndOfCallError:
    if isinstance(error, EndOfCallError):
        return error
    log.error("A call failed at the door", exc_info=error)
    return EndOfCallError(Cause.FAULT, "The server failed. Its log has the cause.")
