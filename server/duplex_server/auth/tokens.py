"""Issues and checks the short-lived tokens that let a browser place calls without an API key.

A signature depends only on the key. So every server that has the key accepts its tokens, until the key is removed.
A token may also carry claims about its calls. They are encrypted, and the signature covers them.
"""

import base64
import hmac
import secrets
import struct
from typing import TYPE_CHECKING, NamedTuple

from duplex_server.auth.keys import ID_BYTES, Key, Keys

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

_PREFIX = "ek_"
_HEAD = struct.Struct(f"<{ID_BYTES}sQ8s")  # the key's id, the expiry time and a nonce; then claims and the signature
_SIGNATURE_BYTES = 32
_PLAIN_CHARACTERS = len(_PREFIX) + (_HEAD.size + _SIGNATURE_BYTES) * 4 // 3
_CIPHER_NONCE = bytes(12)  # each token has a cipher key of its own


class Token(NamedTuple):
    key: Key  # that signed it
    expires_at: int
    claims: bytes = b""


def issue_token(key: Key, expires_at: int, claims: bytes = b"") -> str:
    body = head = _HEAD.pack(key.id, expires_at, secrets.token_bytes(8))
    if claims:
        body += _cipher(key, head).encrypt(_CIPHER_NONCE, claims, None)
    return _PREFIX + base64.urlsafe_b64encode(body + _sign(key, body)).decode().rstrip("=")  # no subprotocol has "="


def check_token(text: str, keys: Keys) -> Token | None:
    """None unless one of the keys signed it."""
    try:
        data = base64.urlsafe_b64decode(text.removeprefix(_PREFIX) + "==")
    except ValueError:
        return None
    body, signature = data[:-_SIGNATURE_BYTES], data[-_SIGNATURE_BYTES:]
    key = keys.with_id(body[:ID_BYTES])
    if not (key and hmac.compare_digest(_sign(key, body), signature)):
        return None
    head, sealed = body[: _HEAD.size], body[_HEAD.size :]
    return Token(key, _HEAD.unpack(head)[1], sealed and _cipher(key, head).decrypt(_CIPHER_NONCE, sealed, None))


def may_have_claims(text: str) -> bool:
    return text.startswith(_PREFIX) and len(text) > _PLAIN_CHARACTERS


def _sign(key: Key, body: bytes) -> bytes:
    return hmac.digest(key.derive("token signature"), body, "sha256")


def _cipher(key: Key, head: bytes) -> "ChaCha20Poly1305":
    from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

    return ChaCha20Poly1305(hmac.digest(key.derive("token claims"), head, "sha256"))
