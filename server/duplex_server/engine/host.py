"""The engine's process. It loads an engine, and serves it to the server's main process and to each front end."""

import asyncio
import gc
import logging
import os
import socket
import sys
from collections.abc import AsyncIterator, Coroutine
from contextlib import aclosing
from typing import Any, cast

from duplex_model.engine import Audio, Conversation, Engine, Input, Output, Usage, WhisperEngine
from duplex_model.errors import BadInputError, EngineFaultError, EngineFullError, StartupError
from duplex_model.fairness import CALLER, Caller
from duplex_model.isolation import RUNNER
from duplex_model.messages import ChatOutput, ChatRequest
from duplex_model.speech.whisper import WhisperRequest
from duplex_server.engine.client import EngineFactory
from duplex_server.engine.messages import Flow, Kind, OpenRequest, OptionsCheck
from duplex_server.ipc.channel import Channel, SocketChannel
from duplex_server.ipc.pool import EngineWorkers
from duplex_server.ipc.process import SWITCH_INTERVAL_S, run_child
from duplex_server.telemetry import logs
from duplex_server.telemetry.loop_monitor import LoopMonitor

log = logging.getLogger("duplex_server.engine.host")

_YOUNG_OBJECTS = 20_000  # between collections, which find little: a call has no reference cycles
_CLOSING_S = 5.0
_READY_WORKERS = 2  # for frames, so that one is free while another key's takes long

_Flow = Flow[Output | ChatOutput, Input]


class _Client:
    """One channel and its calls, which end with it."""

    engine: Engine

    def __init__(self, closing: set[asyncio.Task[Any]]) -> None:
        """`closing` is shared: the tasks of clients that have gone, and whose calls still hold their slots."""
        self._closing = closing
        self.channel = Channel(self._on_message)
        self.factory: asyncio.Future[EngineFactory] = asyncio.get_running_loop().create_future()
        self._calls: dict[int, tuple[_Flow, asyncio.Event]] = {}
        self._tasks = asyncio.TaskGroup()

    async def serve(self, engine: Engine, end: socket.socket | None = None) -> None:
        """Without `end`, the channel is connected already."""
        self.engine = engine
        async with self._tasks:
            if end:
                await self.channel.connect(end)
            await self.channel.lost.wait()
            if task := asyncio.current_task():
                self._closing.add(task)
                task.add_done_callback(self._closing.discard)
            for _, closing in self._calls.values():
                closing.set()

    def _on_message(self, kind: Kind, number: int, payload: Any = None) -> None:
        if call := self._calls.get(number):
            flow, closing = call
            if kind is Kind.ITEM:
                flow.deliver(payload)
            elif kind is Kind.CREDIT:
                flow.grant(payload)
            elif kind is Kind.CLOSE:
                closing.set()
        elif kind is Kind.OPEN:
            self._calls[number] = Flow(self.channel, number), asyncio.Event()
            self._tasks.create_task(self._serve_call(number, *payload))
        elif kind is Kind.LOAD:
            self.factory.set_result(payload)

    async def _serve_call(self, number: int, call_id: str | None, caller: Caller, request: OpenRequest) -> None:
        logs.CALL_ID.set(call_id)
        CALLER.set(caller)
        flow, closing = self._calls[number]
        try:
            if isinstance(request, ChatRequest):
                async with aclosing(self.engine.chat(request)) as outputs:
                    await _until(closing, self._drain(number, flow, outputs))
            elif isinstance(request, OptionsCheck):
                await self.engine.check(request.options)
                self.channel.send(Kind.OPENED, number, Usage())
            elif isinstance(request, WhisperRequest):
                self.channel.send(Kind.OPENED, number, await cast(WhisperEngine, self.engine).run_whisper(request))
            else:
                if self._closing:
                    await asyncio.wait(self._closing, timeout=_CLOSING_S)
                conversation = await self.engine.open(request)  # never cancelled, so it cannot leak a slot
                try:
                    self.channel.send(Kind.OPENED, number, conversation.prompt_usage)
                    await _until(closing, _feed(flow, conversation), self._drain(number, flow, conversation.outputs()))
                finally:
                    await conversation.close()
        except Exception as error:
            self.channel.send(Kind.END, number, _for_caller(error))
        del self._calls[number]
        self.channel.send(Kind.CLOSED, number)

    async def _drain(self, number: int, flow: _Flow, outputs: AsyncIterator[Output | ChatOutput]) -> None:
        async for output in outputs:
            await flow.put(output)
        self.channel.send(Kind.END, number)


async def _serve(end: socket.socket, sockets: SocketChannel) -> None:
    workers = EngineWorkers()
    RUNNER.set(workers.run)
    parent = _Client(closing := set[asyncio.Task[Any]]())
    await parent.channel.connect(end)
    try:
        engine = await _load(await parent.factory)
        if workers.live.workers:  # its warm-up has used one, as its calls will
            await workers.live.keep_ready(_READY_WORKERS)
    except StartupError as error:
        parent.channel.send(Kind.LOADED, 0, error)
        await parent.channel.lost.wait()
        return
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    gc.collect()  # what loading left behind, once
    gc.freeze()  # a full collection would otherwise walk the whole model in mid-call
    gc.set_threshold(_YOUNG_OBJECTS)
    async with asyncio.TaskGroup() as tasks:  # the front ends have exited before the parent's channel closes
        sockets.listen(lambda passed, _: tasks.create_task(_Client(closing).serve(engine, passed)))
        parent.channel.send(Kind.LOADED, 0, engine.info)
        reporting = tasks.create_task(_send_vitals(engine, workers, parent.channel))
        await parent.serve(engine)
        reporting.cancel()
    await engine.close()
    await workers.close()
    gc.unfreeze()  # or Triton's bindings report every frozen object as a leak on exit


async def _send_vitals(engine: Engine, workers: EngineWorkers, channel: Channel) -> None:
    monitor = LoopMonitor("engine")
    while True:
        own = await monitor.measure() | workers.vitals()
        try:
            channel.send(Kind.VITALS, 0, ({**own, **engine.vitals()}, engine.take_batches()))
        except Exception:
            log.exception("The engine is broken")
            os._exit(1)  # an orderly exit could wait for the broken device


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
        if not isinstance(item, Audio):  # or a call's whole backlog would be one turn of the event loop
            await asyncio.sleep(0)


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
    run_child(_serve)
