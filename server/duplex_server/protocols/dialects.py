"""Tells from the upgrade request which protocol a client speaks. The clients of both wait for the server."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from duplex_server.events import Adapter
from duplex_server.protocols.openbmb.adapter import SUBPROTOCOL, OpenBMBAdapter


class Dialect(NamedTuple):
    adapter: Adapter
    subprotocol: str | None  # to echo
    resuming: bool = False


def dialect_of(query: Mapping[str, str], subprotocols: Sequence[str]) -> Dialect:
    resuming = query.get("resume") in ("1", "true")
    return Dialect(OpenBMBAdapter(query), SUBPROTOCOL if SUBPROTOCOL in subprotocols else None, resuming)
