"""Speaks a given text. Its tokens replace the model's own picks, so no word can be changed or left out."""

import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from duplex_model.engine import SPEECH_FAILED, Usage
from duplex_model.messages import ChatOutput, ChatRequest, Finished, Message
from duplex_model.minicpmo.model import MiniCPMO
from duplex_model.minicpmo.settings import ChatSettings
from duplex_model.minicpmo.turns.answer import SteerAnswer
from duplex_model.minicpmo.turns.chat import Chat, voice_message

_PASSAGE_BYTES = 400  # so that each chat fits the smallest window
_BREAKS = re.compile(r".*(?:[.!?]\s|[\n\u3002\uff01\uff1f])", re.DOTALL), re.compile(r".*[\s\uff0c]", re.DOTALL)


async def read_aloud(model: MiniCPMO, request: ChatRequest) -> AsyncGenerator[ChatOutput]:
    voice = voice_message(model.default_voice if request.voice is None else request.voice, "read_aloud")
    usage, failed = Usage(), False
    for passage in filter(None, map(str.strip, passages(request.read_aloud))):
        chat = dictation(model, voice, passage, seed=0)
        async with aclosing(chat.stream()) as pieces:
            async for piece in pieces:
                yield piece
        usage, failed = usage + chat.usage, failed or chat.speech_failed
    if failed:
        yield SPEECH_FAILED
    yield Finished(usage, whole=True)


def dictation(model: MiniCPMO, voice: Message, passage: str, seed: int) -> Chat:
    tokens = [*model.vocabulary.encode(passage), model.vocabulary.tts_eos]
    settings = ChatSettings(generate_audio=True, max_turn_tokens=len(tokens), seed=seed)
    return Chat(model, [voice, Message("user", f"Read this aloud: {passage}")], settings, steer=_dictated(tokens))


def passages(text: str) -> Iterator[str]:
    """Cuts after a sentence if it can, and otherwise after a word."""
    while text:
        head = text[:_PASSAGE_BYTES].encode()[:_PASSAGE_BYTES].decode(errors="ignore")
        if head != text:
            head = next((found[0] for pattern in _BREAKS if (found := pattern.match(head))), head)
        yield head
        text = text[len(head) :]


def _dictated(tokens: list[int]) -> SteerAnswer:
    return lambda number, picked: tokens[number]
