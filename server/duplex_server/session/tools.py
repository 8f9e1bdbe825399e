"""Finds the functions that a call needs, for an engine that can call them only in a chat."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing

from duplex_model.engine import Calls, Instruct, Note, Notice, ReplyChunk, Respond, Text, Transcript
from duplex_model.errors import BadInputError, EngineFaultError
from duplex_model.messages import ChatRequest, Message
from duplex_model.tools import NO_RESULT_YET
from duplex_server.engine.client import EngineClient
from duplex_server.events import Answer, Event, Request

_TASK = (
    "You are reading the transcript of a voice call. If the user's last message needs a function, call it. "
    "If not, or if it has been called for that already, write the single word NONE."
)
_SETTINGS = {"temperature": 0, "max_turn_tokens": 192, "length_penalty": 1, "text_repetition_penalty": 1}
_MESSAGES = 16
_CHARACTERS = 3000  # of those messages together, and again of the call's system prompt
_MESSAGE_CHARACTERS = 1500


class ToolPass:
    """Keeps the call's transcript, and after each of the caller's turns has the model read it. Audio never waits."""

    def __init__(
        self, engine: EngineClient, slot: Callable[[], AbstractAsyncContextManager[object]], instruct: Instruct
    ) -> None:
        self._engine, self._slot, self._instruct = engine, slot, instruct
        self._messages: deque[Message] = deque(maxlen=_MESSAGES)
        self._reply = 0
        self._unread = False  # the caller has said something since the last pass
        self._due = asyncio.Event()

    def on_request(self, request: Request) -> None:
        match request:
            case Instruct():
                self._instruct = request
            case Text(text):
                self._add(Message("user", text))
                self._due.set()
            case Note(role, text, call):
                for earlier in [each for each in self._messages if call and each.call == call]:
                    self._messages.remove(earlier)
                self._add(Message(role, text, call))
            case Respond():
                self._due.set()

    def on_event(self, event: Event) -> None:
        match event:
            case Transcript(text, last=last):
                self._add(Message("user", text), joins=True)
                if last:
                    self._due.set()
            case Answer(chunk=ReplyChunk(reply, text)) if text:
                self._add(Message("assistant", text), joins=reply == self._reply)
                self._reply = reply

    async def run(self, send: Callable[[Calls | Notice], Awaitable[None]]) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            if self._unread and self._instruct.tools:
                self._unread = False
                try:
                    async with self._slot():
                        events = await self._find_calls()
                    for event in events:
                        await send(event)
                except (BadInputError, EngineFaultError) as error:
                    await send(Notice("tools_failed", f"The call's tools were not considered. {error}"))

    async def _find_calls(self) -> list[Calls | Notice]:
        prompt = (self._instruct.system_prompt or "")[:_CHARACTERS]
        messages = [Message("system", f"{_TASK}\n\nThe assistant was told:\n{prompt}" if prompt else _TASK)]
        last = max((place for place, each in enumerate(self._messages) if each.role == "user"), default=-1)
        # The model may have begun to answer before the caller's words were known.
        messages += [each for place, each in enumerate(self._messages) if place <= last or each.role != "assistant"]
        request = ChatRequest(tuple(messages), _SETTINGS, tools=self._instruct.tools)
        async with aclosing(self._engine.chat(request)) as chat:
            outputs = [output async for output in chat if isinstance(output, Calls | Notice)]
        for call in (call for output in outputs if isinstance(output, Calls) for call in output.calls):
            self._add(Message("tool", NO_RESULT_YET, call))
        return outputs

    def _add(self, message: Message, *, joins: bool = False) -> None:
        messages, text = self._messages, str(message.content)
        if not text and not message.call:
            return
        self._unread |= message.role == "user"
        if joins and messages and messages[-1].role == message.role:
            text = f"{messages.pop().content}{' ' * (message.role == 'user')}{text}"
        kept = text[-_MESSAGE_CHARACTERS:] if joins else text[:_MESSAGE_CHARACTERS]  # of speech, the latest matters
        messages.append(Message(message.role, kept, message.call))
        while sum(len(each.content) for each in messages) > _CHARACTERS:
            messages.popleft()
