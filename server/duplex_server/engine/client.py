"""The `Engine` contract across processes, so that socket work never delays a model step."""

import asyncio
import itertools
import socket
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from duplex_model.engine import INPUT_RATE, Audio, CallOptions, Engine, EngineInfo, Input, Output, Usage
from duplex_model.errors import EngineLostError, StartupError
from duplex_model.fairness import CALLER
from duplex_model.messages import ChatOutput, ChatRequest
from duplex_model.speech.whisper import Decoded, WhisperRequest
from duplex_server.engine.messages import Flow, Kind, OpenRequest, OptionsCheck
from duplex_server.ipc.channel import Channel
from duplex_server.ipc.process import ChildProcess
from duplex_server.telemetry import logs

EngineFactory = Callable[[], Awaitable[Engine]]
"""Runs in the engine's process, so it must survive pickling."""

OnVitals = Callable[[Mapping[str, float], Mapping[str, Mapping[int, int]]], None]
"""Is given the engine's vitals and its batches, once a second."""

_SILENT_S = 15  # without the vitals that it sends each second, the process has hung
_EXIT_S = 0.3  # from the channel's end; freeing a GPU can take much longer
_MOST_PIECES = 100


class EngineClient:
    """Opens conversations and chats over one channel. Each front end has its own."""

    info: EngineInfo

    def __init__(self) -> None:
        self.channel = Channel(self._on_message)
        self._loss: str | None = None
        self._conversations: dict[int, _RemoteConversation] = {}
        self._numbers = itertools.count(1)

    async def open(self, options: CallOptions) -> "_RemoteConversation":
        conversation = self._begin(options, self.info.whole_units and not options.half_duplex)
        try:
            conversation.prompt_usage = await conversation.wait_until_open()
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

    async def check(self, options: CallOptions) -> None:
        await self._ask(OptionsCheck(options))

    async def run_whisper(self, request: WhisperRequest) -> Decoded:
        decoded: Decoded = await self._ask(request)
        return decoded

    def fail(self, cause: str) -> None:
        """Ends every conversation with `EngineLostError`, and refuses new ones."""
        self._loss = self._loss or cause
        for conversation in self._conversations.values():
            conversation.on_message(Kind.END, EngineLostError(cause))
            conversation.on_message(Kind.CLOSED, None)
        self._conversations.clear()

    async def _ask(self, request: OptionsCheck | WhisperRequest) -> Any:
        """The engine answers these once, and closes them itself."""
        return await self._begin(request, whole_units=False).wait_until_open()

    def _begin(self, request: OpenRequest, whole_units: bool) -> "_RemoteConversation":
        if self._loss:
            raise EngineLostError(self._loss)
        number = next(self._numbers)
        self.channel.send(Kind.OPEN, number, (logs.CALL_ID.get(), CALLER.get(), request))
        self._conversations[number] = _RemoteConversation(self.channel, number, whole_units)
        return self._conversations[number]

    def _on_message(self, kind: Kind, number: int, payload: Any = None) -> None:
        if conversation := self._conversations.get(number):
            conversation.on_message(kind, payload)
            if kind is Kind.CLOSED:
                del self._conversations[number]


