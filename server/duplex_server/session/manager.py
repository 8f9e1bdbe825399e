"""Every open connection: new calls, and callers who come back to one."""

import asyncio

from duplex_model.engine import Notice
from duplex_server import limits
from duplex_server.auth.keys import ANYONE, Owner
from duplex_server.errors import RESTART_RETRY_S, Cause, EndOfCallError
from duplex_server.events import Resume, Socket, WireProtocol
from duplex_server.options import ServerOptions
from duplex_server.session.context import Facilities
from duplex_server.session.session import Call
from duplex_server.telemetry.loop_monitor import LoopMonitor

NO_SUCH_CALL = "The call has ended, or the token is wrong or was used."
_RESUME_BYTES = 4096
_STOPPING = "The server is stopping."


class SessionManager(Facilities):
    def __init__(self, options: ServerOptions | None = None) -> None:
        super().__init__(options)
        self.pulse = LoopMonitor("server")
        self.closed = False  # for good
        self._calls: dict[str, Call] = {}
        self._idle = asyncio.Event()
        self._idle.set()

    async def connect(self, call: Call) -> None:
        self._calls[call.id] = call
        self._idle.clear()
        try:
            await call.run(self)
        finally:
            del self._calls[call.id]
            self.pulse.has_garbage = True
            if not self._calls:
                self._idle.set()

    async def resume(self, socket: Socket, adapter: WireProtocol, owner: Owner = ANYONE) -> None:
        """Returns when the call has done with this socket. Raises `EndOfCallError` if no call takes it."""
        _, request = await request_to_resume(socket, adapter)
        call = self._calls.get(request.call_id)
        if not (call and call.owner.name == owner.name and await call.resume(socket, request)):
            raise EndOfCallError(Cause.RESUME_FAILED, NO_SUCH_CALL)

    async def drain(self, within_s: float) -> None:
        """Admits no more calls, and returns when the last has ended or the time is up."""
        self.admission.close(EndOfCallError(Cause.NOT_READY, _STOPPING, RESTART_RETRY_S))
        for call in self._calls.values():
            call.warn(Notice("server_stopping", f"{_STOPPING} The call ends within {within_s:g} s."))
        emptied = asyncio.create_task(self.admission.emptied())
        try:
            await asyncio.wait([emptied], timeout=within_s)
        finally:
            emptied.cancel()

    def end_all(self, cause: Cause, message: str = "", retry_after_s: int | None = None) -> None:
        """Admits no more calls."""
        self.closed |= cause is Cause.SHUTDOWN
        self.admission.close(EndOfCallError(cause, message or _STOPPING, retry_after_s))
        for call in self._calls.values():
            call.end(cause, message, retry_after_s)

    async def said_goodbye(self) -> None:
        await self._idle.wait()


async def request_to_resume(socket: Socket, adapter: WireProtocol) -> tuple[str | bytes, Resume]:
    """The first message, and what it asks. Raises `EndOfCallError`."""
    try:
        message = await asyncio.wait_for(socket.receive(), limits.RESUME_TIMEOUT_S)
    except TimeoutError:
        reason = f"No request to resume came within the limit of {limits.RESUME_TIMEOUT_S:g} s."
        raise EndOfCallError(Cause.RESUME_FAILED, reason) from None
    request = next(iter(adapter.decode(message)), None) if len(message) <= _RESUME_BYTES else None
    if not isinstance(request, Resume):
        raise EndOfCallError(Cause.RESUME_FAILED, "The first message must be a valid request to resume.")
    return message, request
