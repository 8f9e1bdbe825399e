"""The HTTP routes and the WebSocket."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from fastapi.responses import JSONResponse, Response
from fastapi.staticfiles import StaticFiles
from fastapi.websockets import WebSocketState

from duplex_model.resources import shipped_folder
from duplex_server.access import check_key
from duplex_server.call import Call
from duplex_server.events import Cause, EndOfCallError, public_facts
from duplex_server.http.routes import api_routes
from duplex_server.protocols.dialects import dialect_of
from duplex_server.switchboard import Switchboard

WEB = shipped_folder(Path(__file__).parent, "web")


def create_app(switchboard: Switchboard, key: str | None) -> FastAPI:
    """With a `key`, only those who show it can place a call."""
    app = FastAPI(title="Duplex Server", openapi_url=None)
    app.state.key = key
    admission = switchboard.admission

    @app.get("/healthz")
    async def healthz() -> Response:
        return JSONResponse({"alive": True})

    @app.get("/readyz")
    async def readyz() -> Response:
        if admission.engine is None:
            return JSONResponse({"ready": False}, status_code=503)
        vitals = {"server_loop_lag_ms": switchboard.loop_lag_ms, **admission.engine.vitals()}
        engine = public_facts(admission.ears.describe(admission.engine.info))
        return JSONResponse({"ready": True, "engine": engine, "calls": admission.calls, "vitals": vitals})

    @app.websocket("/v1/realtime")
    async def realtime(websocket: WebSocket) -> None:
        # Refusals come after the upgrade, because clients cannot show the reason for a failed one.
        adapter, subprotocol, resuming = dialect_of(websocket.query_params, websocket.scope["subprotocols"])
        await websocket.accept(subprotocol)
        socket = _Socket(websocket)
        call = Call(socket, adapter)
        try:
            check_key(key, websocket.headers.get("authorization", ""), websocket.scope["subprotocols"])
            adapter.check_url()
            if resuming:
                await switchboard.resume(socket, adapter)
                return
        except EndOfCallError as refusal:
            call.end(refusal.cause, str(refusal))
        await switchboard.connect(call)

    @app.websocket("/{path:path}")
    async def no_such_socket(websocket: WebSocket) -> None:
        await websocket.close()

    app.router.routes.extend(api_routes(switchboard))
    app.mount("/", _Page(directory=WEB, html=True))
    return app


class _Page(StaticFiles):
    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        # The page's modules have no version in their names, so a browser must not mix old ones with new.
        response = super().file_response(*args, **kwargs)
        response.headers["Cache-Control"] = "no-cache"
        return response


class _Socket:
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
