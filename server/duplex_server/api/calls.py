"""The routes by which a backend reaches its key's calls."""

from duplex_server.api.endpoint import RequestContext
from duplex_server.auth.access import Access
from duplex_server.protocols.wire_json import Json
from duplex_server.session.context import ServerContext

_HEADERS = {"Content-Type": "application/json", "Cache-Control": "no-store"}


async def list_calls(access: Access, server: ServerContext, context: RequestContext) -> None:
    access.check_backend(context.key)
    await send_calls(context, await server.coordinator.live_calls(context.owner.name))


async def send_calls(context: RequestContext, calls: list[Json]) -> None:
    oldest_first = sorted(calls, key=lambda call: (call["created_at"], call["id"]))
    await context.send_json({"object": "list", "data": oldest_first}, 200, _HEADERS)


async def show_transcript(access: Access, server: ServerContext, context: RequestContext) -> None:
    access.check_backend(context.key)
    transcript = await server.coordinator.transcript(context.owner.name, context.request.path_params["call_id"])
    await context.send(transcript, 200, _HEADERS)


async def hang_up(access: Access, server: ServerContext, context: RequestContext) -> None:
    access.check_backend(context.key)
    await server.coordinator.hang_up(context.owner.name, call_id := context.request.path_params["call_id"])
    await context.send_json({"id": call_id, "object": "call", "status": "ended"})
