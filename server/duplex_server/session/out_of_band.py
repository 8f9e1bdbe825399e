"""Writes texts about a call, such as a summary, that stay outside its conversation."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

from duplex_model.context_window import ContextWindow, Fit
from duplex_model.engine import Instruct, Notice
from duplex_model.errors import BadInputError, EngineFaultError
from duplex_model.fairness import CALLER
from duplex_model.history import History, Item
from duplex_model.messages import ChatRequest, Message
from duplex_model.settings import MAX_ANSWER_TOKENS
from duplex_server.events import CancelOutOfBand, Event, OutOfBand, OutOfBandOutput, Request
from duplex_server.session.context import ServerContext
from duplex_server.session.control import CallControl
from duplex_server.session.tools import size_of

_ROOMS = 32_000, 12_000, 5000, 2000, 800  # in characters. Only the engine knows what fits, and it refuses quickly
_TRIMMED = Notice("context_trimmed", "The out-of-band response has read only the latest part of its input.")


class OutOfBandResponses:
    """An `Observer`. Each runs beside the call, at the priority of a chat."""

    def __init__(self, context: ServerContext, call: CallControl, history: History, prompt: str | None) -> None:
        self._context, self._call, self._history, self._prompt = context, call, history, prompt
        self._running: dict[str, asyncio.Task[None]] = {}

    def on_request(self, request: Request) -> None:
        match request:
            case Instruct(prompt):
                self._prompt = prompt
            case OutOfBand():
                items = [replace(item) for item in self._history] if request.items is None else request.items
                task = self._running[request.id] = self._call.spawn(self._answer(request, items))
                task.add_done_callback(lambda _: self._running.pop(request.id))
            case CancelOutOfBand() if running := self._running.get(request.id):
                running.cancel()

    def on_event(self, event: Event) -> None:
        pass

    async def _answer(self, asked: OutOfBand, items: list[Item]) -> None:
        CALLER.set(replace(CALLER.get(), live=False))
        try:
            async with self._context.coordinator.tool_pass_slot():
                for room in _ROOMS:
                    fit = ContextWindow().fit(items, size_of, room)
                    try:
                        return await self._stream(asked, fit)
                    except BadInputError:
                        if room == _ROOMS[-1]:
                            raise
        except (BadInputError, EngineFaultError) as error:
            await self._call.send(OutOfBandOutput(asked.id, Notice("chat_failed", str(error))))

    async def _stream(self, asked: OutOfBand, fit: Fit) -> None:
        messages = [Message(item.role, item.text, item.call) for item in fit.items]
        if asked.instructions and asked.items is None:  # a small model follows what it has read last
            messages.append(Message("system", asked.instructions))
        elif prompt := asked.instructions or self._prompt:
            messages.insert(0, Message("system", prompt))
        settings = {"max_turn_tokens": min(asked.max_tokens, MAX_ANSWER_TOKENS)} if asked.max_tokens else {}
        request = ChatRequest(tuple(messages), settings, tools=asked.tools, must_call=asked.must_call, has_slot=False)
        warnings = [_TRIMMED] * bool(fit.left_out or fit.shortened)
        async with aclosing(self._context.engine.chat(request)) as outputs:
            async for output in outputs:
                if warnings:  # only now is the request known to fit
                    await self._call.send(warnings.pop())
                await self._call.send(output if isinstance(output, Notice) else OutOfBandOutput(asked.id, output))
