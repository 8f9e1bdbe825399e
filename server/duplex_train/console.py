"""Messages and progress, in whole lines on standard error, which also read well in a log."""

import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

from typer import Exit

from duplex_model.errors import StartupError

T = TypeVar("T")

RESUME = "Run the same command to resume."
_PROGRESS_EVERY_S = 10


def say(text: str) -> None:
    """A file's name may hold a terminal's control codes, or not be UTF-8."""
    print("".join(each if each.isprintable() else "?" for each in text), file=sys.stderr, flush=True)


def progress(title: str) -> Callable[[float], None]:
    """The result takes the share that is done. Quick work prints nothing."""
    began = shown = time.monotonic()

    def show(share: float) -> None:
        nonlocal shown
        if (now := time.monotonic()) - shown > _PROGRESS_EVERY_S:
            shown = now
            say(f"  {title}: {share:.0%} after {now - began:.0f} s")

    return show


def with_progress(items: Collection[T], title: str) -> Iterator[T]:
    if items:
        say(f"{title}.")
    show = progress(title)
    for done, item in enumerate(items, 1):
        yield item
        show(done / len(items))


@contextmanager
def explained(if_interrupted: str = "") -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise StartupError(f"{error.name} is not installed.", "In the clone, run: pip install '.[train]'") from None
    except BrokenPipeError:
        raise
    except OSError as error:
        cause = f"{error.filename or 'A file'} cannot be used: {error.strerror or error}."
        raise StartupError(cause, f"Check the path, its permissions and the disk. {if_interrupted}".strip()) from None
    except KeyboardInterrupt:
        say(f"Interrupted. {if_interrupted}")
        raise Exit(130) from None
