"""What every phase shares: progress on standard error, and files that let an interrupted run resume."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from duplex_model.errors import BadInputError

T = TypeVar("T")

_CONSOLE = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


def say(message: str) -> None:
    _CONSOLE.print(message)


def progress(items: Iterable[T], title: str) -> Iterator[T]:
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(*columns, console=_CONSOLE) as bar:
        yield from bar.track(list(items), description=title)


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
