"""The API's addresses, and the small handlers: models, voices and metrics."""

import time
from functools import partial

from starlette.routing import Route

from duplex_model.engine import EngineInfo, Notice
from duplex_model.speech.clips import MAX_VOICE_SECONDS, VOICE_CUT, is_cut
from duplex_server.api.answers import Json
from duplex_server.api.chat import complete
from duplex_server.api.errors import ApiError
from duplex_server.api.exchange import Bodies, Endpoint, Exchange
from duplex_server.api.tokens import issue_token
from duplex_server.auth.access import Access
from duplex_server.media.voices import Voice, new_name
from duplex_server.session.manager import SessionManager

_HOW_TO_ADD = "Send the file itself as the body: curl --data-binary @clip.wav 'URL/v1/voices?name=NAME'"
_NO_CLONING = Notice("no_voice_cloning", "The voice is saved, but this engine speaks only in its own.")
_STARTED = int(time.time())


def api_routes(sessions: SessionManager, access: Access) -> list[Route]:
    paths = {
        "/v1/chat/completions": {"POST": complete},
        "/v1/models": {"GET": _list_models},
        "/v1/models/{name:path}": {"GET": _show_model},
        "/v1/voices": {"GET": _list_voices, "POST": _add_voice},
        "/v1/voices/{name}": {"DELETE": _delete_voice},
        "/v1/realtime/client_secrets": {"POST": issue_token},
        "/metrics": {"GET": _show_metrics},
        "/v1/{rest:path}": {},
    }
    endpoint = partial(Endpoint, access, Bodies(), lambda status: sessions.metrics.http_requests.labels(status).inc())
    return [
        Route(path, endpoint({method: partial(handler, sessions) for method, handler in handlers.items()}))
        for path, handlers in paths.items()
    ]


async def _show_metrics(sessions: SessionManager, exchange: Exchange) -> None:
    await exchange.send(sessions.metrics.text(), 200, {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


async def _list_models(sessions: SessionManager, exchange: Exchange) -> None:
    await exchange.reply({"object": "list", "data": [_model(sessions.admission.ready_engine().info)]})


async def _show_model(sessions: SessionManager, exchange: Exchange) -> None:
    """Every name means the one model, as it does in a chat."""
    await exchange.reply(_model(sessions.admission.ready_engine().info))


async def _list_voices(sessions: SessionManager, exchange: Exchange) -> None:
    voices = await sessions.voices.all(exchange.owner.name)
    await exchange.reply({"object": "list", "data": [_voice(voice) for voice in voices]})


async def _add_voice(sessions: SessionManager, exchange: Exchange) -> None:
    request = exchange.request
    if request.headers.get("content-type", "").lower().startswith(("multipart/", "application/json")):
        raise ApiError(415, "unsupported_media_type", _HOW_TO_ADD)
    if "name" not in request.query_params:
        raise ApiError(400, "missing_required_parameter", f"name is required. {_HOW_TO_ADD}", "name")
    name = new_name(request.query_params["name"])

    async def add(data: bytes) -> None:
        async with exchange.heavy_work():
            clip = await sessions.media.sound(data, MAX_VOICE_SECONDS + 1, cut=True)
        voice = await sessions.voices.add(exchange.owner.name, name, clip)
        warnings = [VOICE_CUT] if is_cut(clip) else []
        if (engine := sessions.admission.engine) and not engine.info.voice_cloning:
            warnings.append(_NO_CLONING)
        await exchange.reply(_voice(voice) | ({"warnings": warnings} if warnings else {}), 201)

    await exchange.while_connected(add(await exchange.body()))


async def _delete_voice(sessions: SessionManager, exchange: Exchange) -> None:
    name = exchange.request.path_params["name"]
    await sessions.voices.delete(exchange.owner.name, name)
    await exchange.reply({"id": name.lower(), "object": "voice", "deleted": True})


def _model(engine: EngineInfo) -> Json:
    abilities = {name: getattr(engine, name) for name in ("vision", "speech", "voice_cloning", "tools")}
    return {
        "id": engine.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "duplex-server",
        "capabilities": abilities,
    }


def _voice(voice: Voice) -> Json:
    facts: Json = {"problem": voice.problem} if voice.problem else {"created": voice.created, "seconds": voice.seconds}
    return {"id": voice.name, "object": "voice", **facts}