class EngineProcess(EngineClient):
    """The first client, which starts the engine's process and watches it."""

    def __init__(self, on_vitals: OnVitals) -> None:
        super().__init__()
        self._on_vitals = on_vitals
        self._silent_s = 0
        self._process = ChildProcess("The engine process", self.channel, self.fail)
        self._loaded: asyncio.Future[EngineInfo | StartupError] = asyncio.get_running_loop().create_future()

    @classmethod
    async def start(cls, factory: EngineFactory, on_vitals: OnVitals = lambda *_: None) -> "EngineProcess":
        """Returns once the engine has loaded. Raises `StartupError`."""
        self = cls(on_vitals)
        await self._process.spawn("duplex_server.engine.host")
        try:
            self.channel.send(Kind.LOAD, 0, factory)
            loaded = await self._loaded
            if isinstance(loaded, StartupError):
                raise loaded
        except BaseException:
            await self._process.kill()
            raise
        self.info = loaded
        return self

    def new_connection(self) -> socket.socket:
        """For the channel of another client."""
        theirs, engines = socket.socketpair()
        with engines:
            self._process.sockets.send(engines)  # if the engine has died, `lost` says so
        return theirs

    async def lost(self) -> str:
        """Waits until the process has died or hung, fails this client's conversations, and says what happened."""
        while self._silent_s < _SILENT_S and not self.channel.lost.is_set():
            self._silent_s += 1  # counted and not timed, so that a stall of this process is not taken for the engine's
            with suppress(TimeoutError):
                await asyncio.wait_for(self.channel.lost.wait(), 1)
        if self.channel.lost.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), _EXIT_S)
            self.fail("The engine process has died.")
        self.fail(f"The engine process has hung: it sent nothing for {_SILENT_S} s.")
        assert self._loss
        return self._loss

    def fail(self, cause: str) -> None:
        super().fail(cause)
        if not self._loaded.done():
            fix = "Check the messages above and the free memory."
            self._loaded.set_result(StartupError(f"{cause} It had not finished loading.", fix))

    async def kill(self) -> None:
        await self._process.kill()

    async def close(self) -> None:
        await self._process.close()

    def _on_message(self, kind: Kind, number: int, payload: Any = None) -> None:
        if kind is Kind.VITALS:
            self._silent_s = 0
            self._on_vitals(*payload)
        elif kind is Kind.LOADED and not self._loaded.done():
            self._loaded.set_result(payload)
        else:
            super()._on_message(kind, number, payload)


class _RemoteConversation:
    def __init__(self, channel: Channel, number: int, whole_units: bool) -> None:
        self.prompt_usage = Usage()
        self._channel, self._number = channel, number
        self._joiner = UnitJoiner() if whole_units else None
        self._flow: Flow[Input, Output] = Flow(channel, number)
        self._error: Exception | None = None
        self._answered = asyncio.Event()
        self._answer: Any = None
        self._closed = asyncio.Event()

    async def wait_until_open(self) -> Any:
        await self._answered.wait()
        if self._answer is None:
            self._raise_error()
        return self._answer

    async def send(self, item: Input) -> None:
        """After a failure, input is dropped. `outputs` reports the failure after the answers that came before it."""
        for each in self._joiner.add(item) if self._joiner else [item]:
            await self._flow.put(each)
            if self._joiner and isinstance(each, Audio):  # the unit begins while this process runs the voice detector
                self._channel.flush()

    async def outputs(self) -> AsyncIterator[Any]:
        while (output := await self._flow.get()) is not None:
            yield output
        self._raise_error()

    async def close(self) -> None:
        self._flow.end()
        self._channel.send(Kind.CLOSE, self._number)
        await self._closed.wait()

    def on_message(self, kind: Kind, payload: Any) -> None:
        match kind:
            case Kind.ITEM:
                self._flow.deliver(payload)
            case Kind.CREDIT:
                self._flow.grant(payload)
            case Kind.OPENED:
                self._answer = payload
                self._answered.set()
            case Kind.END:
                self._error = self._error or payload
                self._flow.end()
                self._answered.set()
            case Kind.CLOSED:
                self._closed.set()

    def _raise_error(self) -> None:
        if self._error:
            raise type(self._error)(*self._error.args)  # a copy, since its traceback would refer to this object


class UnitJoiner:
    """Joins a second's pieces of audio, for an engine that would only do the same. It spares both ends 24 messages."""

    def __init__(self) -> None:
        self._pieces: list[Audio] = []
        self._samples = 0

    def add(self, item: Input) -> list[Input]:
        """Returns what must be sent now. Any other item keeps its place among the samples."""
        if not isinstance(item, Audio):
            return [*self._joined(), item]
        units, self._samples = divmod(self._samples + len(item.samples), INPUT_RATE)
        if units and self._samples:  # it reaches into the next unit, which must not get an earlier piece's id
            return [*self._joined(), item]
        self._pieces.append(item)
        return self._joined() if units or len(self._pieces) >= _MOST_PIECES else []

    def _joined(self) -> list[Input]:
        pieces, self._pieces = self._pieces, []
        input_id = next((piece.input_id for piece in reversed(pieces) if piece.input_id), None)
        return [Audio(np.concatenate([piece.samples for piece in pieces]), input_id)] if pieces else []
