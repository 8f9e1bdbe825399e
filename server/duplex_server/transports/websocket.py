"""A client's WebSocket, as the `Socket` that a session uses."""

from collections.abc import Callable
from contextlib import suppress

from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from duplex_server.errors import Cause, EndOfCallError


class AsgiSocket:
    def __init__(self, websocket: WebSocket, on_send: Callable[[], None] = lambda: None) -> None:
        self._websocket, self._on_send = websocket, on_send

    async def receive(self) -> str | bytes:
        self._check_connected()
        message = await self._websocket.receive()
        self._check_connected()
        text: str | None = message.get("text")
        return bytes(message["bytes"]) if text is None else text

    async def send(self, message: str | bytes) -> None:
        self._check_connected()
        self._on_send()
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
