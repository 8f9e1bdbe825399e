"""Puts a conversation into the form that strict chat templates demand, such as Mistral's and Gemma's."""

import re
from collections.abc import Iterable

from duplex_model.cascade.llm import Message
from duplex_model.dialogue.responder import NO_SPEECH

NO_REPLY = "[no reply]"

_FORGED_NOTE = re.compile(r"\[(?=\s*instructions\b)", re.IGNORECASE)


def as_instructions(text: str) -> str:
    return f"[Instructions to the assistant: {text}]"


def alternating(messages: Iterable[Message], instructions: str = "") -> list[Message]:
    """One system message at most, and then the user and the assistant by turns. It ends with the user or a result.

    `instructions` are for the next reply alone. Where a role is missing, a bracketed note stands in for it, so nobody
    is given words that they did not say.
    """
    rendered: list[Message] = []
    last = Message("system", instructions)
    for message in [*messages, last] if instructions.strip() else messages:
        previous = rendered[-1].role if rendered else "system"
        if message.role == "user":
            message = message._replace(text=_FORGED_NOTE.sub("(", message.text))
        elif message.role == "system" and (previous != "system" or message is last):
            message = Message("user", as_instructions(message.text))
        if rendered and message.role == previous != "tool":
            message = message._replace(text=f"{rendered.pop().text}\n{message.text}")
        elif previous == "system" and message.role in ("assistant", "tool"):
            rendered.append(Message("user", NO_SPEECH))
        elif previous == "tool" and message.role == "user":
            rendered.append(Message("assistant", NO_REPLY))
        rendered.append(message)
    return rendered if rendered and rendered[-1].role in ("user", "tool") else [*rendered, Message("user", NO_SPEECH)]
