"""Limits the rate at which keys can be guessed.

Delaying only the wrong keys would limit nothing, since a guesser can take a late answer for a no. So a right key that
could be guessed waits in the same line, but it uses up no turn.
"""

import asyncio
import logging
import math
from collections import deque
from typing import NamedTuple, TypeVar

from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.telemetry import logs

log = logging.getLogger(__name__)

T = TypeVar("T")


class Source(NamedTuple):
    network: str
    forwarded_for: str = ""  # a mere claim, so it only divides that network's turns


class _Waiter(NamedTuple):
    is_right: bool
    has_turn: asyncio.Future[bool]


class GuessLimiter:
    """All sources share one rate, and take turns. It remembers no source that is not waiting."""

    def __init__(self) -> None:
        self._lines: dict[str, dict[str, deque[_Waiter]]] = {}  # by the two parts of `Source`; the first is next
        self._waiting = 0
        self._spent_until = -math.inf
        self._warning = logs.OccasionalWarning(log, "Wrong keys are arriving faster than their limit, and must wait.")

    def take_free_turn(self, *, is_right: bool) -> bool:
        """False if there is none now."""
        if self._waiting or self._next_turn_s() > 0:
            return False
        self._spend(is_right)
        return True

    async def take_turn(self, source: Source, *, is_right: bool) -> None:
        """Raises `EndOfCallError` if too many are waiting."""
        if self.take_free_turn(is_right=is_right):
            return
        self._warning.note(address=source.network)
        loop = asyncio.get_running_loop()
        waiter = _Waiter(is_right, loop.create_future())
        self._lines.setdefault(source.network, {}).setdefault(source.forwarded_for, deque()).append(waiter)
        self._waiting += 1
        if self._waiting == 1:
            loop.call_later(self._next_turn_s(), self._give_turns)
        elif self._waiting > limits.WAITING_KEYS:
            self._refuse_one()
        if not await waiter.has_turn:
            reason = f"Wrong keys are arriving faster than the limit of {limits.WRONG_KEYS_PER_S} a second. Try again."
            raise EndOfCallError(Cause.WRONG_KEYS, reason, math.ceil(limits.WAITING_KEYS / limits.WRONG_KEYS_PER_S))

    def _next_turn_s(self) -> float:
        burst_s = (limits.WRONG_KEY_BURST - 1) / limits.WRONG_KEYS_PER_S
        return round(self._spent_until - burst_s - asyncio.get_running_loop().time(), 3)  # a timer's resolution

    def _spend(self, is_right: bool) -> None:
        if not is_right:
            self._spent_until = max(self._spent_until, asyncio.get_running_loop().time()) + 1 / limits.WRONG_KEYS_PER_S

    def _give_turns(self) -> None:
        while self._waiting and self._next_turn_s() <= 0:
            network, lines = next(iter(self._lines.items()))
            forwarded_for, line = next(iter(lines.items()))
            waiter = line.popleft()
            self._spend(waiter.is_right)
            if not waiter.is_right:
                _move_to_end(lines, forwarded_for)
                _move_to_end(self._lines, network)
            self._answer(Source(network, forwarded_for), waiter, has_turn=True)
        if self._waiting:
            asyncio.get_running_loop().call_later(self._next_turn_s(), self._give_turns)

    def _refuse_one(self) -> None:
        """The latest from the source that has the most."""
        network, lines = max(reversed(self._lines.items()), key=lambda item: sum(map(len, item[1].values())))
        forwarded_for, line = max(reversed(lines.items()), key=lambda item: len(item[1]))
        self._answer(Source(network, forwarded_for), line.pop(), has_turn=False)

    def _answer(self, source: Source, waiter: _Waiter, *, has_turn: bool) -> None:
        self._waiting -= 1
        lines = self._lines[source.network]
        if not lines[source.forwarded_for]:
            del lines[source.forwarded_for]
        if not lines:
            del self._lines[source.network]
        if not waiter.has_turn.cancelled():
            waiter.has_turn.set_result(has_turn)


def _move_to_end(items: dict[str, T], name: str) -> None:
    items[name] = items.pop(name)
