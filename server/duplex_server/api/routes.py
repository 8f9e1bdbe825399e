"""The HTTP API's routes, and the small handlers: models, agents, voices and metrics."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.routing import Route

from duplex_model.engine import EngineInfo, Notice
from duplex_model.speech.clips import MAX_VOICE_SECONDS, VOICE_CUT, is_cut
from duplex_model.speech.media import read_audio
from duplex_server.api import calls, telephony, webrtc
from duplex_server.api.chat import complete
from duplex_server.api.chat_response import warnings_field
from duplex_server.api.client_secrets import create_client_secret
from duplex_server.api.endpoint import BodyBudget, Endpoint, Handler, RequestContext
from duplex_server.api.errors import ApiError
from duplex_server.api.speech import speak
from duplex_server.api.transcriptions import transcribe
from duplex_server.auth.access import Access
from duplex_server.errors import quoted
from duplex_server.media.files import bounds
from duplex_server.media.voices import Voice, check_name
from duplex_server.protocols.wire_json import Json
from duplex_server.session.context import ServerContext
from duplex_server.transports.connections import connection_of
from duplex_server.transports.webrtc import ice_servers

_HOW_TO_ADD = "Send the file itself as the body: curl --data-binary @clip.wav 'URL/v1/voices?name=NAME'"
_READ_ONLY = "The key of a --share link may use the voices, and not add or delete them. That needs DUPLEX_API_KEY."
_NO_CLONING = Notice("no_voice_cloning", "The voice is saved, but this engine speaks only in its own.")
_STARTED = int(time.time())


def api_routes(server: ServerContext, access: Access) -> list[Route]:
    paths: dict[str, dict[str, Callable[[ServerContext, RequestContext], Awaitable[None]]]] = {
        "/v1/chat/completions": {"POST": complete},
        "/v1/audio/speech": {"POST": speak},
        "/v1/audio/transcriptions": {"POST": transcribe},
        "/v1/agents": {"GET": _list_agents},
        "/v1/models": {"GET": _list_models},
        "/v1/models/{name:path}": {"GET": _show_model},
        "/v1/voices": {"GET": _list_voices, "POST": _add_voice},
        "/v1/voices/{name}": {"DELETE": _delete_voice},
        "/v1/realtime/client_secrets": {"POST": partial(create_client_secret, access)},
        "/v1/realtime/calls": {"GET": partial(calls.list_calls, access)},
        "/v1/realtime/calls/{call_id}/transcript": {"GET": partial(calls.show_transcript, access)},
        "/v1/realtime/calls/{call_id}/hangup": {"POST": partial(calls.hang_up, access)},
        "/v1/live/sessions/{call_id}/hangup": {"POST": partial(calls.hang_up, access)},
        "/v1/live/sessions/{call_id}/{action}": {"GET": _refuse_action, "POST": _refuse_action},
        "/v1/realtime/calls/{call_id}/{action}": {"POST": _refuse_action},
        "/metrics": {"GET": _show_metrics},
        "/v1/{rest:path}": {},
    }
    count = partial(server.coordinator.count, "http_requests")
    endpoint = partial(Endpoint, access, budget := BodyBudget(server.front_ends), count)
    without_key: dict[str, Handler] = {  # these take a token or a signature, and check it themselves
        "/v1/realtime/calls": partial(webrtc.answer_realtime, access, server),
        "/v1/live/sessions": partial(webrtc.answer_live, access, server),
        telephony.PATH: partial(telephony.answer_call, server),
    }
    unchecked = partial(Endpoint, None, budget, count)
    return [
        *(Route(path, unchecked({"POST": handler}), methods=["POST"]) for path, handler in without_key.items()),
        Route("/v1/realtime/ice_servers", unchecked({"GET": partial(_list_ice_servers, access, server)})),
        *(
            Route(path, endpoint({method: partial(handler, server) for method, handler in handlers.items()}))
            for path, handlers in paths.items()
        ),
    ]


async def _list_ice_servers(access: Access, server: ServerContext, context: RequestContext) -> None:
    """For whoever may place a call, so a token will do."""
    owner, _ = await access.caller_of(context.request, resuming=False)
    connection_of(context.request.scope).authenticate(owner.name)
    await context.send_json({"ice_servers": ice_servers.for_caller(server.options)}, 200, {"Cache-Control": "no-store"})


async def _show_metrics(server: ServerContext, context: RequestContext) -> None:
    text = await server.coordinator.metrics_text()
    await context.send(text, 200, {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


async def _list_models(server: ServerContext, context: RequestContext) -> None:
    await context.send_json({"object": "list", "data": [_model(await server.coordinator.ready_engine())]})


async def _show_model(server: ServerContext, context: RequestContext) -> None:
    """Every name means the one model, as it does in a chat."""
    await context.send_json(_model(await server.coordinator.ready_engine()))


async def _list_agents(server: ServerContext, context: RequestContext) -> None:
    await context.send_json(
        {"object": "list", "data": [{"id": name, "object": "agent"} for name in server.agents.by_name]}
    )


async def _refuse_action(server: ServerContext, context: RequestContext) -> None:
    action = quoted(context.request.path_params["action"])
    raise ApiError(404, "unknown_url", f"{action} is not supported: there are no forks, stored sessions or SIP calls.")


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
