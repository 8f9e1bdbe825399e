"""Finds the functions that a call needs, for an engine that can call them only in a chat."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from duplex_model.context_window import ContextWindow
from duplex_model.engine import Calls, Instruct, Note, Notice, Respond, Text, Transcript, TurnRules
from duplex_model.errors import BadInputError, EngineFaultError
from duplex_model.history import History, Item
from duplex_model.messages import ChatRequest, Message
from duplex_server.events import Event, Request
from duplex_server.session.context import ServerContext
from duplex_server.session.transcriber import Transcriber

_TASK = (
    "You are reading the transcript of a voice call. If the user's last message needs a function, call it. "
    "If not, or if it has been called for that already, write the single word NONE."
)
_SETTINGS = {"temperature": 0, "max_turn_tokens": 192, "length_penalty": 1, "text_repetition_penalty": 1}
_CHARACTERS = 3000  # of the history, and again of the call's system prompt
_ITEM_CHARACTERS = 32  # what a message's control tokens count as
_TRIMMED = Notice("context_trimmed", "Tools are chosen from the latest part of the call, since all of it is too long.")


class ToolPass:
    """After each of the caller's turns, it has the model read the call's history. Audio never waits."""

    def __init__(self, context: ServerContext, history: History, instruct: Instruct) -> None:
        self._context, self._history, self._instruct = context, history, instruct
        self._rules = TurnRules()
        self._asked: Respond | None = None  # for the next pass
        self._unread = False  # the caller has said something since the last pass
        self._warned = False
        self._due = asyncio.Event()

    def on_request(self, request: Request) -> None:
        match request:
            case Instruct():
                self._instruct = request
            case TurnRules():
                self._rules = request
            case Text():
                self._unread = True
                self._due.set()
            case Note("user" | "assistant" as role):  # an earlier conversation's requests have had their answers
                self._unread = role == "user"
            case Respond():
                self._asked = request
                self._due.set()

    def on_event(self, event: Event) -> None:
        if isinstance(event, Transcript):
            self._unread |= bool(event.text)
            if event.last and self._rules.answers:
                self._due.set()

    async def run(self, send: Callable[[Calls | Notice], Awaitable[None]], transcriber: Transcriber | None) -> None:
        while True:
            await self._due.wait()
            if self._asked and transcriber:  # the request is about all that the caller has said before it
                await transcriber.catch_up()
            self._due.clear()
            choice, asked, unread, self._asked, self._unread = self._instruct, self._asked, self._unread, None, False
            if asked and asked.tools is not None:
                choice = Instruct(choice.system_prompt, asked.tools, asked.must_call)
            if choice.tools and (unread or (asked and choice.must_call)):
                try:
                    async with self._context.coordinator.tool_pass_slot():
                        events = await self._find_calls(choice)
                    for event in events:
                        await send(event)
                except (BadInputError, EngineFaultError) as error:
                    await send(Notice("tools_failed", f"The call's tools were not considered. {error}"))

    async def _find_calls(self, choice: Instruct) -> list[Calls | Notice]:
        prompt = (choice.system_prompt or "")[:_CHARACTERS]
        messages = [Message("system", f"{_TASK}\n\nThe assistant was told:\n{prompt}" if prompt else _TASK)]
        items = list(self._history)
        last = max((at for at, item in enumerate(items) if item.role == "user" and item.text), default=len(items))
        # The model may have begun to answer before the caller's words were known.
        early = [item for item in items[last:] if item.role == "assistant" and not item.call]
        items = [item for item in items if item not in early or self._history.was_issued(item.id)]
        fit = ContextWindow().fit(items, size_of, _CHARACTERS)
        messages += [Message(item.role, item.text, item.call) for item in fit.items]
        warns = not self._warned and bool(
            fit.left_out or fit.shortened or len(choice.system_prompt or "") > _CHARACTERS
        )
        self._warned |= warns
        request = ChatRequest(
            tuple(messages), _SETTINGS, tools=choice.tools, must_call=choice.must_call, has_slot=False
        )
        async with aclosing(self._context.engine.chat(request)) as chat:
            return [_TRIMMED] * warns + [output async for output in chat if isinstance(output, Calls | Notice)]


def size_of(item: Item) -> int:
    return item.characters + _ITEM_CHARACTERS
