"""Picks the protocol from the upgrade request, since the clients of each wait for the server's first message."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import WireProtocol
from duplex_server.protocols.live.protocol import LiveProtocol
from duplex_server.protocols.openai import protocol as openai
from duplex_server.protocols.openbmb import protocol as openbmb
from duplex_server.protocols.telephone.protocol import PROVIDERS

SOCKET_PATHS = (
    "/v1/realtime",
    "/v1/live/sessions",
    "/v1/live/sessions/{call_id}/{action}",
    *(f"/v1/telephony/{name}/streams/{{stream_token}}" for name in PROVIDERS),
)
_AGENTS_SDK = "Agents/"  # OpenAI's, which adds no `model` to a URL that it is given


class Selection(NamedTuple):
    protocol: WireProtocol
    subprotocol: str | None = None  # to echo
    resuming: bool = False
    call_id: str | None = None  # of the call that a sideband attaches to
    refusal: str = ""
    stream_token: str = ""  # of a telephone call, in place of a key

    def check_url(self) -> None:
        """Raises `EndOfCallError`."""
        if self.refusal:
            raise EndOfCallError(Cause.BAD_REQUEST, self.refusal)
        self.protocol.check_url()


def select_protocol(
    query: Mapping[str, str], subprotocols: Sequence[str], user_agent: str = "", live: Mapping[str, str] | None = None
) -> Selection:
    """`live` has the parameters of the path, if that is one of Live's."""
    if live is not None:
        refusal = "" if live.get("action", "attach") == "attach" else "Forks are not supported: start a new session."
        return Selection(
            LiveProtocol(query), _offered(openai.SUBPROTOCOL, subprotocols), False, live.get("call_id"), refusal
        )
    resuming = query.get("resume") in ("1", "true")
    openais_own = next((name for name in ("call_id", "intent") if name in query), None)
    if resuming or "mode" in query or openbmb.SUBPROTOCOL in subprotocols:
        refusal = (
            f"The URL parameter {openais_own} belongs to OpenAI's protocol: leave out mode." if openais_own else ""
        )
    elif openais_own or "model" in query or openai.SUBPROTOCOL in subprotocols or user_agent.startswith(_AGENTS_SDK):
        protocol = openai.OpenAIProtocol(query, user_agent)
        return Selection(protocol, _offered(openai.SUBPROTOCOL, subprotocols), call_id=query.get("call_id"))
    else:
        refusal = ""
    return Selection(
        openbmb.OpenBMBProtocol(query), _offered(openbmb.SUBPROTOCOL, subprotocols), resuming, None, refusal
    )


def _offered(subprotocol: str, subprotocols: Sequence[str]) -> str | None:
    return subprotocol if subprotocol in subprotocols else None
