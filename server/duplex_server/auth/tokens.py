"""Issues and checks the short-lived tokens that let a browser place calls without an API key.

A token is signed with the key itself. So every server that has the key accepts it, and removing the key revokes it.
"""

import base64
import hmac
import secrets
import struct
from collections.abc import Iterable
from typing import NamedTuple

from duplex_server.auth.keys import Key

_PREFIX = "ek_"
_BODY = struct.Struct("<Q8s")  # the expiry time and a nonce; the signature follows


class Token(NamedTuple):
    key: Key  # that signed it
    expires_at: int


def issue_token(key: Key, expires_at: int) -> str:
    body = _BODY.pack(expires_at, secrets.token_bytes(8))
    return _PREFIX + base64.urlsafe_b64encode(body + _sign(key, body)).decode()


def check_token(text: str, keys: Iterable[Key]) -> Token | None:
    """None unless one of the keys signed it. Every key is tried, so the time does not show which."""
    try:
        data = base64.urlsafe_b64decode(text.removeprefix(_PREFIX))
    except ValueError:
        return None
    body, signature = data[: _BODY.size], data[_BODY.size :]
    signers = [key for key in keys if hmac.compare_digest(_sign(key, body), signature)]
    return Token(signers[0], _BODY.unpack(body)[0]) if signers else None


def _sign(key: Key, body: bytes) -> bytes:
    return hmac.digest(key.secret.encode(), body, "sha256")
