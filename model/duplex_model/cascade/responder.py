"""The CPU engine's models as a call's `Responder`. A draft changes no state, so it can simply be cancelled."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from duplex_model.cascade.context import MIN_ROOM_TOKENS, ChatContext, Request
from duplex_model.cascade.llm import ChatError, Message, ReplyOptions, check_text
from duplex_model.cascade.models import CascadeSettings, Parts
from duplex_model.cascade.tts.clauses import ClauseSplitter, clauses_of
from duplex_model.cascade.utterance import CallRecogniser, Utterance
from duplex_model.context_window import ContextWindow, readable
from duplex_model.dialogue.reply import Reply
from duplex_model.dialogue.responder import Written
from duplex_model.engine import (
    Frames,
    Instruct,
    Note,
    Notice,
    Place,
    Recognised,
    Remove,
    Respond,
    Samples,
    Text,
    ToolCall,
    Usage,
)
from duplex_model.history import History, Item, call_item, reply_item
from duplex_model.tools import TEXT_CUT

_LIMIT_LOWERED = Notice(
    "max_tokens_lowered", "Replies are limited to what is left of the model's window, which is less than was asked for."
)
_READY_CLAUSES = 160
_WAITING_TURNS = 4  # for the recogniser; beyond these, a caller who is ahead of real time waits
_SETTLE_S = 0.05  # each item of a burst starts the idle work again, which reads the whole history
_RESULTS_WAIT_S = 10.0  # for the other results of parallel tool calls, so that one reply answers them all


class CascadeResponder:
    def __init__(
        self,
        parts: Parts,
        new_context: Callable[[Instruct], Awaitable[ChatContext]],
        first: ChatContext,
        settings: CascadeSettings,
        recogniser: CallRecogniser,
    ) -> None:
        self._parts, self._new_context, self._context, self._settings = parts, new_context, first, settings
        self._recogniser = recogniser
        self.prompt_usage = Usage(self._context.opening_tokens)
        self._history_tokens: int | None = 0  # None: they must be counted again
        self._chat = parts.chat.open()
        self._history, self._window = History(scale=2), ContextWindow()
        self._utterance = Utterance(self._recogniser)
        self._recognising: list[asyncio.Future[str]] = []  # of closed turns, in order
        self._unanswered: set[str] = set()  # the ids of turns and texts
        self._open_turn: Item | None = None  # as the latest draft recognised it
        self._read: list[tuple[object, ...]] | None = None  # by the latest draft
        self._request: Request | None = None
        self._reply: Item | None = None
        self._calls: tuple[ToolCall, ...] = ()  # of the latest reply
        self._is_lowered = False  # the latest draft's token limit, from what the call asked for
        self._frames_refused = self._warned_of_limit = False

    @property
    def context_tokens(self) -> int:
        if self._history_tokens is None:
            self._history_tokens = self._context.request(self._window, self._history, Respond()).fit.size
        return self._context.opening_tokens + self._history_tokens

    @property
    def draft_is_stale(self) -> bool:
        return self._read is not None and self._read != _content(self._items())

    def speech_started(self) -> None:
        self._open_turn = None
        self._utterance.speech_started()

    def add_audio(self, frame: Samples) -> None:
        self._utterance.add(frame)

    def speech_fades(self, fades: bool) -> None:
        self._utterance.speech_fades(fades)

    async def open_words(self) -> Recognised:
        return await self._utterance.recognised()

    def close_turn(self, item: str, began_s: float) -> "asyncio.Future[str]":
        if not (turn := self._history.find(item)):
            self._history.insert(turn := Item(item, at_s=began_s), self._history.last_before_turn(began_s))
        utterance, self._utterance = self._utterance, Utterance(self._recogniser)
        self._unanswered.add(item)
        known, self._open_turn = self._open_turn, None
        words: asyncio.Future[str]
        if known:  # the draft that has read it stays valid
            turn.add_words(known.text)
            words = asyncio.get_running_loop().create_future()
            words.set_result(known.text)
        else:
            self._recognising.append(words := asyncio.create_task(_recognise(utterance, turn)))
            words.add_done_callback(self._recognising.remove)
        if not self._history.was_issued(item):  # the session never learns of such a turn if it is only a noise
            history = self._history
            words.add_done_callback(lambda _: None if turn.text else history.remove(item))
        return words

    def discard_audio(self) -> None:
        self._open_turn = None
        self._utterance.clear()

    async def checked(self, written: Written) -> tuple[Written, None]:
        if not (isinstance(written, Note) and written.call):  # a result is cut to fit instead
            check = partial(check_text, written.text, "The text", self._chat.count_tokens, self._context.room_tokens)
            await self._parts.tokenise(check, len(written.text))
        if isinstance(written, Note):  # so that its count is remembered
            item = Item("", written.role, written.text, written.call)
            await self._parts.tokenise(partial(self._context.cost, item), item.characters)
        return written, None

    def add_text(self, text: Text, now_s: float) -> None:
        self._unanswered.add(self._write(Note("user", text.text, item=text.item), now_s).id)

    def add_note(self, note: Note, now_s: float) -> None:
        self._write(note, now_s)
        self._history_tokens = None

    def edit(self, edit: Place | Remove, now_s: float) -> None:
        self._history.now_s = now_s
        self._history.apply(edit)

    async def instruct(self, instruct: Instruct) -> None:
        self._context = await self._new_context(instruct)

    async def add_images(self, frames: Frames) -> Notice | None:
        warned, self._frames_refused = self._frames_refused, True
        return None if warned else Notice("unsupported", "The CPU engine has no vision, and ignores frames.")

    async def wait_for_backlog(self) -> None:
        await self._utterance.wait_for_backlog()
        if len(self._recognising) > _WAITING_TURNS:
            await asyncio.wait(self._recognising[:1])

    def draft(self, asked: Respond | None, turn: Item) -> Reply:
        self._read = self._request = None
        return Reply(partial(self._generate, asked, turn, _stopwatch()), _READY_CLAUSES)

    def end_turn(self, answered_by: Reply | None) -> None:
        self._unanswered.clear()
        self._reply = None
        if answered_by and self._request:
            answered_by.notices += self._window.keep(self._request.fit) + [TEXT_CUT] * self._request.instructions_cut
            answered_by.notices += [_LIMIT_LOWERED] * (self._is_lowered and not self._warned_of_limit)
            self._warned_of_limit |= self._is_lowered
        self._read = self._request = None

    def start_reply(self, number: int, now_s: float) -> None:
        self._reply = self._append(Item(reply_item(number), "assistant"), now_s)

    def add_calls(self, calls: tuple[ToolCall, ...], now_s: float) -> None:
        self._calls, self._history_tokens = calls, None
        for call in calls:
            self._append(Item(call_item(call.id), "assistant", call=call), now_s)

    def commit_reply(self, reply: Reply, heard: str, *, cut_off: bool) -> Usage:
        if self._reply:
            self._reply.text, self._reply.cut_off = heard, cut_off
        reply.notices += self._context.make_room(self._window, self._history)
        self._history_tokens, count = None, self._parts.chat.count_tokens
        return Usage(count(Message("user", reply.question)), output_text_tokens=count(Message("assistant", heard)))

    def truncate_reply(self, number: int, heard: str) -> None:
        if item := self._history.find(reply_item(number)):
            item.text, item.cut_off = heard, True

    async def run_idle(self) -> None:
        await asyncio.sleep(_SETTLE_S)
        prefix = partial(self._context.prefix, self._window, list(self._history))
        await self._chat.prepare(await self._parts.tokenise(prefix), self._context.instruct.tools)

    async def close(self) -> None:
        self._utterance.clear()
        for words in self._recognising:
            words.cancel()
        await asyncio.gather(*self._recognising, return_exceptions=True)
        self._chat.close()

    def _write(self, note: Note, now_s: float) -> Item:
        item = self._history.find(note.item) or self._append(Item(note.item or self._history.new_id()), now_s)
        item.role, item.text, item.call = note.role, note.text, note.call
        return item

    def _append(self, item: Item, now_s: float) -> Item:
        self._history.now_s = now_s
        self._history.append(item)
        return item

    def _items(self) -> list[Item]:
        """The history, with the open turn where it would go."""
        items = list(self._history)
        if turn := self._open_turn:
            after = self._history.last_before_turn(turn.at_s)
            items.insert(items.index(after) + 1 if after else 0, turn)
        return items

    def _awaits_results(self, items: list[Item]) -> bool:
        """Whether the latest item is the result of one of several calls, and another has none yet."""
        latest = next((item for item in reversed(items) if item.text or item.call), None)
        called, answered = ({item.call for item in items if item.role == role} for role in ("assistant", "tool"))
        is_result = latest is not None and latest.role == "tool" and latest.call in self._calls
        return is_result and any(call in called and call not in answered for call in self._calls)

    async def _generate(self, asked: Respond | None, turn: Item, lap_ms: Callable[[], float], reply: Reply) -> None:
        async def voice(text: str) -> None:
            reply.timings_ms.setdefault("chat", lap_ms())
            if not (self._parts.speak and settings.generate_audio):
                await reply.add(text, None)
                return
            async for spoken in self._parts.synthesise(text):
                reply.timings_ms.setdefault("synthesis", lap_ms())
                if spoken.notice:
                    reply.warn(spoken.notice)
                await reply.add(spoken.text, spoken.audio)

        settings, context, utterance = self._settings, self._context, self._utterance
        words = await utterance.words()
        if utterance is self._utterance and utterance.has_audio:  # otherwise the turn has been closed meanwhile
            self._open_turn = replace(turn, text=words)
        while self._recognising:
            await asyncio.wait(self._recognising)
        items = self._items()
        self._read = _content(items)
        unanswered = (item for item in items if item.id in self._unanswered or item is self._open_turn)
        reply.set_question(" ".join(item.text for item in unanswered if item.text))
        reply.timings_ms["recognition"] = lap_ms()
        if not (reply.question or asked):
            return
        if asked and asked.text:
            for clause in clauses_of(asked.text):
                await voice(clause)
            if not reply.question:
                return
            await reply.add(" ", None)  # the caller has spoken meanwhile, and gets an answer too
            asked = replace(asked, instructions="")
        if not (asked and asked.instructions) and self._awaits_results(items):
            await asyncio.sleep(_RESULTS_WAIT_S)  # another result starts a new draft
        context.count_with(self._chat.count_tokens, MIN_ROOM_TOKENS)
        copies = [replace(item) for item in items]  # a turn may gain its words meanwhile
        fit = partial(context.request, self._window, copies, asked or Respond())
        request = self._request = await self._parts.tokenise(fit)
        must_call = asked.must_call if asked and asked.tools is not None else context.instruct.must_call
        max_tokens = settings.reply_tokens(self._parts.chat, request.tokens)
        self._is_lowered = max_tokens < (settings.max_turn_tokens or 0)
        options = ReplyOptions(max_tokens, settings.temperature, settings.seed, request.tools, must_call)
        clauses, calls = ClauseSplitter(), []
        try:
            async with aclosing(self._chat.reply(request.messages, options)) as pieces:
                async for piece in pieces:
                    if isinstance(piece, ToolCall):
                        calls.append(piece)
                        continue
                    for clause in clauses.feed(piece):
                        await voice(clause)
        except ChatError as error:
            reply.failure = Notice("chat_failed", str(error))
            return
        reply.calls, reply.at_limit = tuple(calls), self._chat.hit_limit
        for clause in clauses.finish():
            await voice(clause)


async def _recognise(utterance: Utterance, turn: Item) -> str:
    try:
        turn.add_words(words := await utterance.words())
    finally:
        utterance.clear()
    return words


def _content(items: list[Item]) -> list[tuple[object, ...]]:
    return [(item.role, item.text, item.call) for item in readable(items)]


def _stopwatch() -> Callable[[], float]:
    """Returns a function that gives the milliseconds since its last call."""
    read_at = time.perf_counter()

    def lap_ms() -> float:
        nonlocal read_at
        before, read_at = read_at, time.perf_counter()
        return 1000 * (read_at - before)

    return lap_ms
