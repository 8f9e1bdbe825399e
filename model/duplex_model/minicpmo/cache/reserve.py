"""Pages that are set aside for work that holds no call's slot."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class PageReserve:
    """Lends its pages in the order of asking. Whoever needs more than all of them gets all, and so runs alone."""

    def __init__(self, pages: int) -> None:
        self._pages = self._free = max(1, pages)
        self._queue, self._returned = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def hold(self, pages: int) -> AsyncIterator[None]:
        pages = min(pages, self._pages)
        async with self._queue:
            while self._free < pages:
                self._returned.clear()
                await self._returned.wait()
            self._free -= pages
        try:
            yield
        finally:
            self._free += pages
            self._returned.set()
