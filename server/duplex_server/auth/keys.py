"""API keys, their owners, and the operator's file of keys."""

import codecs
import hashlib
import hmac
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from duplex_model.errors import StartupError

_SECRET = re.compile(r"[!-~]{1,200}")
_NAME = re.compile(r"\w[\w .@+-]{0,63}")
_FILE_BYTES = 2**20
_FORMAT_HINT = 'Write each key as [NAME] with the line key = "..." below it, and perhaps max_calls = 4.'


@dataclass(frozen=True)
class Owner:
    """The account that calls and voices belong to. Only a key from a file has a name."""

    name: str = ""
    max_calls: int | None = None


ANYONE = Owner()


@dataclass(frozen=True)
class Key:
    secret: str = field(repr=False)
    owner: Owner = ANYONE

    @classmethod
    def checked(cls, secret: object, owner: Owner, what: str) -> "Key":
        if not (isinstance(secret, str) and _SECRET.fullmatch(secret.strip())):
            raise StartupError(
                f"{what} must be 1 to 200 ASCII letters, digits and signs, without spaces.",
                "Make one with: openssl rand -hex 24",
            )
        return cls(secret.strip(), owner)


class Keys:
    """The server's keys. A lookup takes constant time, so it leaks nothing about them."""

    def __init__(self, keys: Sequence[Key]) -> None:
        self._keys = [(_digest(key.secret), key) for key in keys]
        if len({digest for digest, _ in self._keys}) < len(keys):
            raise StartupError("Two API keys are the same.", "Give each name a key of its own.")

    def __iter__(self) -> Iterator[Key]:
        return (key for _, key in self._keys)

    def find(self, offered: str) -> Key | None:
        wanted = _digest(offered)
        found = [key for digest, key in self._keys if hmac.compare_digest(digest, wanted)]
        return found[0] if found else None


def read_keys(path: Path) -> list[Key]:
    """Raises `StartupError`, whose message never contains a value from the file."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_FILE_BYTES + 1)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StartupError(f"Cannot read the keys in {path}: {cause}.", "Correct --api-keys.") from None
    if len(data) > _FILE_BYTES:
        raise StartupError(f"{path} is over the limit of {_FILE_BYTES} bytes.", "Correct --api-keys.")
    try:
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
        tables = tomllib.loads("\n".join(text.splitlines()))
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"\(at (line \d+|end of document)", str(error))
        raise StartupError(f"{path} is not valid TOML{f' at {place[1]}' if place else ''}.", _FORMAT_HINT) from None
    if not tables:
        raise StartupError(f"{path} has no keys.", _FORMAT_HINT)
    return [_key(path, number, *entry) for number, entry in enumerate(tables.items(), 1)]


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
