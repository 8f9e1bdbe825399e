"""A call's chat context: its prompt, its tools and its recent messages."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from duplex_model.cascade.llm import CHARACTERS_PER_TOKEN, Message
from duplex_model.cascade.llm.rendering import NO_REPLY, alternating, as_instructions
from duplex_model.context_window import ContextWindow, Fit
from duplex_model.dialogue.responder import NO_SPEECH
from duplex_model.engine import Instruct, Notice, Respond, Tool
from duplex_model.history import Item
from duplex_model.tools import cut_to_fit, declaration_lines

_ROLE = "You are a friendly voice assistant. Answer the user in one short sentence."
_DEFAULT = f"{_ROLE} You do not know the current time, date, weather or news."
# A small model copies these more than it follows the prompt. An answer comes last in its sentence, where it is
# easiest to catch. A name here would become the caller's, and a refusal would spread to plain questions.
_EXAMPLES = (
    ("What are you called?", "I'm your voice assistant."),
    ("What is my name?", "You haven't told me your name yet."),
    ("My favorite fruit is mango.", "Got it, your favorite fruit is mango."),
    ("What is the capital of Kenya?", "The capital of Kenya is Nairobi."),
    ("I'm a teacher.", "Nice, you are a teacher."),
    ("Which metal is liquid?", "The liquid metal is mercury."),
    ("Do you remember my favorite fruit?", "Yes, your favorite fruit is mango."),
    ("Who wrote Dracula?", "Dracula was written by Bram Stoker."),
)
# That model invents the time and the weather whatever the prompt says, so such questions get a fixed answer.
_CANNOT_KNOW = "I can't tell, because I have no clock and no internet."
_SKY = r"(?:rain(?:ing|y)?|snow(?:ing|y)?|sunny|cloudy|windy|stormy?|hot|cold|warm|freezing)\b"
_WHEN = (
    r"(?:today|tonight|tomorrow|yesterday|now|later|outside|here|last night"
    r"|this (?:week(?:end)?|morning|afternoon|evening)|on \w+day)\b"
)
_END = r"(?:,? please)?\W*$"
_ABOUT_NOW = re.compile(
    r"(?=.*\?|(?:what|who|how|is|will|do|tell|give|can|could|please|hey)\b).*\b(?:"  # a question or request, with:
    rf"(?:{_SKY}|(?:weather|temperature|forecast|news|umbrella|who won|what happened)\b)[^,.?!]*\b{_WHEN}"
    rf"|(?:the|any|current|latest|today's|tomorrow's) (?:weather|forecast|news|headlines)(?: like)?"
    rf"(?:{_END}| in\b| for\b)"
    rf"|(?:(?<!all )(?<!at )the|current|today's) (?:time|date|temperature)(?:{_END}| (?:right )?{_WHEN})"
    r"|(?:the|current) time in\b|current (?:day|month|year)\b"
    r"|(?:time|date|day|week|month|year) (?:is it|it is|is this|is today|are we)\b"
    rf"|what(?:'s| is) today{_END}|(?:is|will) it (?:be |going to )*{_SKY}{_END}|how {_SKY} is it{_END}"
    r")",
    re.IGNORECASE,
)


class Prompt(NamedTuple):
    opening: list[Message]  # the fixed start of every request
    declines_the_present: bool = False

    def refusal(self, said: str) -> str | None:
        """A fixed answer to give in place of the model's, if any."""
        about_now = self.declines_the_present and _ABOUT_NOW.match(" ".join(said.split())[-300:])
        return _CANNOT_KNOW if about_now else None


def prompt_for(system_prompt: str | None, *, embedded: bool, tools: bool = False) -> Prompt:
    if system_prompt and system_prompt.strip():
        return Prompt([Message("system", system_prompt.strip())])
    opening = [Message("system", _ROLE if tools else _DEFAULT)]
    for question, answer in _EXAMPLES if embedded else ():
        opening += [Message("user", question), Message("assistant", answer)]
    return Prompt(opening, declines_the_present=embedded)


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
        self.prompt, self.instruct, self._count = prompt, instruct, count
        self.opening_tokens = sum(map(count, prompt.opening)) + self._declared_tokens(instruct.tools)
        self.room_tokens = limit_tokens - self.opening_tokens
        self._filler_tokens = max(count(Message("user", NO_SPEECH)), count(Message("assistant", NO_REPLY)))

    def request(self, window: ContextWindow, history: Iterable[Item], asked: Respond) -> Request:
        """The messages that ask for a reply. This changes no state, so the reply can be discarded."""
        tools = self.instruct.tools if asked.tools is None else asked.tools
        room = self._history_tokens + self._declared_tokens(self.instruct.tools) - self._declared_tokens(tools)
        instructions = cut_to_fit(
            asked.instructions[: room * CHARACTERS_PER_TOKEN],
            lambda text: self.cost(Item("", "system", text)) <= room // 2,
        )
        last = [Item("", "system", instructions)] if instructions.strip() else []
        room -= sum(map(self.cost, last))
        fit = window.fit(history, self.cost, room)
        messages = alternating([*self.prompt.opening, *map(_message, fit.items)], instructions)
        tokens = self.opening_tokens + self.room_tokens - room + fit.size
        return Request(messages, tools, tokens, fit, instructions != asked.instructions)

    def prefix(self, window: ContextWindow, history: Iterable[Item]) -> list[Message]:
        """The messages that the next request will most likely start with."""
        messages = self.request(window, history, Respond()).messages
        return messages[: max((at for at, each in enumerate(messages) if each.role == "user"), default=0)]

    def make_room(self, window: ContextWindow, history: Iterable[Item]) -> list[Notice]:
        return window.make_room(history, self.cost, self._history_tokens)

    def cost(self, item: Item) -> int:
        """In tokens, with any note that `alternating` may add for it."""
        if len(item.text) > self.room_tokens * CHARACTERS_PER_TOKEN:
            return len(item.text)  # too long in any case, and slow to count
        message = Message("user", as_instructions(item.text)) if item.role == "system" else _message(item)
        return self._count(message) + self._filler_tokens * (item.role == "tool")

    @property
    def _history_tokens(self) -> int:
        return self.room_tokens - 2 * self._filler_tokens

    def _declared_tokens(self, tools: Sequence[Tool]) -> int:
        return self._count(Message("user", declaration_lines(tools))) if tools else 0


def _message(item: Item) -> Message:
    return Message(item.role, item.text, item.cut_off, item.call)
