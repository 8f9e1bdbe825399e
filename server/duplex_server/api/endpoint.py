"""Runs an HTTP handler: authenticates the request, and bounds its body's size and the time that its client takes."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import orjson
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from duplex_model.fairness import CALLER, Caller
from duplex_server import limits
from duplex_server.api.errors import ApiError, api_error
from duplex_server.auth.access import Access
from duplex_server.auth.keys import ANYONE, Key, Owner
from duplex_server.telemetry import logs
from duplex_server.transports.connections import connection_of

_SLICE_BYTES = 2**16
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class _DisconnectedError(Exception):
    """The client has disconnected or stopped reading."""


class BodyBudget:
    """Counts the bytes of request bodies in memory. A body is read before admission, so a slow one holds no slot."""

    def __init__(self, front_ends: int = 1) -> None:
        self._front_ends = front_ends  # each has an equal share
        self.held_bytes: Counter[str] = Counter()  # by owner

    def has_room(self, owner: str) -> bool:
        """One owner may use half of the share, and that half always holds one body of the largest size."""
        share_bytes = max(limits.ALL_BODIES_BYTES / self._front_ends, 2 * limits.MESSAGE_BYTES)
        return max(self.held_bytes.total(), 2 * self.held_bytes[owner]) <= share_bytes


class RequestContext:
    """One request and its response."""

    key: Key | None = None

    def __init__(self, request: Request, send: Send, budget: BodyBudget) -> None:
        self.request = request
        self._send, self._budget = send, budget
        self._held_bytes = 0
        self._streaming = False
        self.status = 0

    @property
    def owner(self) -> Owner:
        return self.key.owner if self.key else ANYONE

    async def read_body(self, max_bytes: int = limits.MESSAGE_BYTES) -> bytes:
        too_large = partial(ApiError, 413, "request_too_large", f"The body is over the limit of {max_bytes} bytes.")
        if int(self.request.headers.get("content-length", 0)) > max_bytes:
            raise too_large()
        body, more = bytearray(), True
        try:
            async with asyncio.timeout(limits.BODY_TIMEOUT_S):
                while more:
                    message = await self._receive()
                    body += (piece := message.get("body", b""))
                    more = message.get("more_body", False)
                    self._held_bytes += len(piece)
                    self._budget.held_bytes[self.owner.name] += len(piece)
                    if len(body) > max_bytes:
                        raise too_large()
                    if len(body) > limits.SMALL_BODY_BYTES and not self._budget.has_room(self.owner.name):
                        raise ApiError(429, "server_full", "The server holds too many uploads. Try again shortly.")
        except TimeoutError:
            reason = f"The body did not arrive within the limit of {limits.BODY_TIMEOUT_S:g} s."
            raise ApiError(408, "request_timeout", reason) from None
        return bytes(body)

    async def while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs `work`, and cancels it if the client disconnects. Call this only after reading the body."""
        task, disconnect = asyncio.create_task(work), asyncio.create_task(self._wait_for_disconnect())
        try:
            await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            task.cancel()
            await asyncio.wait([task])
        if not task.cancelled():
            task.result()

    async def send_json(self, value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> None:
        await self.send(orjson.dumps(value), status, {"Content-Type": "application/json", **(headers or {})})

    async def send(self, body: bytes, status: int, headers: Mapping[str, str]) -> None:
        await self._start(status, {"Content-Length": str(len(body)), **headers})
        await self._write(body, last=True)

    async def send_event(self, value: object) -> None:
        """Sends a server-sent event. The first one also sends the headers."""
        if not self._streaming:
            self._streaming = True
            await self._start(200, _STREAM_HEADERS)
        await self._write(b"data: %b\n\n" % orjson.dumps(value))

    async def send_piece(self, data: bytes, headers: Mapping[str, str]) -> None:
        """Sends a part of a body whose length is not known. The first one also sends the headers."""
        if not self.status:
            await self._start(200, {"X-Accel-Buffering": "no", **headers})
        await self._write(data)

    async def end_pieces(self) -> None:
        await self._write(b"", last=True)

    async def end_events(self) -> None:
        await self._write(b"data: [DONE]\n\n", last=True)

    async def run(self, access: Access | None, handler: "Handler") -> None:
        with suppress(_DisconnectedError):
            try:
                if access:
                    self.key = await access.key_of(self.request)
                    connection_of(self.request.scope).authenticate(self.owner.name)
                CALLER.set(Caller(self.owner.name, live=False))
                await handler(self)
            except _DisconnectedError:
                raise
            except Exception as error:  # the request's boundary
                await self._fail(api_error(error))
            finally:
                self._budget.held_bytes[self.owner.name] -= self._held_bytes

    async def _fail(self, error: ApiError) -> None:
        if self._streaming:
            await self.send_event(error.body)
            await self.end_events()
        elif self.status:  # only a broken connection can tell the client that the body is not whole
            connection_of(self.request.scope).abort()
        else:
            await self.send_json(error.body, error.status, error.headers)

    async def _receive(self) -> Message:
        message = await self.request.receive()
        if message["type"] == "http.disconnect":
            raise _DisconnectedError
        return message

    async def _wait_for_disconnect(self) -> None:
        with suppress(_DisconnectedError):
            while True:
                await self._receive()

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.status = status
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await self._transmit({"type": "http.response.start", "status": status, "headers": raw})

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        """Writes in slices, since the HTTP server buffers each write until the client reads it."""
        for start in range(0, max(len(data), last), _SLICE_BYTES):
            end = start + _SLICE_BYTES
            more = not last or end < len(data)
            await self._transmit({"type": "http.response.body", "body": data[start:end], "more_body": more})

    async def _transmit(self, message: Message) -> None:
        try:
            async with asyncio.timeout(limits.SEND_TIMEOUT_S):
                await self._send(message)
        except TimeoutError:
            raise _DisconnectedError from None


Handler = Callable[[RequestContext], Awaitable[None]]


@dataclass(frozen=True)
class Endpoint:
    """An ASGI application for one path, with a handler for each method."""

    access: Access | None  # None: the handlers authenticate the request themselves
    budget: BodyBudget
    count: Callable[[str], None]  # called with each response's status
    handlers: Mapping[str, Handler]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = RequestContext(Request(scope, receive), send, self.budget)
        await context.run(self.access, self.handlers.get(scope["method"], self._refuse))
        if context.status:
            self.count(str(context.status))
        if logs.CALL_ID.get():
            logs.calls.info("Chat ended", extra=logs.fields(status=context.status or None, key=context.owner.name))

    async def _refuse(self, _: RequestContext) -> None:
        if not self.handlers:
            raise ApiError(404, "unknown_url", "The HTTP API has no such route. Its manual lists them.")
        error = ApiError(405, "method_not_allowed", f"This address takes {' and '.join(self.handlers)}.")
        error.headers = {"Allow": ", ".join(self.handlers)}
        raise error
