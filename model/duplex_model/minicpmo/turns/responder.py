"""MiniCPM-o as a half-duplex call's `Responder`. A discarded draft is undone by restoring a snapshot."""

import asyncio
from collections import deque
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np

from duplex_model.context_window import CONTEXT_TRIMMED
from duplex_model.dialogue.reply import Reply
from duplex_model.dialogue.responder import NO_SPEECH, Written
from duplex_model.engine import (
    SPEECH_FAILED,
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
from duplex_model.errors import BadInputError, EngineFaultError
from duplex_model.history import Item
from duplex_model.minicpmo.model import MiniCPMO
from duplex_model.minicpmo.processing.images import Frame
from duplex_model.minicpmo.processing.mel import UNIT_SAMPLES
from duplex_model.minicpmo.processing.prompt import as_instructions, as_text, labelled, text_tokens, without_marks
from duplex_model.minicpmo.turns.answer import AnswerGenerator
from duplex_model.minicpmo.turns.half_duplex import HalfDuplex, TurnState

_WAITING_PIECES = 2  # beyond these, a caller who is ahead of real time waits
_KEPT_PIECES = 120
_READY_SECONDS = 8


@dataclass
class _Piece:
    content: Samples | str | list[Frame]
    kept: bool  # it stays when the open turn's audio is discarded


class HalfDuplexResponder:
    """Whoever holds the lock may change the call's state, after restoring it from `_fed`."""

    def __init__(self, model: MiniCPMO, call: HalfDuplex, max_slices: int) -> None:
        self._model, self._call, self._max_slices = model, call, max_slices
        self.prompt_usage = call.prompt_usage
        self._last_answer: AnswerGenerator | None = None  # the latest answer that was audible
        self._turn_usage = Usage()  # by its turn
        self._lock = asyncio.Lock()
        self._before_turn, self._fed = call.state.fork(), call.state.fork()
        self._done: deque[_Piece] = deque(maxlen=_KEPT_PIECES + 1)  # of this turn, to be fed again after a rewind
        self._waiting: deque[_Piece] = deque()
        self._unfinished: list[Samples] = []  # of a second
        self._unfinished_kept = 0  # how many of those belong to a closed turn
        self._frames: list[Frame] = []
        self._changed, self._progress = asyncio.Event(), asyncio.Event()
        self._turns = 0  # changes whenever a piece that is being fed becomes stale
        self._answered = self._rewind = False
        self._idle = 0  # runs of `run_idle`, of which a cancelled one may have yet to stop
        self._kept_tokens: int | None = None
        self._latest_reply = 0
        self._unanswered = self._warned_of_eviction = False

    @property
    def context_tokens(self) -> int:
        return len(self._call.state.context)

    @property
    def draft_is_stale(self) -> bool:
        return self._kept_tokens is not None  # the answer before it has yet to be cut

    def speech_started(self) -> None:
        if self._unfinished_kept:
            self._queue_unfinished()
        if self._frames and not self._has_open_audio:
            self._queue(self._frames)
            self._frames = []

    def add_audio(self, frame: Samples) -> None:
        self._unfinished.append(frame)
        if sum(map(len, self._unfinished)) >= UNIT_SAMPLES:
            second, rest = np.split(np.concatenate(self._unfinished), [UNIT_SAMPLES])
            self._unfinished = [rest] if len(rest) else []
            self._queue(second)

    def speech_fades(self, fades: bool) -> None:
        pass

    async def open_words(self) -> Recognised:
        return Recognised()

    def close_turn(self, item: str, began_s: float) -> None:
        for piece in (*self._done, *self._waiting):
            piece.kept = True
        self._unfinished_kept, self._unanswered = len(self._unfinished), True

    def discard_audio(self) -> None:
        del self._unfinished[self._unfinished_kept :]
        if self._can_rewind:
            self._waiting = deque(piece for piece in (*self._done, *self._waiting) if piece.kept)
            self._done.clear()
            self._rewind, self._turns = True, self._turns + 1
            self._progress.set()

    async def checked(self, written: Written) -> tuple[Written, Notice | None]:
        notice = None
        if isinstance(written, Note) and written.call:
            text, notice = await as_text(written, self._model.vocabulary)
            written = replace(written, text=text.text)
        await text_tokens(_as_read(written), self._model.vocabulary)
        return written, notice

    def add_text(self, text: Text, now_s: float) -> None:
        self._write(_as_read(text))
        self._unanswered = True

    def add_note(self, note: Note, now_s: float) -> None:
        self._write(_as_read(note))

    def edit(self, edit: Place | Remove, now_s: float) -> None:
        """The context cannot be edited, and the engine says so in its `EngineInfo`."""

    async def instruct(self, instruct: Instruct) -> None:
        raise BadInputError("A half-duplex call cannot change its system prompt.")

    async def add_images(self, frames: Frames) -> Notice | None:
        """A turn opens with the latest frames, if any have come since the turn before."""
        try:
            self._frames = await self._model.frames(frames, self._max_slices) or self._frames
        except (BadInputError, EngineFaultError) as error:  # the second is the death of its worker
            return Notice("bad_frame", str(error))
        return None

    async def wait_for_backlog(self) -> None:
        await asyncio.sleep(0)  # for a `run_idle` that has just been started
        while self._idle and len(self._waiting) > _WAITING_PIECES:
            self._progress.clear()
            await self._progress.wait()

    def draft(self, asked: Respond | None, turn: Item) -> Reply:
        return Reply(partial(self._generate, asked), _READY_SECONDS)

    def end_turn(self, answered_by: Reply | None) -> None:
        self._unanswered = False
        if not (answered_by and answered_by.clauses):
            return
        self._last_answer, self._turn_usage = self._call.generator, self._call.state.turn_usage
        self._answered, self._rewind, self._turns, self._latest_reply = True, True, self._turns + 1, 0
        self._unfinished, self._unfinished_kept = [], 0
        self._done.clear()
        self._progress.set()
        if self._call.has_evicted and not self._warned_of_eviction:
            self._warned_of_eviction = True
            answered_by.notices.append(CONTEXT_TRIMMED)

    def start_reply(self, number: int, now_s: float) -> None:
        self._latest_reply = number

    def add_calls(self, calls: tuple[ToolCall, ...], now_s: float) -> None:
        """It makes no calls itself."""

    def commit_reply(self, reply: Reply, heard: str, *, cut_off: bool) -> Usage:
        if cut_off:
            self.truncate_reply(self._latest_reply, heard)
        assert self._last_answer
        return self._turn_usage + self._last_answer.usage

    def truncate_reply(self, number: int, heard: str) -> None:
        if self._last_answer and number == self._latest_reply and self._can_rewind:
            encoded = [self._model.vocabulary.to_bytes([token]) for token in self._last_answer.tokens]
            limit = len(b"".join(encoded)) - len(b"".join(encoded).lstrip()) + len(heard.encode()) if heard else -1
            self._kept_tokens = sum(end <= limit for end in accumulate(map(len, encoded)))
            self._rewind, self._turns = True, self._turns + 1
            self._changed.set()

    async def run_idle(self) -> None:
        self._idle += 1
        try:
            while True:
                async with self._lock:
                    await self._catch_up()
                self._changed.clear()
                await self._changed.wait()
        finally:
            self._idle -= 1
            self._progress.set()

    async def close(self) -> None:
        for state in (self._before_turn, self._fed):
            state.clear()
        self._call.close()

    @property
    def _has_open_audio(self) -> bool:
        pieces = (*self._done, *self._waiting)
        return len(self._unfinished) > self._unfinished_kept or any(not piece.kept for piece in pieces)

    @property
    def _can_rewind(self) -> bool:
        """Whether all that was fed since the latest answer can be fed again."""
        return len(self._done) <= _KEPT_PIECES

    def _write(self, text: str) -> None:
        if len(self._waiting) >= _KEPT_PIECES:
            raise BadInputError(
                f"The turn has reached the limit of {_KEPT_PIECES} parts that the model has yet to read."
            )
        if self._frames and not self._has_open_audio:
            self._queue(self._frames, kept=True)
            self._frames = []
        self._queue_unfinished()
        self._queue(text, kept=True)

    def _queue_unfinished(self) -> None:
        if self._unfinished:
            self._queue(self._last_second(), kept=self._unfinished_kept > 0)
            self._unfinished, self._unfinished_kept = [], 0

    def _queue(self, content: Samples | str | list[Frame], *, kept: bool = False) -> None:
        self._waiting.append(_Piece(content, kept))
        self._changed.set()

    def _last_second(self) -> Samples:
        audio = np.concatenate(self._unfinished)
        return np.pad(audio, (0, UNIT_SAMPLES - len(audio)))

    async def _generate(self, asked: Respond | None, reply: Reply) -> None:
        reply.set_question("")
        if not (asked or self._unanswered or self._has_open_audio):
            return
        last = self._last_second() if self._unfinished else None
        async with self._lock:
            await self._catch_up()
            if last is not None:
                await self._call.prefill_second(last)
            if asked and asked.instructions.strip():
                text, notice = await as_instructions(asked.instructions, self._model.vocabulary)
                reply.notices += filter(None, [notice])
                await self._call.prefill([labelled(text.text, text.label)])
            if not self._call.state.in_turn:
                await self._call.prefill([NO_SPEECH])
            async with aclosing(self._call.generate()) as pieces:
                async for piece in pieces:
                    reply.timings_ms = reply.timings_ms or dict(self._call.job.timings_ms)
                    if self._call.job.speech_failed:
                        reply.warn(SPEECH_FAILED)
                    if piece.text or (piece.audio is not None and len(piece.audio)):
                        await reply.add(piece.text, piece.audio)
            reply.at_limit = self._call.generator is not None and not self._call.generator.ended

    async def _catch_up(self) -> None:
        call = self._call
        while True:
            self._restore()
            if not self._waiting:
                return
            turn, piece = self._turns, self._waiting[0].content
            if isinstance(piece, np.ndarray):
                await call.prefill_second(piece)
            else:
                await call.prefill([piece] if isinstance(piece, str) else piece)
            if turn == self._turns:
                self._done.append(self._waiting.popleft())
                self._fed = _replaced(self._fed, call.state)
                self._progress.set()

    def _restore(self) -> None:
        """Restores the call to its state just after the pieces in `_done`."""
        call = self._call
        if self._answered:  # the call is as that reply left it
            self._before_turn, self._answered = _replaced(self._before_turn, call.state), False
        if self._rewind:
            call.restore(self._before_turn)
            if self._kept_tokens is not None:
                call.cut_answer(self._kept_tokens)
                self._before_turn = _replaced(self._before_turn, call.state)
            self._fed, self._rewind, self._kept_tokens = _replaced(self._fed, call.state), False, None
            self._waiting.extendleft(reversed(self._done))
            self._done.clear()
        call.restore(self._fed)


def _as_read(written: Text | Note) -> str:
    if isinstance(written, Text):
        return without_marks(written.text)
    return labelled(written.text, Text.label if written.call else written.role)


def _replaced(old: TurnState, present: TurnState) -> TurnState:
    old.clear()
    return present.fork()
