"""The HTTP routes and the WebSockets."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, WebSocket
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.routing import WebSocketRoute

from duplex_model.resources import shipped_folder
from duplex_server.api.routes import api_routes
from duplex_server.auth.access import Access, Credential, Redeem
from duplex_server.errors import EndOfCallError
from duplex_server.events import public_facts
from duplex_server.protocols.openai.session import preset_of
from duplex_server.protocols.selection import SOCKET_PATHS, Selection, select_protocol
from duplex_server.protocols.telephone.protocol import TelephoneProtocol
from duplex_server.session.manager import Attach, SessionManager
from duplex_server.transports.connections import connection_of
from duplex_server.transports.websocket import AsgiSocket

WEB = shipped_folder(Path(__file__).parent, "web")


def create_app(sessions: SessionManager, access: Access) -> FastAPI:
    app = FastAPI(title="Duplex Server", openapi_url=None)
    if origins := access.sites.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "Duplex-Warnings", "Location"],
        )

    @app.get("/healthz")
    async def healthz() -> Response:
        return JSONResponse({"alive": True})

    @app.get("/readyz")
    async def readyz(request: Request) -> Response:
        status = await sessions.context.coordinator.status()
        if status.engine is None:
            return JSONResponse({"ready": False, "reason": status.why_closed}, status_code=503)
        info = sessions.context.describe(status.engine) if status.recognisers else status.engine
        shown: dict[str, object] = {"engine": public_facts(replace(info, details={}))}
        with suppress(EndOfCallError):
            await access.key_of(request)
            load = {"calls": status.calls, "queue": status.waiting, "recognisers": status.recognisers}
            shown = {"engine": public_facts(info), **load, "vitals": status.vitals}
        if token := access.token_state(request):
            shown["token"] = token
        ends = "model" if status.turn_models or "turn_model" in status.engine.details else "timer"  # a replica's
        return JSONResponse({"ready": True, "needs_key": access.needs_key, "end_of_turn": ends, **shown})

    redeem = sessions.context.coordinator.redeem_stream_token

    async def serve_socket(websocket: WebSocket) -> None:
        # Refusals come after the upgrade, because clients cannot show the reason for a failed one.
        selection, query = selection_of(websocket), websocket.query_params
        protocol, resuming = selection.protocol, selection.resuming
        await websocket.accept(selection.subprotocol)
        socket, connection = AsgiSocket(websocket), connection_of(websocket.scope)
        try:
            owner, claims = await authenticate(websocket, selection, access, redeem)
            joining = AsgiSocket(websocket, on_send=connection.admit)  # nothing is sent until a call has taken it
            if resuming:
                await sessions.resume(joining, protocol, owner)
            elif selection.call_id is not None:
                await sessions.attach(joining, Attach(selection.call_id, protocol.name), owner)
            else:
                preset = preset_of(claims)
                sessions.context.agents.choose(preset, query.get("agent", ""), query.get("model", ""))
                await sessions.connect(socket, protocol, owner, on_admitted=connection.admit, preset=preset)
        except EndOfCallError as refusal:
            await sessions.connect(socket, protocol, refusal=refusal)

    app.router.routes.extend(WebSocketRoute(path, serve_socket) for path in SOCKET_PATHS)

    @app.websocket("/{path:path}")
    async def no_such_socket(websocket: WebSocket) -> None:
        await websocket.close()

    app.router.routes.extend(api_routes(sessions.context, access))
    app.mount("/", _Page(directory=WEB, html=True))
    return app


def selection_of(websocket: WebSocket) -> Selection:
    if token := websocket.path_params.get("stream_token"):
        return Selection(TelephoneProtocol(websocket.scope["path"].split("/")[3]), stream_token=token)
    live = websocket.path_params if websocket.scope["path"].startswith("/v1/live/") else None
    user_agent = websocket.headers.get("user-agent", "")
    return select_protocol(websocket.query_params, websocket.scope["subprotocols"], user_agent, live)


async def authenticate(websocket: WebSocket, selection: Selection, access: Access, redeem: Redeem) -> Credential:
    """Also checks the URL. Raises `EndOfCallError`."""
    if selection.stream_token:
        credential = await access.stream_of(websocket, selection.stream_token, redeem)
    elif selection.call_id is None:
        credential = await access.caller_of(websocket, resuming=selection.resuming)
    else:
        credential = Credential(await access.backend_of(websocket))
    selection.check_url()
    connection_of(websocket.scope).authenticate(credential.owner.name, resuming=selection.resuming)
    return credential


class _Page(StaticFiles):
    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        # The page's modules have no version in their names, so a browser must not mix old ones with new.
        response = super().file_response(*args, **kwargs)
        response.headers["Cache-Control"] = "no-cache"
        response.headers["Content-Security-Policy"] = (
            "frame-ancestors 'self'"  # or another site could borrow its origin
        )
        return response
