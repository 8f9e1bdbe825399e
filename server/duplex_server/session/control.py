"""What the server's own parts of a call may do with it."""

import asyncio
from collections.abc import Coroutine
from typing import Any, Protocol

from duplex_server.errors import Cause
from duplex_server.events import Event, Request


class CallControl(Protocol):
    @property
    def id(self) -> str: ...

    @property
    def key_name(self) -> str: ...

    @property
    def is_playing(self) -> bool:
        """Whether the caller has yet to hear a reply out."""

    @property
    def is_quiet(self) -> bool:
        """Whether neither side is speaking, and the call is not held."""

    async def request(self, *requests: Request) -> None:
        """As the call's backend, between two of the caller's messages."""

    async def send(self, event: Event) -> None: ...

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs `work` for no longer than the call, which its error ends."""

    def end(self, cause: Cause, message: str = "") -> None: ...
