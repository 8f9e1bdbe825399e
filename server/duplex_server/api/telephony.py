"""Answers a telephone provider's signed request for an incoming call, with a stream's address or as busy."""

import logging
import re
from collections.abc import Iterator
from urllib.parse import parse_qsl

from starlette.requests import Request

from duplex_server import limits
from duplex_server.api.endpoint import RequestContext
from duplex_server.api.errors import ApiError, invalid
from duplex_server.errors import quoted
from duplex_server.protocols.openai.session import claims_of
from duplex_server.protocols.telephone.protocol import PROVIDERS
from duplex_server.session.context import ServerContext
from duplex_server.telemetry import logs

log = logging.getLogger(__name__)

PATH = "/v1/telephony/{provider}/{agent}"
_FORM_BYTES = 2**14
_WRONG_SIGNATURE = "The signature is wrong. Check the auth token, and that any proxy keeps the Host header."
_refusals = logs.OccasionalWarning(log, f"A telephone call was refused. {_WRONG_SIGNATURE}")


async def answer_call(server: ServerContext, context: RequestContext) -> None:
    request = context.request
    if not (provider := PROVIDERS.get(name := request.path_params["provider"])):
        raise ApiError(404, "unknown_url", f"There is no provider {quoted(name)}, only {', '.join(PROVIDERS)}.")
    if not (secret := (getattr(server.options, provider.SECRET_OPTION) or "").strip()):
        raise ApiError(
            403, "forbidden", f"This server takes no such calls. Set DUPLEX_{provider.SECRET_OPTION.upper()}."
        )
    form = parse_qsl((await context.read_body(_FORM_BYTES)).decode(errors="replace"), keep_blank_values=True)
    path = request.scope["raw_path"].decode("latin-1") + f"?{request.url.query}" * bool(request.url.query)
    signed = (real for root, real in _roots(request) if provider.is_signed(secret, root + path, request.headers, form))
    if not (root := next(signed, None)):
        _refusals.note(provider=name)
        raise ApiError(403, "forbidden", _WRONG_SIGNATURE)
    agent, call = server.agents.checked(request.path_params["agent"]), provider.incoming_call(dict(form))
    if not call.id:
        raise invalid("body", "has no call's id.")
    facts = {"provider": name, "provider_call_id": call.id, "from": call.caller, "to": call.dialled}
    metadata = {key: value[: limits.NAME_CHARACTERS] for key, value in facts.items()}
    claims = claims_of({}, agent, metadata, lock=True)
    if token := await server.coordinator.issue_stream_token(f"{name} {metadata['provider_call_id']}", claims):
        answer = provider.answer(f"{root.replace('http', 'ws', 1)}/v1/telephony/{name}/streams/{token}")
    else:
        answer = provider.BUSY
        server.coordinator.count("calls_ended", "full")
    await context.send(answer.encode(), 200, {"Content-Type": provider.ANSWER_TYPE, "Cache-Control": "no-store"})


def _roots(request: Request) -> Iterator[tuple[str, str]]:
    """What the provider may have signed as this server's address, each with the address itself.

    The headers need no trust, since the signature covers the result. Twilio signs with or without the port.
    """
    host = request.headers.get("x-forwarded-host") or request.headers.get("host", "")
    prefix, bare = request.headers.get("x-forwarded-prefix", "").rstrip("/"), re.sub(r":\d+$", "", host)
    for scheme, port in (("https", 443), ("http", 80)):
        for signed in (host, f"{bare}:{port}" if bare == host else bare):
            yield f"{scheme}://{signed}{prefix}", f"{scheme}://{host}{prefix}"
