"""Picks the protocol from the upgrade request, since the clients of both wait for the server's first message."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from duplex_server.errors import Cause, EndOfCallError
from duplex_server.events import WireProtocol
from duplex_server.protocols.openai import protocol as openai
from duplex_server.protocols.openbmb import protocol as openbmb

# OpenAI's URL parameters that ask for another kind of connection, and so are no call settings.
_UNSERVED = {"call_id": "join a call from a second connection", "intent": "open a session that only transcribes"}


class Selection(NamedTuple):
    protocol: WireProtocol
    subprotocol: str | None  # to echo
    resuming: bool = False
    unserved: str | None = None  # a parameter of the URL

    def check_url(self) -> None:
        """Raises `EndOfCallError`."""
        if name := self.unserved:
            raise EndOfCallError(
                Cause.BAD_REQUEST, f"The URL parameter {name} is not supported: this server cannot {_UNSERVED[name]}."
            )
        self.protocol.check_url()


def select_protocol(query: Mapping[str, str], subprotocols: Sequence[str], user_agent: str = "") -> Selection:
    resuming = query.get("resume") in ("1", "true")
    names_openbmb = resuming or "mode" in query or openbmb.SUBPROTOCOL in subprotocols
    unserved = next((name for name in _UNSERVED if name in query), None)
    if not names_openbmb and (unserved or "model" in query or openai.SUBPROTOCOL in subprotocols):
        protocol = openai.OpenAIProtocol(query, user_agent)
        return Selection(protocol, _offered(openai.SUBPROTOCOL, subprotocols), unserved=unserved)
    return Selection(openbmb.OpenBMBProtocol(query), _offered(openbmb.SUBPROTOCOL, subprotocols), resuming, unserved)


def _offered(subprotocol: str, subprotocols: Sequence[str]) -> str | None:
    return subprotocol if subprotocol in subprotocols else None
