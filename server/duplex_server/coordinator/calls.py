"""Finds a key's calls for its backend: live ones on their front ends, and the transcripts of those just ended."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from duplex_server import limits
from duplex_server.agents.webhooks import Webhooks
from duplex_server.errors import no_such_call

AskFrontEnd = Callable[..., Awaitable[Any]]
"""Takes a front end's number, and a method of its `SessionManager` with the arguments. None if it has gone."""

_ENTRY_BYTES = 1024


class _Ended(NamedTuple):
    owner: str
    transcript: bytes
    expiry: asyncio.TimerHandle


class CallDirectory:
    ask: AskFrontEnd  # set by the pool of front ends

    def __init__(self, front_end_of: Mapping[str, int]) -> None:
        self.webhooks: Webhooks | None = None
        self._front_end_of = front_end_of
        self._ended: dict[str, _Ended] = {}  # oldest first
        self._bytes = Counter[str]()  # by owner

    async def live(self, owner: str) -> list[dict[str, Any]]:
        numbers = set(self._front_end_of.values())
        found = await asyncio.gather(*(self.ask(number, "calls_of", owner) for number in numbers))
        return [call for calls in found for call in calls or ()]

    async def transcript(self, owner: str, call_id: str) -> bytes:
        """Raises `EndOfCallError`."""
        transcript: bytes | None = await self._ask_holder("transcript", owner, call_id)
        if (ended := self._ended.get(call_id)) and ended.owner == owner:
            return ended.transcript
        if transcript is None:
            raise no_such_call()
        return transcript

    async def hang_up(self, owner: str, call_id: str) -> None:
        """Raises `EndOfCallError`."""
        if not await self._ask_holder("hang_up", owner, call_id):
            raise no_such_call()

    def on_ended(self, owner: str, call_id: str, transcript: bytes, webhook: str | None) -> None:
        if webhook and self.webhooks:
            self.webhooks.send(webhook, call_id, transcript)
        expiry = asyncio.get_running_loop().call_later(limits.TRANSCRIPT_SECONDS, self._forget, call_id)
        self._ended[call_id] = _Ended(owner, transcript, expiry)
        self._bytes[owner] += len(transcript) + _ENTRY_BYTES
        while self._bytes.total() > limits.TRANSCRIPT_BYTES:
            ((fullest, _),) = self._bytes.most_common(1)
            self._forget(next(each for each, ended in self._ended.items() if ended.owner == fullest))

    async def _ask_holder(self, method: str, owner: str, call_id: str) -> Any:
        number = self._front_end_of.get(call_id)
        return None if number is None else await self.ask(number, method, owner, call_id)

    def _forget(self, call_id: str) -> None:
        owner, transcript, expiry = self._ended.pop(call_id)
        expiry.cancel()
        self._bytes[owner] -= len(transcript) + _ENTRY_BYTES
