"""The HTTP API's routes, and the small handlers: models, voices, client secrets and metrics."""

import secrets
import time
from functools import partial
from typing import Any

from pydantic import Field
from starlette.routing import Route

from duplex_model.engine import EngineInfo, Notice
from duplex_model.speech.clips import MAX_VOICE_SECONDS, VOICE_CUT, is_cut
from duplex_model.speech.media import read_audio
from duplex_server import limits
from duplex_server.api.chat import complete
from duplex_server.api.chat_response import warnings_field
from duplex_server.api.endpoint import BodyBudget, Endpoint, RequestContext
from duplex_server.api.errors import ApiError
from duplex_server.auth.access import Access
from duplex_server.auth.keys import Key
from duplex_server.auth.tokens import issue_token
from duplex_server.media.files import bounds
from duplex_server.media.voices import Voice, check_name
from duplex_server.protocols.validation import OrDefault, Parser, RefusedError, WireModel
from duplex_server.protocols.wire_json import Json, json_object
from duplex_server.session.context import ServerContext

_HOW_TO_ADD = "Send the file itself as the body: curl --data-binary @clip.wav 'URL/v1/voices?name=NAME'"
_READ_ONLY = "The key of a --share link may use the voices, and not add or delete them. That needs DUPLEX_API_KEY."
_NO_CLONING = Notice("no_voice_cloning", "The voice is saved, but this engine speaks only in its own.")
_NO_SESSION = Notice("ignored_parameter", "A token carries no settings. Send them in the call itself.")
_STARTED = int(time.time())
_LIFETIME = "expires_after.seconds"
_TOKEN_PARSER = Parser({".*": ("invalid_value", f"{_LIFETIME} must be from 1 to {limits.LONGEST_TOKEN_SECONDS}.")})


class Expiry(WireModel):
    seconds: int = Field(ge=1, le=limits.LONGEST_TOKEN_SECONDS)


class TokenRequest(WireModel):
    """Asks for a token that lets a browser place calls for a while, without the API key. The body is optional."""

    expires_after: OrDefault[Expiry] = Expiry(seconds=limits.TOKEN_SECONDS)
    session: Any = Field(default=None, description="Ignored with a warning, since a token carries no settings.")


def api_routes(server: ServerContext, access: Access) -> list[Route]:
    paths = {
        "/v1/chat/completions": {"POST": complete},
        "/v1/models": {"GET": _list_models},
        "/v1/models/{name:path}": {"GET": _show_model},
        "/v1/voices": {"GET": _list_voices, "POST": _add_voice},
        "/v1/voices/{name}": {"DELETE": _delete_voice},
        "/v1/realtime/client_secrets": {"POST": _create_client_secret},
        "/metrics": {"GET": _show_metrics},
        "/v1/{rest:path}": {},
    }
    count = partial(server.coordinator.count, "http_requests")
    endpoint = partial(Endpoint, access, BodyBudget(server.front_ends), count)
    return [
        Route(path, endpoint({method: partial(handler, server) for method, handler in handlers.items()}))
        for path, handlers in paths.items()
    ]


async def _show_metrics(server: ServerContext, context: RequestContext) -> None:
    text = await server.coordinator.metrics_text()
    await context.send(text, 200, {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


async def _list_models(server: ServerContext, context: RequestContext) -> None:
    await context.send_json({"object": "list", "data": [_model(await server.coordinator.ready_engine())]})


async def _show_model(server: ServerContext, context: RequestContext) -> None:
    """Every name means the one model, as it does in a chat."""
    await context.send_json(_model(await server.coordinator.ready_engine()))


async def _list_voices(server: ServerContext, context: RequestContext) -> None:
    voices = await server.voices.all(context.owner.name)
    read_only = {"read_only": True} if context.key and context.key.read_only else {}
    await context.send_json({"object": "list", "data": [_voice(voice) for voice in voices], **read_only})


def _check_may_change_voices(context: RequestContext) -> None:
    if context.key and context.key.read_only:
        raise ApiError(403, "forbidden", _READ_ONLY)


async def _add_voice(server: ServerContext, context: RequestContext) -> None:
    _check_may_change_voices(context)
    request = context.request
    if request.headers.get("content-type", "").lower().startswith(("multipart/", "application/json")):
        raise ApiError(415, "unsupported_media_type", _HOW_TO_ADD)
    if "name" not in request.query_params:
        raise ApiError(400, "missing_required_parameter", f"name is required. {_HOW_TO_ADD}", "name")
    name = check_name(request.query_params["name"])

    async def add(data: bytes) -> None:
        read = partial(read_audio, data, max_seconds=MAX_VOICE_SECONDS + 1, cut=True)
        clip = await server.coordinator.run_media(read, bounds())
        voice = await server.voices.add(context.owner.name, name, clip)
        warnings = [VOICE_CUT] if is_cut(clip) else []
        if (engine := (await server.coordinator.status()).engine) and not engine.voice_cloning:
            warnings.append(_NO_CLONING)
        await context.send_json(_voice(voice) | warnings_field(warnings), 201)

    await context.while_connected(add(await context.read_body()))


async def _delete_voice(server: ServerContext, context: RequestContext) -> None:
    _check_may_change_voices(context)
    name = context.request.path_params["name"]
    await server.voices.delete(context.owner.name, name)
    await context.send_json({"id": name.lower(), "object": "voice", "deleted": True})


async def _create_client_secret(server: ServerContext, context: RequestContext) -> None:
    text = (await context.read_body(limits.SMALL_BODY_BYTES)).decode(errors="replace")
    fields = json_object(text) if text.strip() else {}
    try:
        body = _TOKEN_PARSER.parse(TokenRequest, fields)
    except RefusedError as error:
        raise ApiError(400, error.notice.code, str(error), _LIFETIME) from None
    expires_at = int(time.time()) + body.expires_after.seconds
    key = context.key or Key(secrets.token_hex())  # a server without keys accepts any token
    token: Json = {"value": issue_token(key, expires_at), "expires_at": expires_at, "session": {"type": "realtime"}}
    if isinstance(body.session, dict) and body.session.keys() - {"type", "model"}:
        token |= warnings_field([_NO_SESSION])
    await context.send_json(token, 200, {"Cache-Control": "no-store"})


def _model(engine: EngineInfo) -> Json:
    capabilities = {name: getattr(engine, name) for name in ("vision", "speech", "voice_cloning", "tools")}
    return {
        "id": engine.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "duplex-server",
        "capabilities": capabilities,
    }


def _voice(voice: Voice) -> Json:
    if voice.problem:
        return {"id": voice.name, "object": "voice", "problem": voice.problem}
    return {"id": voice.name, "object": "voice", "created": voice.created, "seconds": voice.seconds}
