"""A chat as the `Engine` contract has it: a voice for the prompt, tools, and typed outputs."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

import numpy as np

from duplex_model.engine import Calls, Notice
from duplex_model.messages import ChatOutput, ChatRequest, Finished, Message, Piece
from duplex_model.minicpmo.model import MiniCPMO
from duplex_model.minicpmo.turns.answering import SteerAnswer
from duplex_model.minicpmo.turns.chat import Chat, voice_message
from duplex_model.minicpmo.turns.settings import ChatSettings
from duplex_model.minicpmo.turns.tools import CallFinder
from duplex_model.speech.clips import VOICE_CUT, is_cut

_SILENT = {"generate_audio": False}


async def answer_chat(model: MiniCPMO, request: ChatRequest, steer: SteerAnswer | None) -> AsyncGenerator[ChatOutput]:
    settings = ChatSettings.parse(request.settings)
    notices = [*settings.notices(request.settings, model.options.window_tokens), *[VOICE_CUT] * is_cut(request.voice)]
    async with aclosing(_answer(model, request, settings, steer)) as outputs:
        async for output in outputs:
            while notices:  # not before the request has proved sound
                yield notices.pop(0)
            yield output


async def _answer(
    model: MiniCPMO, request: ChatRequest, settings: ChatSettings, steer: SteerAnswer | None
) -> AsyncGenerator[ChatOutput]:
    if request.tools and settings.generate_audio:  # a call must not be read aloud, so a silent pass looks for one
        silent = [each async for each in _answer(model, request, settings.model_copy(update=_SILENT), steer)]
        if request.must_call or any(isinstance(output, Calls) for output in silent):
            for output in silent:
                yield output
            return
        request = replace(request, tools=())
    chat = Chat(model, _voiced(model, request) if settings.generate_audio else request.messages, settings, steer=steer)
    must_call = request.must_call and bool(request.tools)
    chat.offer(request.tools, must_call=must_call)
    finder = CallFinder(request.tools, in_call=must_call)
    async with aclosing(chat.stream() if request.streamed else _whole(chat)) as pieces:
        async for piece in pieces:
            yield replace(piece, text=finder.feed(piece.text)) if request.tools else piece
    rest, calls, unusable = finder.finish()
    if rest:
        yield Piece(rest, None)
    if calls:
        yield Calls(tuple(calls))
    if unusable:
        yield Notice("bad_tool_call", "The model wrote a call that is not whole JSON, or not of one of the tools.")
    yield Finished(chat.usage, chat.finished)


async def _whole(chat: Chat) -> AsyncGenerator[Piece]:
    yield await chat.whole()


def _voiced(model: MiniCPMO, request: ChatRequest) -> tuple[Message, ...]:
    """The messages with the voice's clip in the first, unless they bring their own."""
    messages = request.messages
    system = (part for message in messages if message.role == "system" for part in message.parts)
    if not messages or (request.voice is None and any(isinstance(part, np.ndarray) for part in system)):
        return messages
    voice = voice_message(model.default_voice if request.voice is None else request.voice, request.preset)
    if messages[0].role == "system":
        return Message("system", [*voice.parts, *messages[0].parts]), *messages[1:]
    return voice, *messages
