"""The address of a STUN or TURN server, as RFC 7064 and RFC 7065 write it."""

import re
from typing import NamedTuple

_URL = re.compile(
    r"(?:(?P<scheme>stun|turns?):(?://)?)?(?P<host>[a-z0-9-]{1,63}(?:\.[a-z0-9-]{1,63})*\.?|\[[0-9a-f:.]+\])"
    r"(?::(?P<port>[0-9]{1,5}))?(?:\?transport=(?P<transport>udp|tcp))?"
)


class IceUrl(NamedTuple):
    scheme: str
    host: str
    port: int
    transport: str

    @classmethod
    def parse(cls, text: str, kind: str) -> "IceUrl":
        """`kind` is stun or turn, and is the scheme if the text has none. Raises `ValueError`."""
        if not (parts := _URL.fullmatch(text.strip().lower())):
            raise ValueError
        scheme = parts["scheme"] or kind
        usual_port, usual_transport = (5349, "tcp") if scheme == "turns" else (3478, "udp")
        port, transport = int(parts["port"] or usual_port), parts["transport"] or usual_transport
        if not (scheme.startswith(kind) and 0 < port < 2**16 and (scheme == "turn" or transport == usual_transport)):
            raise ValueError
        return cls(scheme, parts["host"].strip("[]"), port, transport)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}:{host}:{self.port}" + f"?transport={self.transport}" * (self.scheme != "stun")
