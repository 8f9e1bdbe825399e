"""The content of a call with `mode=chat`: lists of messages, answered one at a time."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace

import numpy as np

from duplex_model.engine import CallOptions, NoReply, Notice, Usage
from duplex_model.errors import BadInputError
from duplex_model.fairness import CALLER
from duplex_model.messages import ChatRequest, Finished, Message
from duplex_server.events import Cancel, ChatInput, Event, File, Request
from duplex_server.media.chat_files import ChatFiles
from duplex_server.session.context import ServerContext
from duplex_server.session.task_scope import TaskScope

Send = Callable[[Event], Awaitable[None]]


class ChatHandler:
    """The call's prompt, voice and settings apply to any chat that has none of its own."""

    def __init__(self, context: ServerContext, options: CallOptions) -> None:
        self.usage = Usage()
        self._context, self._options = context, options
        self._answering: asyncio.Task[None] | None = None

    async def on_request(self, request: Request, send: Send, tasks: TaskScope) -> None:
        if isinstance(request, Cancel):
            if answering := self._answering:
                answering.cancel()
                await asyncio.wait([answering])
            if self._answering:  # it had not come to its end
                self._answering = None
                await send(NoReply())
        elif not isinstance(request, ChatInput):
            await send(Notice("unknown_event", "In chat mode, input is a list of messages. This was ignored."))
        elif self._answering:
            await send(Notice("busy", "A chat is being answered, so this one was ignored. Wait for its end."))
        else:
            self._answering = tasks.spawn(self._answer(request, send))

    async def _answer(self, chat: ChatInput, send: Send) -> None:
        CALLER.set(replace(CALLER.get(), live=False))
        last: Finished | NoReply = NoReply()
        try:
            async with aclosing(self._context.engine.chat(await self._request(chat))) as outputs:
                async for output in outputs:
                    if isinstance(output, Finished):
                        self.usage, last = self.usage + output.usage, output
                    else:
                        await send(output)
        except BadInputError as error:
            await send(Notice("bad_chat", str(error)))
        self._answering = None
        await send(last)

    async def _request(self, chat: ChatInput) -> ChatRequest:
        if chat.refusal:
            raise BadInputError(chat.refusal)
        options, request = self._options, chat.request
        messages, files = [], ChatFiles(self._context.coordinator.run_media)
        for role, parts in chat.messages:
            decoded = [await files.decode(part) if isinstance(part, File) else [part] for part in parts]
            messages.append(Message(role, [part for each in decoded for part in each]))
        if options.system_prompt and all(message.role != "system" for message in messages):
            messages.insert(0, Message("system", options.system_prompt))
        voice = options.voice if request.voice is None and isinstance(options.voice, np.ndarray) else request.voice
        return replace(
            request, messages=tuple(messages), settings={**options.settings, **request.settings}, voice=voice
        )
