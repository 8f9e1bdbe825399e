"""Keeps interrupted answers from a small chat model, which after reading a few breaks off its own too."""

import re
from collections.abc import Sequence

from duplex_model.cascade.chat import Message

_BARE_WORDS = 5
_SENTENCES = re.compile(r".*(?:[.!?][^\w\s]{0,2}(?=\s|$)|[\u3002\uff01\uff1f]\W?)", re.DOTALL)


def _sentences(text: str) -> str:
    return found[0] if (found := _SENTENCES.match(text)) else ""


def is_whole(text: str) -> bool:
    return bool(text.strip()) and _sentences(text).strip() == text.strip()


def is_broken(message: Message) -> bool:
    """A bare "4" is a whole answer. A longer one without an end has met the limit of tokens."""
    unfinished = message.cut_off or len(message.text.split()) > _BARE_WORDS
    return message.role == "assistant" and unfinished and not is_whole(message.text)


def mended(messages: Sequence[Message]) -> list[Message]:
    """Every answer but the last keeps its whole sentences. Where it has none, the questions around it are joined."""
    last = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=0)
    kept: list[Message] = []
    for index, message in enumerate(messages):
        if index < last and is_broken(message):
            kept += [Message("assistant", text) for text in [_sentences(message.text)] if text]
        elif message.role == "user" and kept and kept[-1].role == "user":
            kept[-1] = Message("user", f"{kept[-1].text}\n{message.text}")
        else:
            kept.append(message)
    return kept
