"""The gateway's HTTP routes that need a replica: those that take a slot, and those that reach a call."""

import asyncio
from collections.abc import Mapping
from urllib.parse import quote

import httpx
import orjson

from duplex_server.api.calls import send_calls
from duplex_server.api.endpoint import Handler, RequestContext
from duplex_server.auth.access import Access
from duplex_server.auth.keys import Owner
from duplex_server.cluster.registry import Member, Place, ReplicaRegistry, replica_lost, unless_lost
from duplex_server.cluster.reports import gateway_headers
from duplex_server.errors import STOPPING, Cause, EndOfCallError, no_such_call
from duplex_server.protocols.wire_json import Json
from duplex_server.session.context import ServerContext

_CALLS = "/v1/realtime/calls"
_KEPT_HEADERS = ("Content-Type", "Retry-After", "Cache-Control", "Duplex-Warnings")
_ASK_TIMEOUT_S = 8


class RequestRelay:
    def __init__(
        self, context: ServerContext, access: Access, registry: ReplicaRegistry, http: httpx.AsyncClient, key: str
    ) -> None:
        self._context, self._access, self._registry, self._http, self._key = context, access, registry, http, key

    def routes(self) -> dict[str, Mapping[str, Handler]]:
        with_slot = ("/v1/chat/completions", "/v1/audio/speech", "/v1/audio/transcriptions")
        return {
            **{path: {"POST": self._serve_with_slot} for path in with_slot},
            _CALLS: {"GET": self._list_calls},
            f"{_CALLS}/{{call_id}}/transcript": {"GET": self._reach_call},
            f"{_CALLS}/{{call_id}}/hangup": {"POST": self._reach_call},
            "/v1/live/sessions/{call_id}/hangup": {"POST": self._reach_call},
        }

    async def find_call(self, owner: Owner, call_id: str) -> Member:
        """A call can be newer than its replica's latest report. Raises `EndOfCallError`."""
        if holder := self._registry.holder_of(call_id):
            return holder
        for member, answer in await self._ask_all("GET", _CALLS, owner):
            if answer and any(call["id"] == call_id for call in _listed(answer)):
                return member
        raise no_such_call()

    async def _list_calls(self, request: RequestContext) -> None:
        self._access.check_backend(request.key)
        answers = [answer for _, answer in await self._ask_all("GET", _CALLS, request.owner)]
        if not all(answers):
            raise _unanswered()
        await send_calls(request, [call for answer in answers if answer for call in _listed(answer)])

    async def _reach_call(self, request: RequestContext) -> None:
        """Only its replica knows of a call that has ended, so all are asked."""
        self._access.check_backend(request.key)
        method, path = request.request.method, quote(request.request.scope["path"])
        answers = [answer for _, answer in await self._ask_all(method, path, request.owner)]
        if found := next((answer for answer in answers if answer and answer.is_success), None):
            return await request.send(found.content, found.status_code, _kept_headers(found))
        raise no_such_call() if all(answers) else _unanswered()

    async def _ask_all(self, method: str, path: str, owner: Owner) -> list[tuple[Member, httpx.Response | None]]:
        async def ask(member: Member) -> tuple[Member, httpx.Response | None]:
            url, headers = f"http://{member.report.address}{path}", gateway_headers(self._key, owner)
            try:
                answer = await self._http.request(method, url, headers=headers, timeout=_ASK_TIMEOUT_S)
            except httpx.HTTPError:
                return member, None
            return member, answer if answer.status_code in (200, 404) else None

        return await asyncio.gather(*(ask(member) for member in self._registry.members if member.reached))

    async def _serve_with_slot(self, request: RequestContext) -> None:
        async def serve(body: bytes) -> None:
            async with self._registry.place(request.owner) as place:
                try:
                    answer = await unless_lost(place.member, self._pass_on(request, place, body))
                except httpx.TransportError:
                    stopping = EndOfCallError(Cause.SHUTDOWN, STOPPING)
                    raise (stopping if self._context.stopping else replica_lost()) from None
            if not request.status:  # only now, so that a slow reader holds no slot
                await request.send(answer.content, answer.status_code, _kept_headers(answer))
            else:
                await (request.end_events() if _is_events(answer) else request.end_pieces())

        await request.while_connected(serve(await request.read_body()))

    async def _pass_on(self, request: RequestContext, place: Place, body: bytes) -> httpx.Response:
        """Relays an answer that is a stream. Only whole events are passed on, so that an error can follow any."""
        url, given = f"http://{place.member.report.address}{request.request.scope['path']}", request.request.headers
        kind = given.get("content-type", "").encode("ascii", "replace").decode()
        headers = gateway_headers(self._key, request.owner, place.ticket) | {"Content-Type": kind}
        async with self._http.stream("POST", url, content=body, headers=headers) as answer:
            if "content-length" in answer.headers:
                await answer.aread()
                return answer
            rest = b""
            async for piece in answer.aiter_bytes():
                if not _is_events(answer):
                    await request.send_piece(piece, _kept_headers(answer))
                    continue
                *events, rest = (rest + piece).split(b"\n\n")
                for data in (event.removeprefix(b"data: ") for event in events):
                    if data != b"[DONE]":
                        await request.send_event(orjson.Fragment(data))
        return answer


def _is_events(answer: httpx.Response) -> bool:
    return bool(answer.headers.get("content-type") == "text/event-stream")


def _kept_headers(answer: httpx.Response) -> dict[str, str]:
    return {name: answer.headers[name] for name in _KEPT_HEADERS if name in answer.headers}


def _listed(answer: httpx.Response) -> list[Json]:
    calls: list[Json] = orjson.loads(answer.content)["data"]
    return calls


def _unanswered() -> EndOfCallError:
    return EndOfCallError(Cause.NOT_READY, "A replica does not answer. Try again.", 1)
