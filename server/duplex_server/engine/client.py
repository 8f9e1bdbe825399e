"""An `Engine` that runs in a process of its own, so that socket work never delays a model step."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from duplex_model.engine import CallOptions, Engine, EngineInfo, Input, Output, Usage
from duplex_model.errors import EngineLostError, StartupError
from duplex_model.messages import ChatOutput, ChatRequest
from duplex_server.ipc.channel import Channel, Flow, Kind, UnitGatherer
from duplex_server.ipc.process import ChildProcess
from duplex_server.telemetry import logs

EngineFactory = Callable[[], Awaitable[Engine]]
"""Runs in the engine's process, so it must survive pickling."""

Batches = Mapping[str, Mapping[int, int]]

_SILENT_S = 15  # without the vitals that it sends each second, the process has hung
_EXIT_S = 0.3  # from the link's end; freeing a GPU can take much longer


class EngineProcess:
    info: EngineInfo

    def __init__(self, on_batches: Callable[[Batches], None]) -> None:
        self._on_batches = on_batches
        self._silent_s = 0
        self._loss: str | None = None
        self._vitals: Mapping[str, float] = {}
        self._link = Channel(self._on_message)
        self._process = ChildProcess("The engine process", self._link, self._on_exit)
        self._loaded: asyncio.Future[EngineInfo | StartupError] = asyncio.get_running_loop().create_future()
        self._conversations: dict[int, _RemoteConversation] = {}
        self._numbers = itertools.count(1)

    @classmethod
    async def start(
        cls, factory: EngineFactory, on_batches: Callable[[Batches], None] = lambda batches: None
    ) -> "EngineProcess":
        """Returns once the engine has loaded. Raises `StartupError`."""
        self = cls(on_batches)
        await self._process.spawn("duplex_server.engine.host")
        try:
            self._link.send(Kind.LOAD, payload=factory)
            loaded = await self._loaded
            if isinstance(loaded, StartupError):
                raise loaded
        except BaseException:
            await self._process.kill()
            raise
        self.info = loaded
        return self

    def vitals(self) -> Mapping[str, float]:
        return self._vitals

    def take_batches(self) -> Batches:
        """None are kept: they go to `on_batches` as they come."""
        return {}

    async def open(self, options: CallOptions) -> "_RemoteConversation":
        conversation = self._begin(options, self.info.whole_units and not options.half_duplex)
        try:
            await conversation.wait_until_open()
        except BaseException:
            await conversation.close()
            raise
        return conversation

    async def chat(self, request: ChatRequest) -> AsyncGenerator[ChatOutput]:
        remote = self._begin(request, whole_units=False)
        try:
            async for output in remote.outputs():
                yield output
        finally:
            await remote.close()

    async def lost(self) -> str:
        """Waits until the process has died or hung, fails its conversations, and says what happened."""
        while self._silent_s < _SILENT_S and not self._link.lost.is_set():
            self._silent_s += 1  # counted and not timed, so that a stall of this process is not taken for the engine's
            with suppress(TimeoutError):
                await asyncio.wait_for(self._link.lost.wait(), 1)
        if self._link.lost.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), _EXIT_S)
            self._on_exit("The engine process has died.")
        self._on_exit(f"The engine process has hung: it sent nothing for {_SILENT_S} s.")
        assert self._loss
        return self._loss

    async def kill(self) -> None:
        await self._process.kill()

    async def close(self) -> None:
        await self._process.close()

    def _begin(self, asked: CallOptions | ChatRequest, whole_units: bool) -> "_RemoteConversation":
        if self._loss:
            raise EngineLostError(self._loss)
        number = next(self._numbers)
        self._link.send(Kind.OPEN, number, (logs.CALL_ID.get(), asked))
        self._conversations[number] = _RemoteConversation(self._link, number, whole_units)
        return self._conversations[number]

    def _on_exit(self, cause: str) -> None:
        self._loss = self._loss or cause
        if not self._loaded.done():
            fix = "Check the messages above and the free memory."
            self._loaded.set_result(StartupError(f"{cause} It had not finished loading.", fix))
        for conversation in self._conversations.values():
            conversation.on_message(Kind.END, EngineLostError(cause))
            conversation.on_message(Kind.CLOSED, None)
        self._conversations.clear()

    def _on_message(self, kind: Kind, number: int, payload: Any) -> None:
        if conversation := self._conversations.get(number):
            conversation.on_message(kind, payload)
            if kind is Kind.CLOSED:
                del self._conversations[number]
        elif kind is Kind.VITALS:
            self._vitals, self._silent_s = payload[0], 0
            self._on_batches(payload[1])
        elif kind is Kind.LOADED and not self._loaded.done():
            self._loaded.set_result(payload)


class _RemoteConversation:
    def __init__(self, link: Channel, number: int, whole_units: bool) -> None:
        self._gathered = UnitGatherer() if whole_units else None
        self.prompt_usage = Usage()
        self._link = link
        self._number = number
        self._flow: Flow[Input, Output] = Flow(link, number)
        self._error: Exception | None = None
        self._answered = asyncio.Event()
        self._opened = False
        self._closed = asyncio.Event()

    async def wait_until_open(self) -> None:
        await self._answered.wait()
        if self._error and not self._opened:
            raise self._error

    async def send(self, item: Input) -> None:
        """After a failure input is dropped: `outputs` reports it, behind the answers that came before."""
        for each in self._gathered.take(item) if self._gathered else [item]:
            await self._flow.put(each)

    async def outputs(self) -> AsyncIterator[Any]:
        while (output := await self._flow.get()) is not None:
            yield output
        if self._error:
            raise self._error

    async def close(self) -> None:
        self._flow.end()
        self._link.send(Kind.CLOSE, self._number)
        await self._closed.wait()

    def on_message(self, kind: Kind, payload: Any) -> None:
        match kind:
            case Kind.ITEM:
                self._flow.deliver(payload)
            case Kind.CREDIT:
                self._flow.grant(payload)
            case Kind.OPENED:
                self.prompt_usage, self._opened = payload, True
                self._answered.set()
            case Kind.END:
                self._error = self._error or payload
                self._flow.end()
                self._answered.set()
            case Kind.CLOSED:
                self._closed.set()
