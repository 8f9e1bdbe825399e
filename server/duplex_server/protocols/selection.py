"""Picks the protocol from the upgrade request, since the clients of both wait for the server's first message."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from duplex_server.events import WireProtocol
from duplex_server.protocols.openai import protocol as openai
from duplex_server.protocols.openbmb import protocol as openbmb


class Selection(NamedTuple):
    protocol: WireProtocol
    subprotocol: str | None  # to echo
    resuming: bool = False


def select_protocol(query: Mapping[str, str], subprotocols: Sequence[str], user_agent: str = "") -> Selection:
    resuming = query.get("resume") in ("1", "true")
    names_openbmb = resuming or "mode" in query or openbmb.SUBPROTOCOL in subprotocols
    if not names_openbmb and ("model" in query or openai.SUBPROTOCOL in subprotocols):
        return Selection(openai.OpenAIProtocol(query, user_agent), _offered(openai.SUBPROTOCOL, subprotocols))
    return Selection(openbmb.OpenBMBProtocol(query), _offered(openbmb.SUBPROTOCOL, subprotocols), resuming)


def _offered(subprotocol: str, subprotocols: Sequence[str]) -> str | None:
    return subprotocol if subprotocol in subprotocols else None
