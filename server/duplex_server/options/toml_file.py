"""Reads a TOML file that an operator has typed."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any

from duplex_model.errors import StartupError

_FILE_BYTES = 2**20
_LOOK_ALIKES = {"\u201c\u201d\u2018\u2019": "curly quotes, which must be straight", "\u00a0": "a no-break space"}


def read_toml(path: Path, what: str, flag: str, format_hint: str) -> dict[str, Any]:
    """Raises `StartupError`, whose message never quotes the file."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_FILE_BYTES + 1)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StartupError(f"Cannot read the {what} in {path}: {cause}.", f"Correct {flag}.") from None
    if len(data) > _FILE_BYTES:
        raise StartupError(f"{path} is over the limit of {_FILE_BYTES} bytes.", f"Correct {flag}.")
    try:
        text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    if "\0" in text:
        raise StartupError(f"{path} is not UTF-8 text.", "Save it as UTF-8.")
    lines = re.split(r"\r*\n|\r", text)
    try:
        tables = tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        raise StartupError(f"{path} is not valid TOML{_fault(str(error), lines)}.", format_hint) from None
    if not tables:
        raise StartupError(f"{path} has no {what}.", format_hint)
    return tables


def _fault(message: str, lines: list[str]) -> str:
    if not (found := re.search(r"\(at line (\d+), column (\d+)\)$", message)):
        return " at end of document"
    character = lines[int(found[1]) - 1][int(found[2]) - 1 :][:1] or "\n"
    named = next((f": it has {name}" for signs, name in _LOOK_ALIKES.items() if character in signs), "")
    if message.startswith(("Cannot overwrite", "Cannot declare")):
        named = ": that name was given before"
    elif message.startswith("Unescaped"):
        named = ": write a backslash as two"
    elif message.startswith("Invalid value") and not named:
        named = ": text needs quotes, and true and false are in lower case"
    elif message.startswith("Expected ']") and not named:
        named = ": a heading has no spaces, and ends with its brackets"
    elif character == ",":
        named = ": it has a comma where none belongs. A decimal has a point"
    return f" at line {found[1]}{named}"
