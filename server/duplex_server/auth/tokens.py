"""Issues and checks the short-lived tokens that let a browser place calls without an API key.

A signature depends only on the key. So every server that has the key accepts its tokens, until the key is removed.
"""

import base64
import hmac
import secrets
import struct
from typing import NamedTuple

from duplex_server.auth.keys import ID_BYTES, Key, Keys

_PREFIX = "ek_"
_BODY = struct.Struct(f"<{ID_BYTES}sQ8s")  # the key's id, the expiry time and a nonce; the signature follows


class Token(NamedTuple):
    key: Key  # that signed it
    expires_at: int


def issue_token(key: Key, expires_at: int) -> str:
    body = _BODY.pack(key.id, expires_at, secrets.token_bytes(8))
    return _PREFIX + base64.urlsafe_b64encode(body + _sign(key, body)).decode()


def check_token(text: str, keys: Keys) -> Token | None:
    """None unless one of the keys signed it."""
    try:
        data = base64.urlsafe_b64decode(text.removeprefix(_PREFIX))
    except ValueError:
        return None
    body, signature = data[: _BODY.size], data[_BODY.size :]
    key = keys.with_id(body[:ID_BYTES])
    return Token(key, _BODY.unpack(body)[1]) if key and hmac.compare_digest(_sign(key, body), signature) else None


def _sign(key: Key, body: bytes) -> bytes:
    return hmac.digest(key.derive("token signature"), body, "sha256")
