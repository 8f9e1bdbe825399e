"""The tasks of one call, and the first reason for it to end."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from duplex_model.errors import BadInputError, EngineFaultError, EngineFullError, EngineLostError
from duplex_server.errors import RESTART_RETRY_S, Cause, EndOfCallError
from duplex_server.telemetry import logs

log = logging.getLogger(__name__)


class TaskScope:
    """The call ends when a task raises an error, or at the first `end`."""

    def __init__(self, call_id: str | None = None) -> None:
        self._call_id = call_id
        self._ending: asyncio.Future[EndOfCallError | None] = asyncio.get_running_loop().create_future()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def over(self) -> bool:
        return self._ending.done()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._on_done)
        self._tasks.add(task)
        if self.over:
            task.cancel()
        return task

    def end(self, reason: EndOfCallError | None) -> None:
        if not self.over:
            self._ending.set_result(reason)

    async def wait(self) -> None:
        await asyncio.shield(self._ending)

    async def close(self) -> EndOfCallError | None:
        """Stops every task, and returns the first reason."""
        self.end(None)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        return self._ending.result()

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.end(self._reason_for(error))
            error.__traceback__ = error.__context__ = None  # its frames may refer to the task, and hold the whole call

    def _reason_for(self, error: BaseException) -> EndOfCallError:
        match error:
            case EndOfCallError():
                return error
            case BadInputError():
                return EndOfCallError(Cause.BAD_REQUEST, str(error))
            case EngineFullError():
                return EndOfCallError(Cause.FULL, str(error), 1)
            case EngineLostError():
                return EndOfCallError(Cause.ENGINE_LOST, str(error), RESTART_RETRY_S)
            case EngineFaultError():
                return EndOfCallError(Cause.FAULT, str(error))
        log.error("Call failed", exc_info=error, extra=logs.fields(call=self._call_id))
        where = f" under call {self._call_id}" if self._call_id else ""
        return EndOfCallError(Cause.FAULT, f"The server failed. Its log has the cause{where}.")
