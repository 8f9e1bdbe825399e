"""A call's time, for pacing its speech."""

import asyncio
from contextlib import suppress


class CallClock:
    """The event loop's time, which `skip_to` may move forward and `hold` may stop.

    A recording that is sent faster than real time skips the stretches in which the engine has nothing to compute. So it
    gets the conversation that it would have got live, only sooner.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._origin = self._loop.time()
        self._held_at: float | None = None
        self._moved = asyncio.Event()

    def now(self) -> float:
        return (self._loop.time() if self._held_at is None else self._held_at) - self._origin

    def skip_to(self, time_s: float) -> None:
        self._origin -= max(0, time_s - self.now())
        self._moved.set()

    def hold(self, held: bool) -> None:
        now = self.now()
        self._held_at = self._loop.time() if held else None
        self._origin = self._loop.time() - now
        self._moved.set()

    async def sleep_until(self, time_s: float) -> None:
        """And for as long as the clock is held."""
        while (left := time_s - self.now()) > 1e-4 or self._held_at is not None:
            self._moved.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(left if self._held_at is None else None):
                    await self._moved.wait()
