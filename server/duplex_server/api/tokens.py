"""POST /v1/realtime/client_secrets: a token that lets a browser place calls for a while, without the key."""

import secrets
import time

from duplex_model.engine import Notice
from duplex_server import limits
from duplex_server.api.errors import invalid
from duplex_server.api.exchange import Exchange
from duplex_server.auth.keys import Key
from duplex_server.protocols.decoding import json_object
from duplex_server.session.manager import SessionManager

_NO_SESSION = Notice("ignored_parameter", "A token carries no settings. Send them in the call itself.")


async def issue_token(sessions: SessionManager, exchange: Exchange) -> None:
    body = (await exchange.body(limits.SMALL_BODY_BYTES)).decode(errors="replace")
    asked = json_object(body) if body.strip() else {}
    match asked.get("expires_after"):
        case None:
            seconds = limits.TOKEN_SECONDS
        case {"seconds": int(seconds)} if 1 <= seconds <= limits.LONGEST_TOKEN_SECONDS:
            pass
        case _:
            raise invalid("expires_after.seconds", f"must be from 1 to {limits.LONGEST_TOKEN_SECONDS}.")
    expires_at = int(time.time()) + seconds
    key = exchange.key or Key(secrets.token_hex())  # a server without keys takes any token
    token = {"value": key.token(expires_at), "expires_at": expires_at, "session": {"type": "realtime"}}
    has_settings = isinstance(session := asked.get("session"), dict) and session.keys() - {"type", "model"}
    await exchange.reply(
        token | ({"warnings": [_NO_SESSION]} if has_settings else {}), 200, {"Cache-Control": "no-store"}
    )
