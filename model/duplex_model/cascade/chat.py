"""A chat with the CPU engine: transcribes the messages' audio, and speaks the answer clause by clause."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, closing
from functools import partial
from typing import TypeGuard

import numpy as np

from duplex_model import messages
from duplex_model.cascade.llm import ChatError, Message, ReplyOptions, check_text
from duplex_model.cascade.llm.rendering import alternating
from duplex_model.cascade.models import CascadeChatSettings, Parts
from duplex_model.cascade.options import HOW_TO_GET_TOOLS
from duplex_model.cascade.prompt import Prompt
from duplex_model.cascade.tts.clauses import ClauseSplitter, clauses_of
from duplex_model.engine import INPUT_RATE, OUTPUT_RATE, Calls, Notice, ToolCall, Usage
from duplex_model.errors import BadInputError, EngineFaultError
from duplex_model.messages import ChatOutput, ChatRequest, Finished, Picture, Piece
from duplex_model.speech.clips import cut_at_gaps
from duplex_model.tools import declaration_lines

NO_CLONING = Notice("unsupported", "The CPU engine has no voice cloning, and speaks in its own voice.")
NO_TOOLS = f"This chat model has no tools. {HOW_TO_GET_TOOLS}"
_NO_SPEECH = "This server was started without speech."
_MAX_AUDIO_S = 300
_MAX_SPEECH_S = 900  # the longest answer takes about 600 s if it is prose
_SPEECH_CUT = Notice(
    "speech_cut", f"Only the answer's first {_MAX_SPEECH_S // 60} minutes are spoken. Its text is whole."
)


class _Voice:
    """Speaks one answer. A few tokens can stand for many words, so the token limit does not bound its length."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._left_s, self._warned = parts, float(_MAX_SPEECH_S), set[str]()

    async def say(self, clauses: Sequence[str]) -> AsyncIterator[Piece | Notice]:
        for clause in clauses:
            pieces, unsaid = self._parts.synthesise(clause), clause
            while self._left_s > 0 and (piece := await anext(pieces, None)):
                self._left_s, unsaid = self._left_s - len(piece.audio) / OUTPUT_RATE, unsaid[len(piece.text) :]
                if self._is_new(piece.notice):
                    yield piece.notice
                yield Piece(piece.text, piece.audio)
            if unsaid:
                if self._is_new(_SPEECH_CUT):
                    yield _SPEECH_CUT
                yield Piece(unsaid, None)

    def _is_new(self, notice: Notice | None) -> TypeGuard[Notice]:
        if notice is None or notice.code in self._warned:
            return False
        self._warned.add(notice.code)
        return True


async def read_aloud(parts: Parts, request: ChatRequest) -> AsyncGenerator[ChatOutput]:
    if not parts.speak:
        raise BadInputError(_NO_SPEECH)
    if request.voice is not None:
        yield NO_CLONING
    async for output in _Voice(parts).say(await parts.tokenise(partial(clauses_of, request.read_aloud))):
        yield output
    yield Finished(Usage(), whole=True)


async def answer_chat(parts: Parts, request: ChatRequest, default: Prompt) -> AsyncGenerator[ChatOutput]:
    """`default` is the prompt of a chat that has no system message."""
    model, settings = parts.chat, CascadeChatSettings.parse(request.settings)
    await parts.tokenise(partial(_check, parts, request, settings))
    asked = [message async for message in _transcribed(parts, request.messages)]
    prompt = Prompt() if any(message.role == "system" for message in asked) else default
    asked = prompt.with_time(alternating([*prompt.opening, *asked]))
    declared = [Message("user", declaration_lines(request.tools))] if request.tools else []
    tokens = await parts.tokenise(lambda: sum(map(model.count_tokens, [*asked, *declared])))
    if (room := model.window_tokens - tokens) < 1:
        raise BadInputError(
            f"The chat is too long: it has {tokens} tokens, and the window holds {model.window_tokens}."
        )
    for notice in settings.notices(request.settings, model.window_tokens):
        yield notice
    if request.voice is not None:
        yield NO_CLONING

    max_tokens = min(settings.max_turn_tokens, room)
    options = ReplyOptions(max_tokens, settings.temperature, settings.seed, request.tools, request.must_call)
    said, calls, clauses, voiced = "", [], ClauseSplitter(), _Voice(parts).say
    with closing(model.open()) as chat:
        try:
            async with aclosing(chat.reply(asked, options)) as pieces:
                async for piece in pieces:
                    if isinstance(piece, ToolCall):
                        calls.append(piece)
                        continue
                    said += piece
                    if not settings.generate_audio:
                        yield Piece(piece, None)
                        continue
                    async for output in voiced(clauses.feed(piece)):
                        yield output
        except ChatError as error:
            raise EngineFaultError(str(error)) from None
    async for output in voiced(clauses.finish()):
        yield output
    if calls:
        yield Calls(tuple(calls))
    written = said + "".join(call.name + call.arguments for call in calls)
    output_tokens = model.count_tokens(Message("assistant", written)) - model.count_tokens(Message("assistant", ""))
    yield Finished(Usage(tokens, output_text_tokens=output_tokens), whole=not chat.hit_limit)


def _check(parts: Parts, request: ChatRequest, settings: CascadeChatSettings) -> None:
    given = [part for message in request.messages for part in message.parts]
    if not request.messages:
        raise BadInputError("A chat needs at least one message.")
    if any(isinstance(part, Picture) for part in given):
        raise BadInputError("The CPU engine has no vision, so a chat cannot have images or video.")
    if sum(len(part) for part in given if isinstance(part, np.ndarray)) > _MAX_AUDIO_S * INPUT_RATE:
        raise BadInputError(f"The chat's sound is over the limit of {_MAX_AUDIO_S} s.")
    if settings.generate_audio and not parts.speak:
        raise BadInputError(_NO_SPEECH)
    if request.tools and not parts.chat.takes_tools:
        raise BadInputError(NO_TOOLS)
    _check_length(parts, "".join(part for part in given if isinstance(part, str)))


async def _transcribed(parts: Parts, given: Sequence[messages.Message]) -> AsyncIterator[Message]:
    """Stops as soon as the words are too many for the window."""
    heard: list[str] = []
    for message in given:
        texts = []
        for part in message.parts:
            if isinstance(part, str):
                texts.append(part)
            elif isinstance(part, np.ndarray):
                start = len(heard)
                for piece in cut_at_gaps(part):
                    heard += filter(None, [(await parts.recognise(piece)).text])
                    await parts.tokenise(partial(_check_length, parts, " ".join(heard)))
                if not heard[start:]:
                    raise BadInputError("No speech was recognised in a message's sound.")
                texts.append(" ".join(heard[start:]))
        yield Message(message.role, "\n".join(texts), call=message.call)


def _check_length(parts: Parts, text: str) -> None:
    check_text(text, "The chat", parts.chat.count_tokens, parts.chat.window_tokens)
