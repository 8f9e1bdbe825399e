"""Calls the methods of an object in another process. Each end of the channel may serve an object to the other."""

import asyncio
import contextvars
import inspect
import itertools
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from duplex_model.errors import EngineFaultError
from duplex_model.fairness import CALLER
from duplex_server.ipc.channel import Channel

log = logging.getLogger(__name__)

_Kind = Literal["notify", "call", "enter", "cancel", "progress", "entered", "returned", "raised"]


@dataclass
class _Pending:
    answer: asyncio.Future[Any]
    on_progress: Callable[[Any], object] | None
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Peer:
    """The project's own errors cross as they are. Any other is logged where it happened, and is `EngineFaultError`."""

    def __init__(self, served: object = None) -> None:
        self.served = served
        self.channel = Channel(self._on_message)
        self._numbers = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._serving: dict[int, asyncio.Task[Any]] = {}
        self._loss: str | None = None

    def notify(self, method: str, *arguments: object) -> None:
        """For a method that is not async. Nothing comes back."""
        self.channel.send("notify", 0, (method, arguments))

    async def call(self, method: str, *arguments: object) -> Any:
        """The method runs for the same `CALLER`. Cancelling this cancels it."""
        number = self._begin("call", (method, arguments))
        try:
            return await self._pending[number].answer
        finally:
            if not self._pending.pop(number).done.is_set():
                self.channel.send("cancel", number, None)

    @asynccontextmanager
    async def enter(
        self, method: str, *arguments: object, on_progress: Callable[[Any], object] | None = None
    ) -> AsyncIterator[None]:
        """Holds the async context manager that `method` returns. It is released also if this process dies.

        With `on_progress`, the method gets one more argument: a function whose values arrive there.
        """
        number = self._begin("enter", (method, arguments, on_progress is not None), on_progress)
        try:
            await self._pending[number].answer
            yield
        finally:
            self.channel.send("cancel", number, None)
            try:
                await self._pending[number].done.wait()
            finally:
                del self._pending[number]

    def disconnect(self, reason: str) -> None:
        """Fails the calls to the other process, and cancels those from it."""
        self._loss = reason
        for number in self._pending:
            self._on_message("raised", number, EngineFaultError(reason))
        for task in self._serving.values():
            task.cancel()

    def _begin(self, kind: _Kind, request: object, on_progress: Callable[[Any], object] | None = None) -> int:
        if self._loss:
            raise EngineFaultError(self._loss)
        self.channel.send(kind, number := next(self._numbers), (CALLER.get(), request))
        self._pending[number] = _Pending(asyncio.get_running_loop().create_future(), on_progress)
        return number

    def _on_message(self, kind: _Kind, number: int, payload: Any) -> None:
        match kind:
            case "notify":
                getattr(self.served, payload[0])(*payload[1])
            case "call" | "enter" if not self._loss:
                (caller, request), context = payload, contextvars.copy_context()
                context.run(CALLER.set, caller)
                work = self._call(*request) if kind == "call" else self._enter(number, *request)
                self._serving[number] = asyncio.create_task(work, context=context)
                self._serving[number].add_done_callback(partial(self._send_outcome, number))
            case "cancel" if task := self._serving.get(number):
                task.cancel()
            case "progress" if (pending := self._pending.get(number)) and pending.on_progress:
                pending.on_progress(payload)
            case "entered" | "returned" | "raised" if pending := self._pending.get(number):
                if not pending.answer.done():
                    (pending.answer.set_exception if kind == "raised" else pending.answer.set_result)(payload)
                if kind != "entered":
                    pending.done.set()

    async def _call(self, method: str, arguments: tuple[object, ...]) -> Any:
        result = getattr(self.served, method)(*arguments)
        return await result if inspect.isawaitable(result) else result

    async def _enter(self, number: int, method: str, arguments: tuple[object, ...], has_progress: bool) -> None:
        progress = [partial(self.channel.send, "progress", number)] * has_progress
        async with getattr(self.served, method)(*arguments, *progress):
            self.channel.send("entered", number, None)
            await asyncio.Event().wait()

    def _send_outcome(self, number: int, task: asyncio.Task[Any]) -> None:
        del self._serving[number]
        if task.cancelled() or not (error := task.exception()):
            self.channel.send("returned", number, None if task.cancelled() else task.result())
            return
        if not type(error).__module__.startswith("duplex_"):
            log.error("A worker failed", exc_info=error)
            error = EngineFaultError(f"A worker failed with {type(error).__name__}.")
        self.channel.send("raised", number, error)
