"""Answers WebRTC offers, for the native protocol, Realtime and Live."""

import asyncio
import ipaddress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.types import Scope

from duplex_model.fairness import CALLER, Caller
from duplex_server import limits
from duplex_server.api.endpoint import RequestContext
from duplex_server.api.errors import CAUSE_CODES, ApiError, invalid
from duplex_server.api.forms import form_parts
from duplex_server.auth.access import Access
from duplex_server.media.files import bounds, read_key_frame
from duplex_server.protocols.settings import parse_switch
from duplex_server.protocols.wire_json import Json, json_object
from duplex_server.session.context import ServerContext
from duplex_server.transports.connections import connection_of
from duplex_server.transports.webrtc.bridges import Bridge, NewBridge, RealtimeBridge, without_formats
from duplex_server.transports.webrtc.ice_servers import TurnServer

if TYPE_CHECKING:
    from duplex_server.transports.webrtc.ice import UdpAddress
    from duplex_server.transports.webrtc.peer import KeyFrame

_STATUSES = {code: status for status, code in CAUSE_CODES.values()} | {"server_shutdown": 503, "session_failed": 500}
_NATIVE_MODES = ("audio", "video", "half_duplex")
_HEADERS = {"Cache-Control": "no-store"}


async def answer_realtime(access: Access, server: ServerContext, context: RequestContext) -> None:
    body, content_type = await _authenticated_body(access, context), context.request.headers.get("content-type", "")
    fields = {"sdp": body}
    if content_type.lower().startswith("multipart/"):
        fields = {part.name: part.data for part in form_parts(content_type, body, "It has an sdp and a session.")}
    if "mode" in context.request.query_params:
        if "session" in fields:
            raise invalid("session", "belongs to OpenAI's protocol. With mode, send session.init on the data channel.")
        offer = fields.get("sdp", b"").decode(errors="replace")
        await context.while_connected(_answer_native(server, context, offer))
        return
    session = json_object(text.decode(errors="replace")) if (text := fields.get("session")) else {}
    update = {"type": "session.update", "session": without_formats(session)} if session else None
    query = {"model": str(session.get("model") or "any")} | dict(context.request.query_params) | {"lead": "1"}
    barge_in = parse_switch(query.get("barge_in", "1"), "barge_in")
    bridge = partial(RealtimeBridge, barge_in=barge_in, strict=parse_switch(query.get("strict", "0"), "strict"))

    async def answer() -> None:
        offer, awaited = fields.get("sdp", b"").decode(errors="replace"), "updated" if update else "created"
        call_id, sdp = await _open(server, context, offer, bridge, "/v1/realtime", query, update, awaited)
        location = f"/v1/realtime/calls/{call_id}"
        await context.send(sdp.encode(), 201, _HEADERS | {"Content-Type": "application/sdp", "Location": location})

    await context.while_connected(answer())


async def _answer_native(server: ServerContext, context: RequestContext, sdp: str) -> None:
    request, query = context.request, dict(context.request.query_params)
    if query["mode"] not in _NATIVE_MODES:
        raise invalid("mode", f"of a WebRTC call is one of {', '.join(_NATIVE_MODES)}.", "unsupported_mode")
    await _prepare(query, ("resume", "call_id", "intent"))
    from duplex_server.transports.webrtc.call import NativeCall
    from duplex_server.transports.webrtc.peer import Offer

    call, scope = NativeCall(Offer.parse(sdp), partial(_decode_frame, server)), _scope(request, "/v1/realtime", query)
    answer = await call.accept(request.app, scope, _address(server, request), CALLER.get().key)
    await context.send(answer.encode(), 201, _HEADERS | {"Content-Type": "application/sdp"})


async def answer_live(access: Access, server: ServerContext, context: RequestContext) -> None:
    match json_object((await _authenticated_body(access, context)).decode(errors="replace")):
        case {"transport": {"type": "webrtc", "sdp": str(offer)}, "session": dict(session)}:
            if isinstance(session.get("audio"), dict) and "format" in session["audio"]:
                raise invalid("session.audio.format", "is not for WebRTC, whose tracks have their own.")
        case _:
            raise invalid(
                "body", 'must have a session, and a transport of type "webrtc" with an sdp. SIP is not supported.'
            )

    async def answer() -> None:
        start, query = {"type": "session.start", "session": session}, dict(context.request.query_params)
        call_id, sdp = await _open(server, context, offer, Bridge, "/v1/live/sessions", query, start, "started")
        await context.send_json(
            {"session": {"id": call_id}, "transport": {"type": "webrtc", "sdp": sdp}}, 201, _HEADERS
        )

    await context.while_connected(answer())


async def _authenticated_body(access: Access, context: RequestContext) -> bytes:
    owner, _ = await access.caller_of(context.request, resuming=False)
    connection_of(context.request.scope).authenticate(owner.name)
    CALLER.set(Caller(owner.name))
    return await context.read_body(limits.SMALL_BODY_BYTES)


async def _open(
    server: ServerContext,
    context: RequestContext,
    sdp: str,
    bridge: NewBridge,
    path: str,
    query: dict[str, str],
    first: Json | None,
    awaited: str,
) -> tuple[str, str]:
    """Returns the call's id and the SDP answer."""
    await _prepare(query, ("mode", "resume", "call_id"))
    from duplex_server.transports.webrtc.call import RefusedCallError, WebRtcCall
    from duplex_server.transports.webrtc.peer import Offer

    request, scope = context.request, _scope(context.request, path, query)
    call = WebRtcCall(Offer.parse(sdp), bridge, partial(_decode_frame, server))
    try:
        session, answer = await call.open(request.app, scope, first, f"session.{awaited}", _address(server, request))
    except RefusedCallError as refusal:
        (error,) = refusal.args
        raise ApiError(_STATUSES.get(error["code"], 400), error["code"], error["message"], error["param"]) from None
    return session["id"], answer


async def _prepare(query: dict[str, str], refused: tuple[str, ...]) -> None:
    if stray := next((name for name in refused if name in query), None):
        raise invalid(stray, "is not a parameter of a WebRTC call.")
    await asyncio.to_thread(import_module, "duplex_server.transports.webrtc.call")  # it takes a second the first time


def _scope(request: Request, path: str, query: dict[str, str]) -> Scope:
    """Of the WebSocket that the call stands in for."""
    kept = {name: request.scope[name] for name in ("asgi", "headers", "client", "server")}
    return {"type": "websocket", "path": path, "query_string": urlencode(query).encode(), "subprotocols": [], **kept}


def _address(server: ServerContext, request: Request) -> "UdpAddress":
    """By default the one that the request came to, so a server on loopback stays there."""
    from duplex_server.transports.webrtc.ice import UdpAddress

    options, local = server.options, ipaddress.ip_address(request.scope["server"][0].partition("%")[0])
    relay = TurnServer(options.turn_urls[0], options.turn_secret or "") if options.webrtc_relay else None
    if public := options.webrtc_address:
        return UdpAddress("::" if ":" in public else "0.0.0.0", public, options.udp_ports, relay)
    own = str(getattr(local, "ipv4_mapped", None) or local)
    return UdpAddress(own, own, options.udp_ports, relay)


async def _decode_frame(server: ServerContext, frame: "KeyFrame") -> bytes:
    return await server.coordinator.run_media(partial(read_key_frame, frame.codec, frame.data), bounds("The frame"))
