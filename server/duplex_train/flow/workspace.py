"""The files that let an interrupted run resume."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np

from duplex_model.errors import BadInputError
from duplex_train.console import say

T = TypeVar("T")


def digest(*parts: object) -> str:
    """Names a file by all that it was made from, so that a run with other settings never reuses it."""
    found = hashlib.sha256()
    for part in parts:
        found.update(hashlib.sha256(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode()).digest())
    return found.hexdigest()[:24]


def earlier(path: Path, read: Callable[[Path], T]) -> T | None:
    """What an earlier run left at `path`, if it is usable."""
    if not path.exists():
        return None
    try:
        return read(path)
    except BadInputError as error:
        say(f"{error} It will be made again.")
        return None
