"""A call that holds chats in place of a conversation, one at a time."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import numpy as np

from duplex_model.engine import CallOptions, NoReply, Notice, Usage
from duplex_model.errors import BadInputError
from duplex_model.messages import ChatRequest, Finished, Message
from duplex_server.events import Ask, Cancel, File, Request, Start
from duplex_server.media.chat_files import ChatFiles
from duplex_server.session.context import Services


class Chats:
    """The call's prompt, voice and settings stand in for any that a chat lacks. Each chat is told whole."""

    def __init__(self, services: Services, start: Start) -> None:
        self._services, self._start = services, start
        self.info = services.shared.ears.describe(services.engine.info)
        self.usage = Usage()
        self._options = CallOptions()
        self._answering: asyncio.Task[None] | None = None

    async def open(self) -> list[Notice]:
        self._options, notices = await self._services.options_of(self._start)
        return notices

    async def take(self, request: Request) -> None:
        tell, answering = self._services.tell, self._answering
        if isinstance(request, Cancel):
            if answering:
                answering.cancel()
                await asyncio.wait([answering])
            if self._answering:  # it had not come to its end
                self._answering = None
                await tell(NoReply())
        elif not isinstance(request, Ask):
            await tell(Notice("unknown_event", "In chat mode, input is a list of messages. This was ignored."))
        elif answering:
            await tell(Notice("busy", "A chat is being answered, so this one was ignored. Wait for its end."))
        else:
            self._answering = self._services.spawn(self._answer(request))

    async def close(self) -> None:
        """The answer's task has ended with the call."""

    async def _answer(self, ask: Ask) -> None:
        tell = self._services.tell
        last: Finished | NoReply = NoReply()
        try:
            async with aclosing(self._services.engine.chat(await self._request(ask))) as outputs:
                async for output in outputs:
                    if isinstance(output, Finished):
                        self.usage, last = self.usage + output.usage, output
                    else:
                        await tell(output)
        except BadInputError as error:
            await tell(Notice("bad_chat", str(error)))
        self._answering = None
        await tell(last)

    async def _request(self, ask: Ask) -> ChatRequest:
        if ask.refusal:
            raise BadInputError(ask.refusal)
        options, request = self._options, ask.request
        messages, files = [], ChatFiles(self._services.shared.media)
        for role, parts in ask.messages:
            decoded = [await files.decode(part) if isinstance(part, File) else [part] for part in parts]
            messages.append(Message(role, [part for each in decoded for part in each]))
        if options.system_prompt and all(message.role != "system" for message in messages):
            messages.insert(0, Message("system", options.system_prompt))
        voice = options.voice if request.voice is None and isinstance(options.voice, np.ndarray) else request.voice
        return replace(
            request, messages=tuple(messages), settings={**options.settings, **request.settings}, voice=voice
        )
