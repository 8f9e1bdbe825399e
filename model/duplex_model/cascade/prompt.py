"""The CPU engine's system prompt. The default one also tells the model the date and time."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from duplex_model.cascade.llm import Message

Clock = Callable[[], datetime]

_ROLE = "You are a friendly voice assistant. Answer the user in one short sentence."
_DEFAULT = f"{_ROLE} You do not know the weather or the news."
_GREETING = "Greet the user and offer help."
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
_ABOUT_TIME = re.compile(
    r"\b(?:time|date|clock|now|today|tonight|tomorrow|yesterday|ago|until|late|early|morning|afternoon|evening"
    r"|(?:what|which|this|next|last|current|the) (?:hour|day|weekday|week|weekend|month|season|year)"
    r"|(?:mon|tues|wednes|thurs|fri|satur|sun)day)\b",
    re.IGNORECASE,
)


def local_time() -> datetime:
    return datetime.now().astimezone()


@dataclass(frozen=True)
class Prompt:
    system: str = ""
    clock: Clock | None = None
    embedded: bool = False  # the default for the embedded model
    examples: bool = False

    @property
    def opening(self) -> list[Message]:
        """The start of every request. A chat server gets the time here."""
        system = f"{self.system} {_in_words(self.clock())}" if self.clock and not self.embedded else self.system
        messages = [Message("system", system)] if system else []
        for question, answer in _EXAMPLES if self.examples else ():
            messages += [Message("user", question), Message("assistant", answer)]
        return messages

    @property
    def greeting(self) -> str:
        """Instructions for speaking first. Without them, the embedded model says that it cannot speak."""
        return _GREETING if self.embedded else ""

    @property
    def time(self) -> list[Message]:
        """What `with_time` may add."""
        return [Message("tool", _in_words(self.clock()))] if self.clock and self.embedded else []

    def with_time(self, request: list[Message]) -> list[Message]:
        """The embedded model gets the time just before a latest turn that speaks of time.

        Before any other, it makes that model forget what it was told, such as the caller's name. It is a tool's output,
        since the model takes a second system message for the start of a new conversation.
        """
        turn = max((place for place, message in enumerate(request) if message.role == "user"), default=None)
        if turn is None or not _ABOUT_TIME.search(request[turn].text):
            return request
        return [*request[:turn], *self.time, *request[turn:]]


def prompt_for(system_prompt: str | None, *, embedded: bool, tools: bool = False, clock: Clock = local_time) -> Prompt:
    if system_prompt and system_prompt.strip():
        return Prompt(system_prompt)
    return Prompt(_ROLE if tools else _DEFAULT, clock, embedded, examples=embedded and not tools)


def _in_words(now: datetime) -> str:
    return f"It is {now:%A, %B} {now.day}, {now.year}. The time is {now.hour % 12 or 12}:{now:%M %p %Z}."
