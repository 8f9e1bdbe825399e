"""One answer to a list of messages (SPEC 9.4): the public `Chat`, and `answer_chat` for the engine."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from torch import Tensor

from duplex_model.engine import SPEECH_FAILED, Calls, Notice, Samples, Tool, Usage
from duplex_model.errors import BadInputError
from duplex_model.messages import ChatOutput, ChatRequest, Finished, Message, Picture, Piece, Preset
from duplex_model.minicpmo.model import MiniCPMO
from duplex_model.minicpmo.processing.images import Frame
from duplex_model.minicpmo.processing.prompt import PromptBuilder, input_usage, without_thoughts
from duplex_model.minicpmo.runtime.audio_stream import clip_embeddings, encode_clips
from duplex_model.minicpmo.runtime.llm import CHAT_TOKENS
from duplex_model.minicpmo.runtime.stages import Job, take_rows
from duplex_model.minicpmo.settings import ChatSettings
from duplex_model.minicpmo.turns.answer import AnswerGenerator, SteerAnswer
from duplex_model.minicpmo.turns.tools import ToolCallParser, add_result, declare
from duplex_model.speech.clips import VOICE_CUT, checked_samples, checked_voice, is_cut
from duplex_model.tokenising import tokenise, too_long

_PROMPT_SECONDS = 5.0  # a later deadline than any live call's
COPY_THE_VOICE = "Copy the voice in this clip."
_ROLES = {
    "assistant": "You are a helpful assistant, and you speak in that voice.",
    "roleplay": "You are the person in the clip. Talk as they would, in their voice and their manner.",
    "read_aloud": None,
}
_SILENT = {"generate_audio": False}


def voice_message(clip: Samples, preset: Preset = "assistant") -> Message:
    """A system message that gives the answer the voice of `clip`."""
    if preset not in _ROLES:
        raise BadInputError(f"A voice's preset is one of {', '.join(_ROLES)}.")
    role = _ROLES[preset]
    return Message("system", [COPY_THE_VOICE, checked_voice(clip), *([role] if role else [])])


@dataclass
class _Prompt:
    builder: PromptBuilder
    media: list[Frame | tuple[int, int]] = field(default_factory=list)  # for audio: its index in `clips`, and its rows
    clips: list[list[Samples]] = field(default_factory=list)  # of each message that has any


class Chat:
    """Call `stream` or `whole`, once. A system message's clip is also the voice to speak in."""

    def __init__(
        self,
        model: MiniCPMO,
        messages: Sequence[Message],
        settings: ChatSettings | None = None,
        *,
        steer: SteerAnswer | None = None,
    ) -> None:
        self._model, self._messages, self._settings, self._steer = model, messages, settings or ChatSettings(), steer
        self._tools: Sequence[Tool] = ()
        self._must_call, self._has_slot = False, True
        self._tokens: list[int] = []
        self._generator: AnswerGenerator | None = None
        self._used = False

    @property
    def usage(self) -> Usage:
        return input_usage(self._tokens) + (self._generator.usage if self._generator else Usage())

    @property
    def finished(self) -> bool:
        """Whether the answer ended by itself, not at `max_turn_tokens`."""
        return self._generator is not None and self._generator.ended

    @property
    def speech_failed(self) -> bool:
        """Whether silence has replaced speech that was not finite."""
        return self._generator is not None and self._generator.job.speech_failed

    @property
    def speech_codes(self) -> Sequence[int]:
        """What the speech decoder has drawn so far."""
        return self._generator.speech.codes if self._generator and self._generator.speech else ()

    def offer(self, tools: Sequence[Tool], *, must_call: bool, has_slot: bool = True) -> None:
        """The answer's text may then have calls, for a `ToolCallParser`. With `must_call` it begins inside one."""
        self._tools, self._must_call, self._has_slot = tools, must_call, has_slot

    async def stream(self) -> AsyncGenerator[Piece]:
        """Close the iterator if you leave it early, which returns the chat's memory."""
        async with (
            self._opened() as (generator, embeddings),
            aclosing(generator.stream(self._tokens, embeddings)) as pieces,
        ):
            async for piece in pieces:
                yield piece

    async def whole(self) -> Piece:
        async with self._opened() as (generator, embeddings):
            return await generator.whole(self._tokens, embeddings)

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[tuple[AnswerGenerator, list[Tensor]]]:
        if self._used:
            raise RuntimeError("A chat answers once.")
        self._used = True
        model, settings = self._model, self._settings
        if settings.generate_audio and not model.voices:
            raise BadInputError("This model was loaded without speech.")
        prompt = await self._render()
        self._tokens, rng = prompt.builder.tokens, np.random.default_rng(settings.seed)
        async with AsyncExitStack() as stack:
            most_tokens = len(self._tokens) + settings.max_turn_tokens
            if not self._has_slot:
                await stack.enter_async_context(model.runtime.tool_pages.hold(most_tokens))
            elif most_tokens > model.options.window_tokens:
                await stack.enter_async_context(model.runtime.long_chat)
            job, pages, speech = Job(model.runtime, _PROMPT_SECONDS), model.runtime.llm.pool.new(), None
            stack.callback(pages.clear)
            if settings.generate_audio:
                speech = await model.open_speech(job, self._voice(), settings.code_params)
                stack.callback(speech.clear)
            embeddings = await self._embed(job, prompt)
            self._generator = AnswerGenerator(job, model.vocabulary, pages, 0, settings, rng, speech, self._steer)
            yield self._generator, embeddings

    async def _render(self) -> _Prompt:
        model, settings = self._model, self._settings
        if not self._messages or not all(isinstance(message, Message) for message in self._messages):
            raise BadInputError("A chat needs a list of at least one `Message`.")
        limit = min(CHAT_TOKENS, model.runtime.llm.longest - settings.max_turn_tokens)
        frames: list[Frame] = []
        for part in (part for message in self._messages if not message.call for part in message.parts):
            if isinstance(part, Picture):
                frames.append(await model.frame(part.data, part.max_slices or settings.max_slice_nums))
                if sum(len(frame.pieces) for frame in frames) * model.config.vision.queries > limit:
                    raise too_long("The chat", limit)
        return await tokenise(partial(self._build, limit, iter(frames)))

    def _build(self, limit: int, frames: Iterator[Frame]) -> _Prompt:
        model, settings = self._model, self._settings
        prompt = _Prompt(PromptBuilder(model.vocabulary, limit, "The chat"))
        builder, messages = prompt.builder, list(self._messages)
        if self._tools and messages[0].role != "system":
            messages.insert(0, Message("system", []))
        for before, message in zip([None, *messages], messages, strict=False):
            if message.call:
                result = "\n".join(part for part in message.parts if isinstance(part, str))
                is_open = before is not None and before.role == "assistant"
                if before and not is_open:
                    builder.close_message()
                add_result(builder, model.vocabulary, message.call, result, answer_is_open=is_open)
                continue
            if before:
                builder.close_message()
            builder.open_message(message.role)
            self._add_parts(prompt, message, frames)
            if self._tools and not before:
                builder.write("\n\n" if message.parts else "")
                declare(builder, model.vocabulary, self._tools)
        builder.close_message()
        self._open_answer(builder, spoken=settings.generate_audio or (bool(prompt.clips) and not self._tools))
        builder.add(*model.vocabulary.call_marks[: self._must_call])
        return prompt

    def _add_parts(self, prompt: _Prompt, message: Message, frames: Iterator[Frame]) -> None:
        model, builder = self._model, prompt.builder
        clips: list[Samples] = []
        for index, part in enumerate(message.parts):
            builder.write("\n" if index else "")
            if isinstance(part, str):
                builder.write(without_thoughts(part) if message.role == "assistant" else part)
            elif isinstance(part, Picture):
                frame = next(frames)
                builder.add_picture(frame, model.config.vision.queries, sum(isinstance(m, Frame) for m in prompt.media))
                prompt.media.append(frame)
            elif isinstance(part, np.ndarray):
                builder.add_audio(count := clip_embeddings(len(part), model.config.audio))
                clips.append(checked_samples(part, "A message's sound"))
                prompt.media.append((len(prompt.clips), count))
            else:
                raise BadInputError(f"A message's part is a text, samples or a `Picture`, not a {type(part).__name__}.")
        prompt.clips += [clips] if clips else []

    def _open_answer(self, builder: PromptBuilder, *, spoken: bool) -> None:
        builder.open_answer(thinking=self._settings.enable_thinking, spoken=spoken)

    async def _embed(self, job: Job, prompt: _Prompt) -> list[Tensor]:
        with job.timed("audio"):
            joined = await encode_clips(
                job, [np.concatenate(clips) for clips in prompt.clips], self._model.config.audio
            )
        embeddings = []
        for medium in prompt.media:
            if isinstance(medium, Frame):
                embeddings += await job.encode_frames([medium])
            else:
                embeddings += take_rows(joined[medium[0]], medium[1])
        return embeddings

    def _voice(self) -> Samples:
        parts = (part for message in self._messages if message.role == "system" for part in message.parts)
        return next((checked_voice(part) for part in parts if isinstance(part, np.ndarray)), self._model.default_voice)


