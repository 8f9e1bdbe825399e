"""The models that all calls of the CPU engine share."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from duplex_model.cascade.chat import ChatModel
from duplex_model.engine import Samples

In = TypeVar("In")
Out = TypeVar("Out")
Args = ParamSpec("Args")


class ModelThread(ThreadPoolExecutor):
    """The one thread that runs every model. Each job uses all the cores in turn, and the event loop stays free."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        super().__init__(1, "models")
        self._clock, self._lock = clock, threading.Lock()
        self._read_at = self._counted_at = clock()
        self._busy, self._busy_s = False, 0.0

    def submit(self, job: Callable[Args, Out], /, *args: Args.args, **kwargs: Args.kwargs) -> Future[Out]:
        def timed() -> Out:
            self._set_busy(True)
            try:
                return job(*args, **kwargs)
            finally:
                self._set_busy(False)

        return super().submit(timed)

    def busy_ratio(self) -> float:
        """The share of the time since the previous call in which a job was running, finished or not."""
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


@dataclass(frozen=True)
class Parts:
    activity: Callable[[], Callable[[Samples], float]]  # makes one call's voice detector
    transcribe: Callable[[Samples], str]
    chat: ChatModel
    speak: Callable[[str], Samples] | None
    worker: ModelThread

    async def run(self, model: Callable[[In], Out], given: In) -> Out:
        return await asyncio.get_running_loop().run_in_executor(self.worker, model, given)
