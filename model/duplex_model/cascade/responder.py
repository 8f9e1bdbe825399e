"""The CPU engine's models as the `Responder` of a call. A draft changes no memory, so it is simply cancelled."""

import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial

from duplex_model.cascade.chat import CHARACTERS_PER_TOKEN, MAX_REPLY_TOKENS, ChatError, Message, check_text
from duplex_model.cascade.clauses import Clauses
from duplex_model.cascade.memory import Memory
from duplex_model.cascade.parts import Parts
from duplex_model.cascade.settings import CascadeSettings
from duplex_model.cascade.utterance import Utterance
from duplex_model.dialogue.reply import Reply
from duplex_model.engine import Frames, Instruct, Note, Notice, Respond, Samples, ToolCall, Usage
from duplex_model.tools import TEXT_CUT, cut_to_fit


class CascadeResponder:
    def __init__(
        self, parts: Parts, new_memory: Callable[[Instruct], Memory], first: Instruct, settings: CascadeSettings
    ) -> None:
        self._parts, self._new_memory, self._memory, self._settings = parts, new_memory, new_memory(first), settings
        self.prompt_usage = Usage(self._memory.tokens)
        self._chat = parts.chat.open()
        self._utterance = Utterance(parts)
        self._frames_refused = False

    @property
    def context_tokens(self) -> int:
        return self._memory.tokens

    def resume(self) -> None:
        self._utterance.resume()

    def add_sound(self, frame: Samples) -> None:
        self._utterance.add(frame)

    def add_text(self, text: str) -> None:
        check_text(text, "The text", self._parts.chat.count_tokens, self._memory.room_tokens)
        self._utterance.add_text(text)

    def note(self, note: Note) -> Notice | None:
        count, room = self._parts.chat.count_tokens, self._memory.room_tokens
        text = self._start_of(note.text, note.call) if note.call else note.text
        check_text(text, "The text", lambda message: count(message._replace(call=note.call)), room)
        self._memory.note(Message(note.role, text, call=note.call))
        return TEXT_CUT if text != note.text else None

    def instruct(self, instruct: Instruct) -> None:
        memory = self._new_memory(instruct)
        memory.take_over(self._memory)
        self._memory = memory

    async def see(self, frames: Frames) -> Notice | None:
        told, self._frames_refused = self._frames_refused, True
        return None if told else Notice("unsupported", "The CPU engine has no vision, and ignores frames.")

    async def keep_up(self) -> None:
        """Recognition starts only when a piece of the turn is whole, and drafting waits for it."""

    def draft(self, asked: Respond | None) -> Reply:
        return Reply(partial(self._compose, self._utterance.words(), asked, _stopwatch()), MAX_REPLY_TOKENS)

    def end_turn(self, answered_by: Reply | None) -> None:
        self._utterance.clear()

    def remember(self, reply: Reply, heard: str, *, cut_off: bool) -> Usage:
        self._memory.remember(reply.said, heard, cut_off=cut_off, calls=reply.called)
        count = self._parts.chat.count_tokens
        return Usage(count(Message("user", reply.said)), output_text_tokens=count(Message("assistant", heard)))

    def amend(self, reply: Reply, heard: str) -> None:
        self._memory.amend(heard)

    async def rest(self) -> None:
        await self._chat.prepare(self._memory.messages)

    async def close(self) -> None:
        self._utterance.clear()
        self._chat.close()

    def _start_of(self, text: str, call: ToolCall | None = None) -> str:
        """As much as leaves a quarter of the room, for the question that it goes with."""
        count, room = self._parts.chat.count_tokens, self._memory.room_tokens * 3 // 4
        return cut_to_fit(
            text[: room * CHARACTERS_PER_TOKEN], lambda part: count(Message("user", part, call=call)) <= room
        )

    async def _compose(
        self, words: Awaitable[list[str]], asked: Respond | None, lap_ms: Callable[[], float], reply: Reply
    ) -> None:
        async def voice(text: str) -> None:
            reply.timings_ms.setdefault("chat", lap_ms())
            audio = None
            if self._parts.speak and settings.generate_audio:
                audio = await self._parts.run(self._parts.speak, text)
                reply.timings_ms.setdefault("synthesis", lap_ms())
            await reply.add(text, audio)

        settings, clauses = self._settings, Clauses()
        reply.recognise(" ".join(filter(None, await words)))
        reply.timings_ms["recognition"] = lap_ms()
        memory, calls = self._memory, []
        instructions = self._start_of(asked.instructions) if asked else ""
        if asked and instructions != asked.instructions:
            reply.notice = TEXT_CUT
        request = memory.request(reply.said, instructions)
        if not (reply.said or asked):
            return
        if refusal := memory.prompt.refusal(request[-1].text):
            for clause in clauses.feed(refusal):
                await voice(clause)
        else:
            pieces = self._chat.reply(
                request,
                max_tokens=settings.reply_tokens,
                temperature=settings.temperature,
                seed=settings.seed,
                tools=memory.tools,
            )
            try:
                async with aclosing(pieces):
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
    """Gives the milliseconds since it was last read."""
    read_at = time.perf_counter()

    def lap_ms() -> float:
        nonlocal read_at
        before, read_at = read_at, time.perf_counter()
        return 1000 * (read_at - before)

    return lap_ms
