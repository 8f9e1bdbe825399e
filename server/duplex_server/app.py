"""The HTTP routes and the WebSocket."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, WebSocket, WebSocketDisconnect
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, Response
from fastapi.staticfiles import StaticFiles
from fastapi.websockets import WebSocketState

from duplex_model.resources import shipped_folder
from duplex_server.api.routes import api_routes
from duplex_server.auth.access import Access
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import public_facts
from duplex_server.protocols.selection import select_protocol
from duplex_server.session.manager import SessionManager
from duplex_server.session.session import Call

WEB = shipped_folder(Path(__file__).parent, "web")


def create_app(sessions: SessionManager, access: Access) -> FastAPI:
    app = FastAPI(title="Duplex Server", openapi_url=None)
    if origins := access.sites.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )

    @app.get("/healthz")
    async def healthz() -> Response:
        return JSONResponse({"alive": True})

    @app.get("/readyz")
    async def readyz(request: Request) -> Response:
        if (engine := sessions.admission.engine) is None:
            return JSONResponse({"ready": False, "reason": sessions.admission.why_closed}, status_code=503)
        facts = {"ready": True, "needs_key": access.needs_key}
        info = sessions.ears.describe(engine.info)
        shown: dict[str, object] = {"engine": public_facts(replace(info, details={}))}
        with suppress(EndOfCallError):
            access.key_of(request)
            levels = sessions.levels()
            shown = {
                "engine": public_facts(info),
                "calls": levels.calls,
                "queue": levels.waiting,
                "vitals": levels.vitals,
            }
        return JSONResponse({**facts, **shown})

    @app.websocket("/v1/realtime")
    async def realtime(websocket: WebSocket) -> None:
        # Refusals come after the upgrade, because clients cannot show the reason for a failed one.
        adapter, subprotocol, resuming = select_protocol(websocket.query_params, websocket.scope["subprotocols"])
        await websocket.accept(subprotocol)
        socket = AsgiSocket(websocket)
        try:
            owner = access.caller_of(websocket, resuming=resuming)
            adapter.check_url()
            if resuming:
                await sessions.resume(socket, adapter, owner)
                return
            call = Call(socket, adapter, owner)
        except EndOfCallError as refusal:
            call = Call(socket, adapter)
            call.end(refusal.cause, str(refusal))
        await sessions.connect(call)

    @app.websocket("/{path:path}")
    async def no_such_socket(websocket: WebSocket) -> None:
        await websocket.close()

    app.router.routes.extend(api_routes(sessions, access))
    app.mount("/", _Page(directory=WEB, html=True))
    return app


class _Page(StaticFiles):
    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        # The page's modules have no version in their names, so a browser must not mix old ones with new.
        response = super().file_response(*args, **kwargs)
        response.headers["Cache-Control"] = "no-cache"
        response.headers["Content-Security-Policy"] = (
            "frame-ancestors 'self'"  # or another site could borrow its origin
        )
        return response


class AsgiSocket:
    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket

    async def receive(self) -> str | bytes:
        self._check_connected()
        message = await self._websocket.receive()
        self._check_connected()
        text: str | None = message.get("text")
        return bytes(message["bytes"]) if text is None else text

    async def send(self, message: str | bytes) -> None:
        self._check_connected()
        try:
            await (
                self._websocket.send_text(message) if isinstance(message, str) else self._websocket.send_bytes(message)
            )
        except (WebSocketDisconnect, RuntimeError):  # uvicorn raises the latter once it has closed the socket
            raise EndOfCallError(Cause.DISCONNECTED) from None

    async def close(self, code: int) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):
            await self._websocket.close(code)

    def _check_connected(self) -> None:
        if WebSocketState.DISCONNECTED in (self._websocket.client_state, self._websocket.application_state):
            raise EndOfCallError(Cause.DISCONNECTED)
