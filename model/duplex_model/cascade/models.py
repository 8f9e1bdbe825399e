"""The models that all calls of the CPU engine share, and the settings that a call or a chat may choose for them."""

import asyncio
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import ParamSpec, Protocol, TypeVar

from pydantic import Field

from duplex_model.cascade.llm import ChatModel
from duplex_model.cascade.tts.synthesis import SpokenPiece
from duplex_model.dialogue.responder import DialogueSettings
from duplex_model.engine import INPUT_RATE, Recognised, Samples
from duplex_model.fairness import CALLER, FairExecutor
from duplex_model.isolation import Bounds, isolated
from duplex_model.settings import MAX_ANSWER_TOKENS, CallSettings
from duplex_model.tokenising import tokenise

_SHORT_REPLY_TOKENS = 160  # the window always has room for these, and the embedded model rambles beyond them
_LONG_REPLY_TOKENS = 1024
_SHORT_SPEECH_SAMPLES = 6 * INPUT_RATE
_SPEECH_BOUNDS = Bounds("The speech", cpu_seconds=300, memory_bytes=None, urgent=False)  # its length bounds it

In = TypeVar("In")
Out = TypeVar("Out")
Args = ParamSpec("Args")


class ModelThread(FairExecutor):
    """The one thread that runs every model. Each job uses all the cores in turn, and the event loop stays free."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__("models", clock)
        self._lock = threading.Lock()
        self._read_at = self._counted_at = clock()
        self._busy, self._busy_s = False, 0.0

    def submit(self, job: Callable[Args, Out], /, *args: Args.args, **kwargs: Args.kwargs) -> Future[Out]:
        caller = CALLER.get()

        def timed() -> Out:
            self._set_busy(self.is_live(caller))  # other work gives way to a new call, so it must not keep one out
            try:
                return job(*args, **kwargs)
            finally:
                self._set_busy(False)

        return super().submit(timed)

    def busy_ratio(self) -> float:
        """The share of the time since the previous call in which a live call's job was running, finished or not."""
        with self._lock:
            now = self._count()
            busy_s, elapsed_s, self._busy_s, self._read_at = self._busy_s, now - self._read_at, 0.0, now
            return min(1.0, busy_s / elapsed_s) if elapsed_s else float(self._busy)

    def _set_busy(self, busy: bool) -> None:
        with self._lock:
            self._count()
            self._busy = busy

    def _count(self) -> float:
        before, self._counted_at = self._counted_at, self._clock()
        self._busy_s += self._busy * (self._counted_at - before)
        return self._counted_at


class Transcribe(Protocol):
    def __call__(self, samples: Samples, language: str | None = None) -> Recognised: ...


@dataclass(frozen=True)
class Parts:
    activity: Callable[[], Callable[[Samples], float]]  # makes one call's voice detector
    transcribe: Transcribe
    chat: ChatModel
    speak: Callable[[str], Iterator[SpokenPiece]] | None
    worker: ModelThread
    transcribe_apart: Transcribe | None = None  # it survives pickling, and loads a recogniser of its own

    async def run(self, model: Callable[[In], Out], given: In) -> Out:
        return await asyncio.get_running_loop().run_in_executor(self.worker, model, given)

    async def recognise(self, samples: Samples, language: str | None = None, *, real_time: bool = False) -> Recognised:
        """Long speech holds the thread for seconds. It goes to a worker, unless a live call spoke it in real time."""
        if (
            self.transcribe_apart
            and len(samples) > _SHORT_SPEECH_SAMPLES
            and not (real_time and self.worker.is_live(CALLER.get()))
        ):
            return await isolated(partial(self.transcribe_apart, samples, language), _SPEECH_BOUNDS)
        return await self.run(partial(self.transcribe, language=language) if language else self.transcribe, samples)

    async def synthesise(self, clause: str) -> AsyncIterator[SpokenPiece]:
        """Each piece is a job of its own, so other calls have their turns, and a cancelled reply costs no more."""
        assert self.speak
        pieces, last = self.speak(clause), False
        while not last:
            piece: SpokenPiece = await self.run(next, pieces)
            last = piece.last
            yield piece

    async def tokenise(self, work: Callable[[], Out], characters: float = math.inf) -> Out:
        return await tokenise(work, characters)


class CascadeSettings(DialogueSettings):
    temperature: float = Field(default=0, ge=0, le=2)

    @property
    def reserved_tokens(self) -> int:
        """The part of the window that only a reply may use."""
        return min(self.max_turn_tokens or _SHORT_REPLY_TOKENS, _SHORT_REPLY_TOKENS)

    def reply_tokens(self, chat: ChatModel, request_tokens: int) -> int:
        """The limit of one reply: what the call asked for, as far as the window has room."""
        default = _LONG_REPLY_TOKENS if chat.takes_tools else _SHORT_REPLY_TOKENS
        room = max(self.window_tokens(chat.window_tokens) - request_tokens, self.reserved_tokens)
        return min(self.max_turn_tokens or default, room)


class CascadeChatSettings(CallSettings):
    generate_audio: bool = False
    temperature: float = Field(default=0, ge=0, le=2)
    max_turn_tokens: int = Field(default=256, ge=1, le=MAX_ANSWER_TOKENS)
