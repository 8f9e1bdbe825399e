"""The CPU engine's models as a call's `Responder`. A draft changes no state, so it can simply be cancelled."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import aclosing
from functools import partial

import numpy as np

from duplex_model.cascade.context import ChatContext
from duplex_model.cascade.llm import CHARACTERS_PER_TOKEN, ChatError, Message, ReplyOptions, check_text
from duplex_model.cascade.models import MAX_REPLY_TOKENS, CascadeSettings, Parts
from duplex_model.cascade.tts.clauses import ClauseSplitter
from duplex_model.dialogue.reply import Reply
from duplex_model.engine import Frames, Instruct, Note, Notice, Respond, Samples, ToolCall, Usage
from duplex_model.speech.turns import LONG_FRAMES, LONGEST_FRAMES
from duplex_model.tools import TEXT_CUT, cut_to_fit

_MAX_PIECES = 32


class Utterance:
    """A turn's audio and text. A long turn is transcribed in pieces while the caller is still speaking."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._frames: list[Samples] = []
        self._pieces: deque[asyncio.Future[str]] = deque()
        self._tentative: asyncio.Future[str] | None = None  # of `_frames`, at the latest pause

    def add(self, frame: Samples) -> None:
        self._frames.append(frame)
        if len(self._frames) >= LONGEST_FRAMES:
            self._end_piece(self._recognise())

    def speech_started(self) -> None:
        """The caller speaks again. A short piece is transcribed again with what follows, which is more accurate."""
        if self._tentative and len(self._frames) >= LONG_FRAMES:
            self._end_piece(self._tentative)
        elif self._tentative:
            self._tentative.cancel()
        self._tentative = None

    def add_text(self, text: str) -> None:
        if self._frames:
            self._end_piece(self._tentative or self._recognise())
        typed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        typed.set_result(text)
        self._end_piece(typed)

    def pieces(self) -> "deque[asyncio.Future[str]]":
        """The text of each piece so far, in a new deque."""
        if self._frames and not self._tentative:
            self._tentative = self._recognise()
        return deque([*self._pieces, *filter(None, [self._tentative])])

    def clear(self) -> None:
        for piece in [*self._pieces, *filter(None, [self._tentative])]:
            piece.cancel()
        self._frames, self._pieces, self._tentative = [], deque(), None

    def _recognise(self) -> "asyncio.Future[str]":
        return asyncio.ensure_future(self._parts.run(self._parts.transcribe, np.concatenate(self._frames)))

    def _end_piece(self, piece: "asyncio.Future[str]") -> None:
        self._pieces.append(piece)
        self._frames, self._tentative = [], None
        if len(self._pieces) > _MAX_PIECES:
            self._pieces.popleft().cancel()


