"""The handler of POST /v1/realtime/client_secrets."""

import secrets
import time
from difflib import get_close_matches
from typing import Annotated

from pydantic import Field

from duplex_server import limits
from duplex_server.api.chat_response import warnings_field
from duplex_server.api.endpoint import RequestContext
from duplex_server.api.errors import ApiError, invalid
from duplex_server.auth.access import Access
from duplex_server.auth.keys import Key
from duplex_server.auth.tokens import issue_token
from duplex_server.events import Preset
from duplex_server.protocols.openai.messages import PARSER, SessionChanges
from duplex_server.protocols.openai.outbox import new_id, unknown_fields
from duplex_server.protocols.openai.session import SessionConfig, claims_of, ignored_fields
from duplex_server.protocols.validation import Name, OrDefault, RefusedError, WireModel
from duplex_server.protocols.wire_json import Json, json_object
from duplex_server.session.context import ServerContext

_LIFETIME = "expires_after.seconds"
_CLAIMS = ("session", "lock", "agent", "metadata")


class Expiry(WireModel):
    seconds: int = Field(ge=1, le=limits.LONGEST_TOKEN_SECONDS)


class TokenRequest(WireModel):
    """Asks for a token that lets a browser place calls for a while, without the API key. The body is optional."""

    expires_after: OrDefault[Expiry] = Expiry(seconds=limits.TOKEN_SECONDS)
    session: OrDefault[SessionChanges] = SessionChanges()
    lock: OrDefault[bool] = False
    agent: OrDefault[Name] = ""
    metadata: OrDefault[dict[Name, Annotated[str, Field(max_length=512)]]] = Field(default={}, max_length=16)


async def create_client_secret(access: Access, server: ServerContext, context: RequestContext) -> None:
    text = (await context.read_body(limits.SMALL_BODY_BYTES)).decode(errors="replace")
    body = _parsed(fields := json_object(text) if text.strip() else {})
    session: Json = fields.get("session") or {}
    misplaced = [f"session.{name}" for name in session if name in ("lock", "locked", "agent", "metadata")]
    has_claims = session.keys() - {"type", "model"} or body.agent or body.lock or body.metadata
    strays = [name for name in body.model_extra or () if has_claims or get_close_matches(name[:32], _CLAIMS, 1, 0.7)]
    if misplaced:
        raise invalid(misplaced[0], "belongs beside session, and not in it.")
    if strays:
        problem = "is not a field of a token, which has session, expires_after, lock, agent and metadata."
        raise invalid(strays[0][: limits.NAME_CHARACTERS], problem)  # or a misspelt `lock` would give an open token
    described = SessionConfig.of(Preset(realtime_session=session))
    model = model if isinstance(model := session.get("model"), str) else ""
    agent = server.agents.checked(body.agent) if body.agent else model if model in server.agents.by_name else ""
    claims, expires_at = _claims(body, session, agent), int(time.time()) + body.expires_after.seconds
    token = issue_token(context.key or _key_of_open_server(access, claims), expires_at, claims)
    answer = {"value": token, "expires_at": expires_at, "session": described.describe(new_id("sess"), agent or model)}
    warnings = warnings_field(unknown_fields(ignored_fields(body.session)))
    await context.send_json(answer | warnings, 200, {"Cache-Control": "no-store"})


def _parsed(fields: Json) -> TokenRequest:
    try:
        return PARSER.parse(TokenRequest, fields)
    except RefusedError as error:
        if (error.param or "").startswith("expires_after"):
            raise invalid(_LIFETIME, f"must be from 1 to {limits.LONGEST_TOKEN_SECONDS}.") from None
        raise


def _claims(body: TokenRequest, session: Json, agent: str) -> bytes:
    session = {name: value for name, value in session.items() if name in SessionChanges.model_fields}
    if not (session.keys() - {"type"} or body.session.type == "transcription" or agent or body.lock or body.metadata):
        return b""
    claims = claims_of(session, agent, body.metadata, lock=body.lock)
    if len(claims) > limits.TOKEN_SESSION_BYTES:
        limit = f"the limit of {limits.TOKEN_SESSION_BYTES} bytes for a token"
        raise invalid("session", f"has {len(claims)} bytes, over {limit}. Put a longer prompt in an agent.")
    return claims


def _key_of_open_server(access: Access, claims: bytes) -> Key:
    try:
        return access.own_key if claims else Key(secrets.token_hex())  # such a server accepts any plain token
    except OSError as error:
        problem = f"A server without keys needs a secret in --data-dir for this, and cannot keep one: {error.strerror}."
        raise ApiError(507, "storage_failed", problem) from None
