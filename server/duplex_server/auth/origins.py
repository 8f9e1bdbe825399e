"""Checks the Host and Origin headers, against cross-site requests and DNS rebinding."""

import ipaddress
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from duplex_model.errors import StartupError
from duplex_server.errors import Cause, EndOfCallError

_PORTS = {"http": 80, "https": 443}


class Sites:
    """The allowed host names and origins. `*` allows all."""

    def __init__(self, hosts: Sequence[str], origins: Sequence[str]) -> None:
        self.hosts = [_parse_allowed_host(host) for host in hosts]
        self.origins = [_parse_allowed_origin(origin) for origin in origins]
        own = socket.gethostname().lower()
        self._names = {own, f"{own}.local", *self.hosts}

    def check_host(self, header: str) -> None:
        name = _host_name(header)
        if not (name in self._names or "*" in self.hosts or _is_address(name) or is_loopback(name)):
            raise EndOfCallError(
                Cause.FORBIDDEN, f"This server does not answer to the name {name[:100]!r}. Add it with --allow-host."
            )

    def check_origin(self, header: str | None, host: str) -> None:
        """Only browsers send the header. The server's own pages and loopback pages are always allowed."""
        if header is None or "*" in self.origins or (origin := _origin(header)) in self.origins:
            return
        own = origin and origin in (_origin(f"{scheme}://{host}") for scheme in _PORTS)
        if not (own or (origin and is_loopback(urlsplit(origin).hostname or ""))):
            raise EndOfCallError(
                Cause.FORBIDDEN, f"Pages of {header[:100]!r} may not use this server. Add it with --allow-origin."
            )


def is_loopback(name: str) -> bool:
    if _is_address(name):
        return ipaddress.ip_address(name).is_loopback
    return name == "localhost" or name.endswith(".localhost")


def network_of(address: str) -> str:
    """What one client is likely to have: an IPv4 address, or a block of IPv6."""
    try:
        parsed = ipaddress.IPv6Address(address)
    except ValueError:
        return address[:64]
    return str(parsed.ipv4_mapped or ipaddress.IPv6Network((int(parsed), 64), strict=False))


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _host_name(header: str) -> str:
    try:
        return "" if "@" in header else (urlsplit(f"//{header}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _origin(url: str) -> str:
    """The URL's origin as a browser writes it, or an empty string."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname, parts.port
    except ValueError:
        return ""
    if not (parts.scheme and host):
        return ""
    host = f"[{host}]" if ":" in host else host
    return f"{parts.scheme}://{host}" + ("" if port in (None, _PORTS.get(parts.scheme)) else f":{port}")


def _parse_allowed_host(given: str) -> str:
    name = _host_name(given.rpartition("://")[2])
    if not name or (name != "*" and "*" in name):
        raise StartupError(f"{given!r} is not a host's name.", "Give --allow-host one such as voice.example.com.")
    return name


def _parse_allowed_origin(given: str) -> str:
    if given != "*" and ("*" in given or not _origin(given)):
        raise StartupError(f"{given!r} is not an origin.", "Give --allow-origin one such as https://app.example.com.")
    return _origin(given) or given
