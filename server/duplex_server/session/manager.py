"""The open sessions of one front end: new calls, callers who resume one, and backends that reach one."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from socket import socket as OsSocket
from typing import NamedTuple

from duplex_model.engine import Notice
from duplex_server import limits
from duplex_server.auth.keys import ANYONE, Owner
from duplex_server.errors import Cause, EndOfCallError, no_such_call
from duplex_server.events import Preset, ProtocolName, Resume, Socket, WireProtocol
from duplex_server.protocols.wire_json import Json
from duplex_server.session.context import ServerContext
from duplex_server.session.session import Session
from duplex_server.transports import forwarding

NO_SUCH_CALL = "The call has ended, or the token is wrong or has been replaced."


class Attach(NamedTuple):
    """A sideband's request."""

    call_id: str
    protocol: ProtocolName


class SessionManager:
    def __init__(self, context: ServerContext, route_socket: Callable[[OsSocket, str], None] | None = None) -> None:
        """`route_socket` hands a socket to whichever front end has the call of that id, or else closes it."""
        self.context, self._route_socket = context, route_socket
        self._sessions: dict[str, Session] = {}
        self._connections = 0
        self._idle = asyncio.Event()
        self._idle.set()

    async def connect(
        self,
        socket: Socket,
        protocol: WireProtocol,
        owner: Owner = ANYONE,
        refusal: EndOfCallError | None = None,
        on_admitted: Callable[[], None] = lambda: None,
        preset: Preset | None = None,
    ) -> None:
        """Runs a new call to its end. With a `refusal`, that is all that the client gets."""
        session = Session(self.context, socket, protocol, owner, preset or Preset())
        if refusal:
            session.end(refusal.cause, str(refusal))
        self._sessions[session.id] = session
        try:
            with self._open_connection():
                await session.run(on_admitted)
        finally:
            del self._sessions[session.id]

    async def resume(self, socket: Socket, protocol: WireProtocol, owner: Owner = ANYONE) -> None:
        """Returns when the call has done with this socket. Raises `EndOfCallError` if no call takes it."""
        _, request = await read_resume_request(socket, protocol)
        if request.call_id in self._sessions or not self._route_socket:
            resumed = await self._resume_here(socket, request, owner)
        else:
            with self._open_connection():
                resumed = await forwarding.forward(socket, request.call_id, (request, owner), self._route_socket)
        if not resumed:
            raise EndOfCallError(Cause.RESUME_FAILED, NO_SUCH_CALL)

    async def attach(self, socket: Socket, request: Attach, owner: Owner) -> None:
        """Returns when the sideband has closed. Raises `EndOfCallError` if no call takes it."""
        with self._open_connection():
            if session := self._live(owner.name, request.call_id):
                await session.attach(socket, request.protocol)
            elif not (
                self._route_socket
                and request.call_id not in self._sessions
                and await forwarding.forward(socket, request.call_id, (request, owner), self._route_socket)
            ):
                raise no_such_call()

    async def on_forwarded(self, end: OsSocket) -> None:
        """For a connection to one of these calls that has reached another front end."""
        async with forwarding.accept(end) as (socket, header):
            match header:
                case (Resume() as request, owner):
                    await self._resume_here(socket, request, owner)
                case (Attach(call_id, protocol), owner) if session := self._live(owner.name, call_id):
                    try:
                        with self._open_connection():
                            await session.attach(socket, protocol)
                    except EndOfCallError as refusal:
                        await socket.refuse(refusal)

    def calls_of(self, owner: str) -> list[Json]:
        return [session.describe() for call_id in self._sessions if (session := self._live(owner, call_id))]

    def transcript(self, owner: str, call_id: str) -> bytes | None:
        """Also of a call that is just ending."""
        session = self._sessions.get(call_id)
        return session.transcript() if session and session.owner.name == owner else None

    def hang_up(self, owner: str, call_id: str) -> bool:
        if session := self._live(owner, call_id):
            session.end(Cause.SERVER_HUNG_UP, "The backend has hung up.")
        return session is not None

    def warn_all(self, notice: Notice) -> None:
        for session in self._sessions.values():
            session.warn(notice)

    def end_all(self, cause: Cause, message: str = "", retry_after_s: int | None = None) -> None:
        self.context.stopping |= cause is Cause.SHUTDOWN
        for session in self._sessions.values():
            session.end(cause, message, retry_after_s)

    async def all_closed(self) -> None:
        await self._idle.wait()

    def _live(self, owner: str, call_id: str) -> Session | None:
        session = self._sessions.get(call_id)
        return session if session and session.owner.name == owner and session.is_live else None

    @contextmanager
    def _open_connection(self) -> Iterator[None]:
        self._connections += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._connections -= 1
            if not self._connections:
                self._idle.set()

    async def _resume_here(self, socket: Socket, request: Resume, owner: Owner) -> bool:
        session = self._sessions.get(request.call_id)
        return session is not None and session.owner.name == owner.name and await session.resume(socket, request)


async def read_resume_request(socket: Socket, protocol: WireProtocol) -> tuple[str | bytes, Resume]:
    """The first message, and what it asks. Raises `EndOfCallError`."""
    try:
        message = await asyncio.wait_for(socket.receive(), limits.RESUME_TIMEOUT_S)
    except TimeoutError:
        reason = f"No request to resume came within the limit of {limits.RESUME_TIMEOUT_S:g} s."
        raise EndOfCallError(Cause.RESUME_FAILED, reason) from None
    request = next(iter(protocol.decode(message)), None) if len(message) <= limits.RESUME_BYTES else None
    if not isinstance(request, Resume):
        raise EndOfCallError(Cause.RESUME_FAILED, "The first message must be a valid request to resume.")
    return message, request
