"""Tells from the upgrade request which protocol a client speaks. The clients of both wait for the server."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from duplex_server.events import Adapter
from duplex_server.protocols.openai import adapter as openai
from duplex_server.protocols.openbmb import adapter as openbmb


class Dialect(NamedTuple):
    adapter: Adapter
    subprotocol: str | None  # to echo
    resuming: bool = False


def dialect_of(query: Mapping[str, str], subprotocols: Sequence[str]) -> Dialect:
    resuming = query.get("resume") in ("1", "true")
    names_openbmb = resuming or "mode" in query or openbmb.SUBPROTOCOL in subprotocols
    if not names_openbmb and ("model" in query or openai.SUBPROTOCOL in subprotocols):
        return Dialect(openai.OpenAIAdapter(query), _offered(openai.SUBPROTOCOL, subprotocols))
    return Dialect(openbmb.OpenBMBAdapter(query), _offered(openbmb.SUBPROTOCOL, subprotocols), resuming)


def _offered(subprotocol: str, subprotocols: Sequence[str]) -> str | None:
    return subprotocol if subprotocol in subprotocols else None
