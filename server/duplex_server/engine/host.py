"""The program that `EngineProcess` starts: it loads an engine and serves it over the link."""

import asyncio
import gc
import logging
import os
import socket
import sys
from collections.abc import AsyncIterator, Coroutine
from contextlib import aclosing
from typing import Any

from duplex_model.engine import CallOptions, Conversation, Engine, Input, Output
from duplex_model.errors import BadInputError, EngineFaultError, EngineFullError, StartupError
from duplex_model.messages import ChatOutput, ChatRequest
from duplex_server.engine.client import EngineFactory
from duplex_server.ipc import runtime
from duplex_server.ipc.channel import Channel, Flow, Kind
from duplex_server.ipc.process import live
from duplex_server.telemetry import logs
from duplex_server.telemetry.loop_monitor import LoopMonitor

log = logging.getLogger("duplex_server.engine.host")

_Flow = Flow[Output | ChatOutput, Input]


class _Host:
    _engine: Engine

    def __init__(self) -> None:
        self._link = Channel(self._on_message)
        self._factory: asyncio.Future[EngineFactory] = asyncio.get_running_loop().create_future()
        self._calls: dict[int, tuple[_Flow, asyncio.Event]] = {}
        self._tasks = asyncio.TaskGroup()
        self._pulse = LoopMonitor("engine")

    async def run(self, end: socket.socket) -> None:
        await self._link.connect(end)
        try:
            self._engine = await _load(await self._factory)
        except StartupError as error:
            self._link.send(Kind.LOADED, payload=error)
            await self._link.lost.wait()
            return
        sys.setswitchinterval(runtime.SWITCH_INTERVAL_S)
        gc.collect()
        gc.freeze()  # a full collection would otherwise walk the whole model in mid-call
        async with self._tasks:
            self._link.send(Kind.LOADED, 0, self._engine.info)
            pulse = self._tasks.create_task(self._send_vitals())
            await self._link.lost.wait()
            pulse.cancel()
            for _, closing in self._calls.values():
                closing.set()
        await self._engine.close()
        gc.unfreeze()  # or Triton's bindings report every frozen object as a leak on exit

    async def _send_vitals(self) -> None:
        while True:
            own = await self._pulse.beat()
            try:
                self._link.send(Kind.VITALS, payload=({**own, **self._engine.vitals()}, self._engine.take_batches()))
            except Exception:
                log.exception("The engine is broken")
                os._exit(1)  # an orderly exit could wait for the broken device

    def _on_message(self, kind: Kind, number: int, payload: Any) -> None:
        if call := self._calls.get(number):
            flow, closing = call
            if kind is Kind.ITEM:
                flow.deliver(payload)
            elif kind is Kind.CREDIT:
                flow.grant(payload)
            elif kind is Kind.CLOSE:
                closing.set()
        elif kind is Kind.OPEN:
            self._calls[number] = Flow(self._link, number), asyncio.Event()
            self._tasks.create_task(self._serve_call(number, *payload))
        elif kind is Kind.LOAD:
            self._factory.set_result(payload)

    async def _serve_call(self, number: int, call_id: str | None, asked: CallOptions | ChatRequest) -> None:
        logs.CALL_ID.set(call_id)
        flow, closing = self._calls[number]
        try:
            if isinstance(asked, ChatRequest):
                async with aclosing(self._engine.chat(asked)) as outputs:
                    await _until(closing, self._drain(number, flow, outputs))
            else:
                conversation = await self._engine.open(asked)  # never cancelled, so it cannot leak a slot
                try:
                    self._link.send(Kind.OPENED, number, conversation.prompt_usage)
                    await _until(closing, _feed(flow, conversation), self._drain(number, flow, conversation.outputs()))
                finally:
                    await conversation.close()
        except Exception as error:
            self._link.send(Kind.END, number, _for_caller(error))
        del self._calls[number]
        self._pulse.has_garbage = True
        self._link.send(Kind.CLOSED, number)

    async def _drain(self, number: int, flow: _Flow, outputs: AsyncIterator[Output | ChatOutput]) -> None:
        async for output in outputs:
            await flow.put(output)
        self._link.send(Kind.END, number)


async def _load(factory: EngineFactory) -> Engine:
    try:
        return await factory()
    except StartupError:
        raise
    except Exception as error:
        log.exception("The engine failed to load")
        raise StartupError(
            f"The engine failed to load: {type(error).__name__}: {error}",
            "This was not foreseen; please report it with the traceback above.",
        ) from error


async def _until(closing: asyncio.Event, *work: Coroutine[Any, Any, None]) -> None:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in work]
        await closing.wait()
        for task in tasks:
            task.cancel()


async def _feed(flow: _Flow, conversation: Conversation) -> None:
    while (item := await flow.get()) is not None:
        await conversation.send(item)


def _for_caller(error: BaseException) -> Exception:
    """One of the contract's own errors: any other might not pickle, or need torch to unpickle."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    for kind in (BadInputError, EngineFullError):
        if isinstance(error, kind):
            return kind(str(error))
    if isinstance(error, EngineFaultError):  # its own text may quote a chat server, and that the caller
        log.error("A conversation failed", exc_info=error.__cause__)
        return EngineFaultError(str(error))
    log.error("A conversation failed", exc_info=error)
    return EngineFaultError("The engine failed. The server's log has the cause.")


if __name__ == "__main__":
    live(lambda end: _Host().run(end))
