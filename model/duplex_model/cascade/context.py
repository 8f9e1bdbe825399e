"""A call's chat context: its prompt, its tools and its recent messages."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from duplex_model.cascade.llm import Message
from duplex_model.cascade.llm.rendering import NO_REPLY, alternating, as_instructions
from duplex_model.cascade.prompt import Prompt
from duplex_model.context_window import ContextWindow, Fit
from duplex_model.dialogue.responder import NO_SPEECH
from duplex_model.engine import Instruct, Notice, Respond, Tool
from duplex_model.history import Item
from duplex_model.tokenising import BYTES_PER_TOKEN, may_fit
from duplex_model.tools import cut_to_fit, declaration_lines

MIN_ROOM_TOKENS = 96  # for the caller's words


class Request(NamedTuple):
    messages: list[Message]
    tools: Sequence[Tool]
    tokens: int  # at most
    fit: Fit
    instructions_cut: bool


class ChatContext:
    """Turns a call's history into requests that fit the model's window."""

    def __init__(self, prompt: Prompt, count: Callable[[Message], int], limit_tokens: int, instruct: Instruct) -> None:
        """`limit_tokens` leaves room for a reply."""
        self.prompt, self.instruct, self._limit_tokens = prompt, instruct, limit_tokens
        self.count_with(count)

    def count_with(self, count: Callable[[Message], int], min_room_tokens: int = 0) -> None:
        self._count = count
        opening = [*self.prompt.opening, *self.prompt.time]
        self.opening_tokens = sum(map(count, opening)) + self._declared_tokens(self.instruct.tools)
        self.room_tokens = max(self._limit_tokens - self.opening_tokens, min_room_tokens)
        self._filler_tokens = max(count(Message("user", NO_SPEECH)), count(Message("assistant", NO_REPLY)))

    def request(self, window: ContextWindow, history: Iterable[Item], asked: Respond) -> Request:
        """The messages that ask for a reply. This changes no state, so the reply can be discarded."""
        tools = self.instruct.tools if asked.tools is None else asked.tools
        room = self._history_tokens + self._declared_tokens(self.instruct.tools) - self._declared_tokens(tools)
        history = list(history)
        wanted = asked.instructions or ("" if history else self.prompt.greeting)
        instructions = cut_to_fit(
            wanted[: room * BYTES_PER_TOKEN],
            lambda text: self.cost(Item("", "system", text)) <= room // 2,
        )
        last = [Item("", "system", instructions)] if instructions.strip() else []
        room -= sum(map(self.cost, last))
        fit = window.fit(history, self.cost, room)
        messages = alternating([*self.prompt.opening, *map(_message, fit.items)], instructions)
        tokens = self.opening_tokens + self.room_tokens - room + fit.size
        return Request(self.prompt.with_time(messages), tools, tokens, fit, instructions != wanted)

    def prefix(self, window: ContextWindow, history: Iterable[Item]) -> list[Message]:
        """The messages that the next request will most likely start with."""
        messages = self.request(window, history, Respond()).messages
        return messages[: max((at for at, each in enumerate(messages) if each.role == "user"), default=0)]

    def make_room(self, window: ContextWindow, history: Iterable[Item]) -> list[Notice]:
        return window.make_room(history, self.cost, self._history_tokens)

    def cost(self, item: Item) -> int:
        """In tokens, with any note that `alternating` may add for it."""
        if not may_fit(item.text, self.room_tokens):
            return max(len(item.text), self.room_tokens + 1)
        message = Message("user", as_instructions(item.text)) if item.role == "system" else _message(item)
        return self._count(message) + self._filler_tokens * (item.role == "tool")

    @property
    def _history_tokens(self) -> int:
        return self.room_tokens - 2 * self._filler_tokens

    def _declared_tokens(self, tools: Sequence[Tool]) -> int:
        return self._count(Message("user", declaration_lines(tools))) if tools else 0


def _message(item: Item) -> Message:
    return Message(item.role, item.text, item.cut_off, item.call)
