"""Every open connection: new calls, and callers who come back to one."""

import asyncio
from pathlib import Path

from duplex_server import limits
from duplex_server.admission import Admission
from duplex_server.call import Call
from duplex_server.events import Adapter, Cause, EndOfCallError, Resume, Socket
from duplex_server.loop_lag import worst_lag_ms
from duplex_server.media import Media
from duplex_server.voices import Voices


class Switchboard:
    def __init__(self, data_dir: Path | None = None) -> None:
        self.admission = Admission()
        self.media = Media()
        self.voices = Voices(data_dir)
        self.loop_lag_ms = 0.0
        self._calls: dict[str, Call] = {}
        self._idle = asyncio.Event()
        self._idle.set()

    async def watch_loop(self) -> None:
        while True:
            self.loop_lag_ms = await worst_lag_ms()

    async def connect(self, call: Call) -> None:
        self._calls[call.id] = call
        self._idle.clear()
        try:
            await call.run(self.admission, self.media, self.voices)
        finally:
            del self._calls[call.id]
            if not self._calls:
                self._idle.set()

    async def resume(self, socket: Socket, adapter: Adapter) -> None:
        """Returns when the call has done with this socket. Raises `EndOfCallError` if no call takes it."""
        try:
            message = await asyncio.wait_for(socket.receive(), limits.RESUME_TIMEOUT_S)
        except TimeoutError:
            reason = f"No request to resume came within the limit of {limits.RESUME_TIMEOUT_S:g} s."
            raise EndOfCallError(Cause.RESUME_FAILED, reason) from None
        request = next(iter(adapter.decode(message)), None)
        if not isinstance(request, Resume):
            raise EndOfCallError(Cause.RESUME_FAILED, "The first message must be a valid request to resume.")
        call = self._calls.get(request.call_id)
        if not (call and await call.resume(socket, request)):
            raise EndOfCallError(Cause.RESUME_FAILED, "The call has ended, or the token is wrong or was used.")

    async def end_all(self, cause: Cause, message: str = "") -> None:
        """Admits no more calls, and returns when every caller has been told."""
        self.admission.engine = None
        for call in self._calls.values():
            call.end(cause, message)
        await self._idle.wait()
