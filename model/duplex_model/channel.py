"""A bounded queue that can be ended, with or without an error."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class Channel(Generic[T]):
    """After `end`, `put` drops its item. The reader gets the remaining items, and then the error, if any."""

    def __init__(self, size: int, first: Iterable[T] = ()) -> None:
        self._size, self._items = size, deque(first)
        self._ended = False
        self._error: BaseException | None = None
        self._readable, self._writable = asyncio.Event(), asyncio.Event()

    async def put(self, item: T) -> None:
        await self.wait_for_room()
        self.put_now(item)

    async def wait_for_room(self) -> None:
        while len(self._items) >= self._size and not self._ended:
            self._writable.clear()
            await self._writable.wait()

    def put_now(self, item: T) -> None:
        """Adds the item whether there is room or not."""
        if not self._ended:
            self._items.append(item)
            self._readable.set()

    def end(self, error: BaseException | None = None) -> None:
        if not self._ended:
            self._ended, self._error = True, error
            self._readable.set()
            self._writable.set()

    def close(self) -> None:
        """Ends the channel, and drops an error that nobody has read."""
        self.end()
        self._error = None

    async def __aiter__(self) -> AsyncIterator[T]:
        while self._items or not self._ended:
            if self._items:
                self._writable.set()
                yield self._items.popleft()
            else:
                self._readable.clear()
                await self._readable.wait()
        try:
            if self._error:
                raise self._error
        finally:
            self._error = None  # its traceback refers to the channel's owner, which would be a reference cycle
