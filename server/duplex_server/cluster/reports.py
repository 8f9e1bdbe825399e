"""What passes between the gateway and its replicas, apart from the calls themselves."""

import base64
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, urlsplit

from pydantic import BaseModel

from duplex_model.engine import EngineInfo
from duplex_model.errors import StartupError
from duplex_server.auth.keys import ANYONE, Key, Owner
from duplex_server.engine.client import EngineFactory
from duplex_server.engine.selection import EngineChoice
from duplex_server.options import ServerOptions

KEY_VARIABLE = "DUPLEX_CLUSTER_KEY"
REPORTS_PATH = "/v1/reports"  # its number is the version of `Report` and of these headers
END_CALLS = "end"  # the gateway's only order, for replicas that stop with it
OWNER_HEADER = "x-duplex-owner"
CLAIMS_HEADER = "x-duplex-claims"  # of the caller's token, in base64
TICKET_HEADER = "x-duplex-ticket"  # the gateway's name for a slot that it has given out


class Report(BaseModel):
    """A replica sends one each second, and at once when a call begins or ends."""

    name: str
    address: str  # HOST:PORT of its own server
    engine: EngineInfo | None = None  # while it admits calls
    limit: int | None = None  # the calls that its load allows, if that is known
    overloaded: bool = False
    calls: dict[str, str] = {}  # each ticket's call id
    ended: list[str] = []  # tickets, since the last report
    failure: tuple[str, str] | None = None  # why it cannot start, and the fix


@dataclass(frozen=True)
class ReplicaConfig:
    """All that a replica needs to start. It survives pickling."""

    gateway: str  # HOST:PORT for reports
    options: ServerOptions
    choice: EngineChoice
    factory_of: Callable[[EngineChoice], EngineFactory]
    drain_file: Path | None = None  # the replica drains once this exists


def cluster_key() -> str:
    """Raises `StartupError`."""
    if not (key := os.environ.get(KEY_VARIABLE)):
        raise StartupError(
            f"{KEY_VARIABLE} is not set.", "Give the gateway and every Ray node the same one: openssl rand -hex 24"
        )
    return Key.checked(key, ANYONE, KEY_VARIABLE).secret


def gateway_headers(key: str, owner: Owner = ANYONE, ticket: str = "", claims: bytes = b"") -> dict[str, str]:
    caller = {OWNER_HEADER: quote(owner.name), CLAIMS_HEADER: base64.b64encode(claims).decode()}
    return {"Authorization": f"Bearer {key}", TICKET_HEADER: ticket, **caller}


def split_address(address: str) -> tuple[str, int]:
    """Raises `StartupError`."""
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port is not None and parts.netloc == address:
            return parts.hostname, parts.port
    raise StartupError(f"{address!r} is not an address with a port.", "Write it as HOST:PORT, such as 10.0.0.5:8001.")


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
