"""Where a server is, and whether it is ready."""

import ipaddress
import re
from collections.abc import Container
from dataclasses import dataclass, field
from http import HTTPStatus
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import parse_qsl, urlencode, urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import orjson

from duplex_bench.errors import BenchError

DEFAULT_BUFFER_MS = 250  # for a server that names none
_SECURE = {"http": False, "ws": False, "https": True, "wss": True}
_KEY = re.compile(r"[!-~]+")
_READY_TIMEOUT_S = 10


@dataclass(frozen=True)
class Address:
    secure: bool
    root: str  # host, port and any path prefix
    query: str
    loopback: bool  # reached directly, whatever the proxy settings say
    key: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str, key: str | None = None) -> "Address":
        """Takes a server's root, its `/v1` or its `/v1/realtime`."""
        problem = BenchError(f"'{url}' is not a server's address. Give one like http://127.0.0.1:8000.")
        try:
            parts = urlsplit(url)
            if parts.scheme not in _SECURE or not parts.hostname or parts.port == 0:
                raise problem
        except ValueError:
            raise problem from None
        if parts.username is not None:
            raise BenchError("The address may not hold a user name or a password.")
        if (key := (key or "").strip() or None) and not _KEY.fullmatch(key):
            raise BenchError("A key has only ASCII letters, digits and signs, without spaces.")
        prefix = parts.path.rstrip("/").removesuffix("/v1/realtime").removesuffix("/v1")
        return cls(_SECURE[parts.scheme], parts.netloc + prefix, parts.query, _is_loopback(parts.hostname), key)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.key}"} if self.key else {}

    @property
    def http_url(self) -> str:
        return f"{'https' if self.secure else 'http'}://{self.root}"

    def realtime_url(self, video: bool, half_duplex: bool = False) -> str:
        mode = "half_duplex" if half_duplex else "video" if video else "audio"
        query = dict(parse_qsl(self.query)) | {"mode": mode}
        return self.socket_url(f"/v1/realtime?{urlencode(query)}")

    def socket_url(self, path: str) -> str:
        return f"{'wss' if self.secure else 'ws'}://{self.root}{path}"


@dataclass(frozen=True)
class ServerStatus:
    url: str
    engine: dict[str, Any]
    other_calls: int  # that it held before the run
    playback_buffer_ms: int = DEFAULT_BUFFER_MS
    vitals: dict[str, float] = field(default_factory=dict)

    @property
    def scripted(self) -> bool:
        return bool(self.engine.get("scripted"))

    @property
    def is_cpu_engine(self) -> bool:
        """Its replies come beside the units, so their lag says little."""
        return self.engine.get("name") == "cascade"

    @property
    def free_slots(self) -> int:
        return int(self.engine.get("max_calls", 0)) - self.other_calls

    @property
    def answers_aloud(self) -> bool:
        """Whether it has speech, and speaks because of what it hears."""
        return bool(self.engine.get("speech")) and not self.scripted


def _get(address: Address, url: str) -> bytes:
    opener = build_opener(ProxyHandler({} if address.loopback else None))
    request = Request(url)
    for name, value in address.headers.items():
        request.add_unredirected_header(name, value)
    try:
        with opener.open(request, timeout=_READY_TIMEOUT_S) as response:
            return bytes(response.read())
    except HTTPError as error:
        error.close()
        if error.code == HTTPStatus.SERVICE_UNAVAILABLE:
            raise BenchError(f"The server at {address.http_url} is not ready. Wait and try again.") from error
        raise BenchError(f"{url} answered HTTP {error.code}. Is that a duplex-server?") from error
    except (OSError, HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise BenchError(f"No server answers at {address.http_url}: {reason}.") from error


def ask_metrics(address: Address, names: Container[str]) -> dict[str, float]:
    """The samples of `/metrics` that `names` has, with or without their labels."""
    lines = _get(address, f"{address.http_url}/metrics").decode(errors="replace").splitlines()
    samples = (line.rpartition(" ") for line in lines)
    return {key: float(value) for key, _, value in samples if key in names or key.partition("{")[0] in names}


def ask_status(address: Address) -> ServerStatus:
    url = f"{address.http_url}/readyz"
    try:
        status = orjson.loads(_get(address, url))
        engine = dict(status["engine"])
        if "calls" not in status and "needs_key" in status:
            raise BenchError(f"The server at {address.http_url} {_why_denied(address, status['needs_key'])}")
        buffer_ms = int(engine.get("playback_buffer_ms", DEFAULT_BUFFER_MS))
        vitals = {name: float(value) for name, value in dict(status.get("vitals", {})).items()}
        return ServerStatus(address.http_url, engine, int(status["calls"]), buffer_ms, vitals)
    except (ValueError, KeyError, TypeError) as error:
        raise BenchError(f"{url} does not describe an engine. Is that a duplex-server?") from error


def _why_denied(address: Address, needs_key: bool) -> str:
    if not needs_key:
        return "does not take requests by that name or through a proxy. See its --allow-host and --no-auth."
    problem = "refused the key, or that name for it" if address.key else "needs a key"
    return f"{problem}. Set DUPLEX_API_KEY, or pass --key."


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
