"""API keys, their owners, and the operator's file of keys."""

import hashlib
import hmac
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

from duplex_model.errors import StartupError
from duplex_server.options.toml_file import read_toml

ID_BYTES = 6
WEAK_CHARACTERS = 16
_LONG_CHARACTERS = 40
_LONG_HEX_DIGITS = 32
_HEX = re.compile(r"[0-9a-fA-F-]+")
_THREADS = 4  # each takes 32 MiB while it stretches a key
_LEAST_DIFFERENT = 8  # characters, which sets apart the likes of "passwordpassword"
_SALT = b"duplex-server key 1"  # fixed, since servers share nothing but the key
_SECRET = re.compile(r"[!-~]{1,200}")
_NAME = re.compile(r"\w[\w .@+-]{0,63}")
_FORMAT_HINT = 'Write each key as [NAME] with the line key = "..." below it, and perhaps max_calls = 4.'


@dataclass(frozen=True)
class Owner:
    """The account that calls and voices belong to. Only a key from a file has a name."""

    name: str = ""
    max_calls: int | None = None


ANYONE = Owner()


@dataclass(frozen=True)
class Key:
    """Making one takes about 0.1 s, unless it is long, so that is done at startup."""

    secret: str = field(repr=False)
    owner: Owner = ANYONE
    read_only: bool = False  # it may use its owner's voices, but neither change them nor reach other callers' calls
    stretched: bytes = field(default=b"", repr=False)  # a field, so that a copy need not compute it again

    def __post_init__(self) -> None:
        object.__setattr__(self, "stretched", self.stretched or _stretch(self.secret))

    @classmethod
    def checked(cls, secret: object, owner: Owner, what: str) -> "Key":
        if not (isinstance(secret, str) and _SECRET.fullmatch(secret.strip())):
            raise StartupError(
                f"{what} must be 1 to 200 ASCII letters, digits and signs, without spaces.",
                "Make one with: openssl rand -hex 24",
            )
        return cls(secret.strip(), owner)

    @property
    def is_weak(self) -> bool:
        """Whether asking the server could find it."""
        return not _is_varied(self.secret, WEAK_CHARACTERS)

    @property
    def id(self) -> bytes:
        return self.derive("id")[:ID_BYTES]

    def derive(self, purpose: str) -> bytes:
        """32 secret bytes for one purpose, the same on every server. Testing a guess against them is slow."""
        return hmac.digest(self.stretched, purpose.encode(), "sha256")


class Keys:
    """The server's keys. They are looked up by their hashes, so the time of a lookup leaks nothing of use."""

    def __init__(self, keys: Sequence[Key]) -> None:
        self._by_digest = {_digest(key.secret): key for key in keys}
        self._by_id = {key.id: key for key in keys}
        if len(self._by_id) < len(keys):
            raise StartupError("Two API keys are the same.", "Give each name a key of its own.")

    def find(self, offered: str) -> Key | None:
        return self._by_digest.get(_digest(offered))

    def with_id(self, key_id: bytes) -> Key | None:
        return self._by_id.get(key_id)


def read_keys(path: Path) -> list[Key]:
    """Raises `StartupError`, whose message never contains a value from the file."""
    tables = read_toml(path, "keys", "--api-keys", _FORMAT_HINT)
    with ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(partial(_key, path), count(1), tables, tables.values()))


def _key(path: Path, number: int, name: str, table: object) -> Key:
    if not (isinstance(table, dict) and _NAME.fullmatch(name)):
        raise StartupError(
            f"Entry {number} of {path} is not a table with a plain name of up to 64 characters.", _FORMAT_HINT
        )
    if "key" not in table or not table.keys() <= {"key", "max_calls"}:
        raise StartupError(
            f"[{name}] in {path} must have `key`, and may have only `max_calls` beside it.", _FORMAT_HINT
        )
    max_calls = table.get("max_calls")
    if max_calls is not None and not (type(max_calls) is int and max_calls >= 1):
        raise StartupError(f"max_calls of [{name}] in {path} must be a whole number, 1 or more.", _FORMAT_HINT)
    return Key.checked(table["key"], Owner(name, max_calls), f"The key of [{name}] in {path}")


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()


def _is_varied(secret: str, least_characters: int) -> bool:
    return len(secret) >= least_characters and len(set(secret)) >= _LEAST_DIFFERENT


def _stretch(secret: str) -> bytes:
    """A long key is beyond guessing as it is, and a file may have thousands."""
    if _is_varied(secret, _LONG_HEX_DIGITS if _HEX.fullmatch(secret) else _LONG_CHARACTERS):
        return hmac.digest(_SALT, secret.encode(), "sha256")
    return hashlib.scrypt(secret.encode(), salt=_SALT, n=2**15, r=8, p=1, maxmem=2**26, dklen=32)
