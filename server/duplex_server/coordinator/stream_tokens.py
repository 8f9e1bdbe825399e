"""The one-use tokens that link a telephone provider's signed request to its audio stream."""

import asyncio
import secrets
from typing import NamedTuple

from duplex_server import limits
from duplex_server.errors import Cause, EndOfCallError

_REMEMBERED_CALLS = 20_000


class _Waiting(NamedTuple):
    claims: bytes
    expiry: asyncio.TimerHandle


class StreamTokens:
    def __init__(self) -> None:
        self._waiting: dict[str, _Waiting] = {}
        self._by_call: dict[str, str] = {}  # oldest first

    def issue(self, call_id: str, claims: bytes, free_slots: int) -> str | None:
        """None if every slot is taken or promised. A signature has no time in it, so a call gets only one token."""
        if token := self._by_call.get(call_id):
            if token not in self._waiting:
                raise EndOfCallError(Cause.FORBIDDEN, "That call has had its stream.")
            return token
        if len(self._waiting) >= free_slots:
            return None
        self._by_call[call_id] = token = secrets.token_urlsafe(24)
        if len(self._by_call) > _REMEMBERED_CALLS:
            del self._by_call[next(iter(self._by_call))]
        expiry = asyncio.get_running_loop().call_later(limits.STREAM_TOKEN_SECONDS, self._waiting.pop, token)
        self._waiting[token] = _Waiting(claims, expiry)
        return token

    def redeem(self, token: str) -> bytes:
        """The claims. Raises `EndOfCallError`."""
        if not (waiting := self._waiting.pop(token, None)):
            raise EndOfCallError(Cause.UNAUTHORISED, "The stream's token is wrong, used or expired.")
        waiting.expiry.cancel()
        return waiting.claims
