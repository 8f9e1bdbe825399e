"""Bounds the event loop's time that one caller's messages can take."""

import asyncio

from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError

_MESSAGE_COST_BYTES = limits.BYTES_PER_S // 1000  # so that at most a thousand are read in a second
_LONG_TEXT_BYTES = 2**13
_LEAST_SLEEP_S = 0.01


class Bucket:
    def __init__(self, per_s: float, burst: float) -> None:
        self._per_s, self._burst, self._left = per_s, burst, burst
        self._clock = asyncio.get_running_loop().time
        self._at = self._clock()

    def spend(self, amount: float) -> float:
        """Returns the seconds until it is out of debt."""
        before, self._at = self._at, self._clock()
        self._left = min(self._burst, self._left + (self._at - before) * self._per_s) - amount
        return max(0, -self._left / self._per_s)


class KeyBudgets:
    """Each named key's budget for bulky messages, which a new connection does not renew."""

    def __init__(self) -> None:
        self._by_key: dict[str, Bucket] = {}

    def of(self, key: str) -> Bucket:
        new = Bucket(limits.BYTES_PER_S, limits.MESSAGE_BYTES)
        return self._by_key.setdefault(key, new) if key else new


class RateLimiter:
    """Audio may be sent at any speed, and is only slowed down. Too many other events end the call."""

    def __init__(self, bulk: Bucket) -> None:
        self._bulk = bulk
        self._bytes = Bucket(limits.BYTES_PER_S, limits.MESSAGE_BYTES)
        self._events = Bucket(limits.EVENTS_PER_S, limits.EVENT_BURST)
        self._messages = 0

    async def wait_if_large(self, size: int) -> None:
        """Before a message is decoded."""
        if size > limits.EARLY_BYTES:
            await asyncio.sleep(self._bulk.spend(size))

    async def spend(self, size: int, *, is_audio: bool, has_frames: bool = False) -> None:
        if not is_audio and self._events.spend(1):
            raise EndOfCallError(
                Cause.TOO_FAST, f"Events came faster than the limit of {limits.EVENTS_PER_S} a second, sound aside."
            )
        if not (is_audio or has_frames) and _LONG_TEXT_BYTES < size <= limits.EARLY_BYTES:
            await asyncio.sleep(self._bulk.spend(size * limits.BYTES_PER_S / limits.TEXT_BYTES_PER_S))
        self._messages += 1
        if (wait_s := self._bytes.spend(max(size, _MESSAGE_COST_BYTES))) > _LEAST_SLEEP_S or self._messages % 16 == 0:
            await asyncio.sleep(wait_s)  # messages that have arrived are read without any wait, and so without end