class CascadeResponder:
    def __init__(
        self, parts: Parts, new_context: Callable[[Instruct], ChatContext], first: Instruct, settings: CascadeSettings
    ) -> None:
        self._parts, self._new_context, self._context, self._settings = parts, new_context, new_context(first), settings
        self.prompt_usage = Usage(self._context.tokens)
        self._chat = parts.chat.open()
        self._utterance = Utterance(parts)
        self._frames_refused = False

    @property
    def context_tokens(self) -> int:
        return self._context.tokens

    def speech_started(self) -> None:
        self._utterance.speech_started()

    def add_audio(self, frame: Samples) -> None:
        self._utterance.add(frame)

    def add_text(self, text: str) -> None:
        check_text(text, "The text", self._parts.chat.count_tokens, self._context.room_tokens)
        self._utterance.add_text(text)

    def add_note(self, note: Note) -> Notice | None:
        count, room = self._parts.chat.count_tokens, self._context.room_tokens
        text = self._start_of(note.text, note.call) if note.call else note.text
        check_text(text, "The text", lambda message: count(message._replace(call=note.call)), room)
        self._context.add_note(Message(note.role, text, call=note.call))
        return TEXT_CUT if text != note.text else None

    def instruct(self, instruct: Instruct) -> None:
        context = self._new_context(instruct)
        context.copy_messages(self._context)
        self._context = context

    async def add_images(self, frames: Frames) -> Notice | None:
        warned, self._frames_refused = self._frames_refused, True
        return None if warned else Notice("unsupported", "The CPU engine has no vision, and ignores frames.")

    async def wait_for_backlog(self) -> None:
        """Recognition starts only when a piece of the turn is whole, and drafting waits for it."""

    def draft(self, asked: Respond | None) -> Reply:
        return Reply(partial(self._generate, self._utterance.pieces(), asked, _stopwatch()), MAX_REPLY_TOKENS)

    def end_turn(self, answered_by: Reply | None) -> None:
        self._utterance.clear()

    def commit_reply(self, reply: Reply, heard: str, *, cut_off: bool) -> Usage:
        self._context.commit_reply(reply.transcript, heard, cut_off=cut_off, calls=reply.called)
        count = self._parts.chat.count_tokens
        return Usage(count(Message("user", reply.transcript)), output_text_tokens=count(Message("assistant", heard)))

    def truncate_reply(self, reply: Reply, heard: str) -> None:
        self._context.truncate_reply(heard)

    async def run_idle(self) -> None:
        await self._chat.prepare(self._context.messages)

    async def close(self) -> None:
        self._utterance.clear()
        self._chat.close()

    def _start_of(self, text: str, call: ToolCall | None = None) -> str:
        """The start of `text` that leaves a quarter of the room for the question."""
        count, room = self._parts.chat.count_tokens, self._context.room_tokens * 3 // 4
        return cut_to_fit(
            text[: room * CHARACTERS_PER_TOKEN], lambda part: count(Message("user", part, call=call)) <= room
        )

    async def _generate(
        self, texts: "deque[asyncio.Future[str]]", asked: Respond | None, lap_ms: Callable[[], float], reply: Reply
    ) -> None:
        async def voice(text: str) -> None:
            reply.timings_ms.setdefault("chat", lap_ms())
            audio = None
            if self._parts.speak and settings.generate_audio:
                audio = await self._parts.run(self._parts.speak, text)
                reply.timings_ms.setdefault("synthesis", lap_ms())
            await reply.add(text, audio)

        settings, clauses = self._settings, ClauseSplitter()
        # Recognition outlives a cancelled draft. Popping keeps a failed future out of its own error's traceback.
        words = [await asyncio.shield(texts.popleft()) for _ in range(len(texts))]
        reply.set_transcript(" ".join(filter(None, words)))
        reply.timings_ms["recognition"] = lap_ms()
        context, calls = self._context, []
        instructions = self._start_of(asked.instructions) if asked else ""
        if asked and instructions != asked.instructions:
            reply.notice = TEXT_CUT
        request = context.request(reply.transcript, instructions)
        if not (reply.transcript or asked):
            return
        if refusal := context.prompt.refusal(request[-1].text):
            for clause in clauses.feed(refusal):
                await voice(clause)
        else:
            options = ReplyOptions(settings.reply_tokens, settings.temperature, settings.seed, context.tools)
            try:
                async with aclosing(self._chat.reply(request, options)) as pieces:
                    async for piece in pieces:
                        if isinstance(piece, ToolCall):
                            calls.append(piece)
                            continue
                        for clause in clauses.feed(piece):
                            await voice(clause)
            except ChatError as error:
                reply.notice = Notice("chat_failed", str(error))
                return
        reply.calls = tuple(calls)
        for clause in clauses.finish():
            await voice(clause)


def _stopwatch() -> Callable[[], float]:
    """Returns a function that gives the milliseconds since its last call."""
    read_at = time.perf_counter()

    def lap_ms() -> float:
        nonlocal read_at
        before, read_at = read_at, time.perf_counter()
        return 1000 * (read_at - before)

    return lap_ms
