"""What the chat model is told besides the caller's words."""

import re
from typing import NamedTuple

from duplex_model.cascade.chat import Message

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
# Whatever it is told, that model invents the time and the weather, so it is not asked about the present.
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
        """What to answer in place of the model, if anything."""
        about_now = self.declines_the_present and _ABOUT_NOW.match(" ".join(said.split())[-300:])
        return _CANNOT_KNOW if about_now else None


def prompt_for(system_prompt: str | None, *, embedded: bool, tools: bool = False) -> Prompt:
    if system_prompt and system_prompt.strip():
        return Prompt([Message("system", system_prompt.strip())])
    opening = [Message("system", _ROLE if tools else _DEFAULT)]
    for question, answer in _EXAMPLES if embedded else ():
        opening += [Message("user", question), Message("assistant", answer)]
    return Prompt(opening, declines_the_present=embedded)
