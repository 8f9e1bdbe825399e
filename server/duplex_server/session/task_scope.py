"""The tasks of one call, and the first reason for it to end."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

End = TypeVar("End")


class TaskScope(Generic[End]):
    def __init__(self, end_of: Callable[[BaseException], End]) -> None:
        """`end_of` is given the error of every task that fails."""
        self._end_of = end_of
        self._ending: asyncio.Future[End] = asyncio.get_running_loop().create_future()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def over(self) -> bool:
        return self._ending.done()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._end_on_error)
        self._tasks.add(task)
        if self.over:
            task.cancel()
        return task

    def end(self, end: End) -> None:
        if not self.over:
            self._ending.set_result(end)

    async def wait(self) -> None:
        await asyncio.shield(self._ending)

    async def close(self, otherwise: End) -> End:
        """Returns the first end, once every task has stopped."""
        self.end(otherwise)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        return self._ending.result()

    def _end_on_error(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.end(self._end_of(error))
