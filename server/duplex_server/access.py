"""Who may use the server."""

import hmac
from collections.abc import Sequence

from fastapi.requests import HTTPConnection

from duplex_server.events import Cause, EndOfCallError

_KEY_SUBPROTOCOL = "bearer."
_OPENAI_SUBPROTOCOL = "openai-insecure-api-key."


def owner_of(request: HTTPConnection) -> str:
    """Whose voices a request sees. Raises `EndOfCallError` unless it shows the key, if the server has one."""
    check_key(request.app.state.key, request.headers.get("authorization", ""), request.scope.get("subprotocols", ()))
    return ""


def check_key(key: str | None, authorization: str, subprotocols: Sequence[str]) -> None:
    """A browser cannot set a header on a WebSocket, so it offers the key as a subprotocol."""
    if key is None:
        return
    scheme, _, credentials = authorization.partition(" ")
    offered = [credentials.strip()] if scheme.lower() == "bearer" else []
    offered += [name.removeprefix(_KEY_SUBPROTOCOL) for name in subprotocols if name.startswith(_KEY_SUBPROTOCOL)]
    offered += [name.removeprefix(_OPENAI_SUBPROTOCOL) for name in subprotocols if name.startswith(_OPENAI_SUBPROTOCOL)]
    if not any(hmac.compare_digest(each.encode(errors="replace"), key.encode()) for each in offered[:2]):
        problem = "The key is wrong." if offered else "This server needs a key."
        raise EndOfCallError(Cause.UNAUTHORISED, f"{problem} It is in the link that the server printed at its start.")