async def answer_chat(model: MiniCPMO, request: ChatRequest, steer: SteerAnswer | None) -> AsyncGenerator[ChatOutput]:
    settings = ChatSettings.parse(request.settings)
    notices = [*settings.notices(request.settings, model.options.window_tokens), *[VOICE_CUT] * is_cut(request.voice)]
    async with aclosing(_answer(model, request, settings, steer)) as outputs:
        async for output in outputs:
            while notices:  # only once the request has proved valid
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
    chat = Chat(
        model, _with_voice(model, request) if settings.generate_audio else request.messages, settings, steer=steer
    )
    must_call = request.must_call and bool(request.tools)
    chat.offer(request.tools, must_call=must_call, has_slot=request.has_slot)
    parser = ToolCallParser(request.tools, in_call=must_call)
    async with aclosing(chat.stream() if request.streamed else _whole(chat)) as pieces:
        async for piece in pieces:
            yield replace(piece, text=parser.feed(piece.text)) if request.tools else piece
    rest, calls, unusable = parser.finish()
    if rest:
        yield Piece(rest, None)
    if calls:
        yield Calls(tuple(calls))
    if chat.speech_failed:
        yield SPEECH_FAILED
    if unusable:
        yield Notice("bad_tool_call", "The model wrote a call that is not whole JSON, or not of one of the tools.")
    yield Finished(chat.usage, chat.finished)


async def _whole(chat: Chat) -> AsyncGenerator[Piece]:
    yield await chat.whole()


def _with_voice(model: MiniCPMO, request: ChatRequest) -> tuple[Message, ...]:
    """Adds the voice's clip to the system message, unless that already has one."""
    messages = request.messages
    system = (part for message in messages if message.role == "system" for part in message.parts)
    if not messages or (request.voice is None and any(isinstance(part, np.ndarray) for part in system)):
        return messages
    voice = voice_message(model.default_voice if request.voice is None else request.voice, request.preset)
    if messages[0].role == "system":
        return Message("system", [*voice.parts, *messages[0].parts]), *messages[1:]
    return voice, *messages
