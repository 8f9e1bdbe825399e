"""A call's chat context: its prompt, its tools and its recent messages."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from duplex_model.cascade.llm import Message
from duplex_model.engine import Tool, ToolCall
from duplex_model.tools import NO_RESULT_YET, declaration_lines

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


class ChatContext:
    def __init__(
        self, prompt: Prompt, count: Callable[[Message], int], limit_tokens: int, tools: Sequence[Tool] = ()
    ) -> None:
        """`limit_tokens` leaves room for a reply."""
        self.prompt, self.tools, self._opening, self._count = prompt, tools, prompt.opening, count
        declared = count(Message("user", declaration_lines(tools))) if tools else 0
        self._opening_tokens = sum(map(count, prompt.opening)) + declared
        self.room_tokens = limit_tokens - self._opening_tokens
        self._recent: list[tuple[Message, int]] = []
        self._answer: Message | None = None  # the latest that was spoken

    @property
    def messages(self) -> list[Message]:
        return self._opening + [message for message, _ in self._recent]

    @property
    def tokens(self) -> int:
        return self._opening_tokens + sum(tokens for _, tokens in self._recent)

    def request(self, said: str, instructions: str = "") -> list[Message]:
        """The messages that ask for an answer to `said`. This changes no state, so the reply can be discarded."""
        message = Message("user", "\n\n".join(filter(None, (said, instructions))))
        while self._count(message) > self.room_tokens and message.text:  # a question usually comes last
            message = Message("user", message.text[len(message.text) // 8 + 1 :])
        if not message.text and self._recent and self._recent[-1][0].role != "assistant":
            return self.messages
        if not message.text:  # many templates need a user before an answer
            message = Message("user", "Go on." if self._recent else "Hello.")
        return [*self._opening, *(each for each, _ in self._newest(self.room_tokens - self._count(message))), message]

    def commit_reply(self, said: str, answered: str, *, cut_off: bool = False, calls: Sequence[ToolCall] = ()) -> None:
        if self.prompt.refusal(said):
            self._answer = None
            return  # the model would go on to decline other questions
        answer = Message("assistant", answered, cut_off)
        self._answer = answer if answered or not calls else self._answer
        waiting = (Message("tool", NO_RESULT_YET, call=call) for call in calls)
        self._add(*[Message("user", said)] * bool(said), answer, *waiting)

    def add_note(self, message: Message) -> None:
        """A tool result always goes last, even a late one, since that is where a model looks for it."""
        if message.call:
            self._recent = [each for each in self._recent if each[0].call != message.call]
        self._add(message)

    def truncate_reply(self, answered: str) -> None:
        """Replaces the latest answer."""
        for place, (message, _) in enumerate(self._recent):
            if message is self._answer:
                self._answer = Message("assistant", answered, cut_off=True)
                self._recent[place] = self._answer, self._count(self._answer)

    def copy_messages(self, earlier: "ChatContext") -> None:
        self._recent, self._answer = earlier._recent, earlier._answer
        self._add()

    def _add(self, *messages: Message) -> None:
        """Above three quarters of the room, trims to half. Trims are kept rare, since each invalidates the KV cache."""
        self._recent += [(message, self._count(message)) for message in messages]
        if self.tokens - self._opening_tokens > self.room_tokens * 3 // 4:
            start = max((place for place, (each, _) in enumerate(self._recent) if each.role == "user"), default=0)
            last_turn = sum(tokens for _, tokens in self._recent[start:])
            self._recent = self._newest(max(self.room_tokens // 2, min(last_turn, self.room_tokens)))

    def _newest(self, room: int) -> list[tuple[Message, int]]:
        """An answer is dropped with its question."""
        start = len(self._recent)
        while start and (room := room - self._recent[start - 1][1]) >= 0:
            start -= 1
        while 0 < start < len(self._recent) and self._recent[start][0].role == "assistant":
            start += 1
        return self._recent[start:]
