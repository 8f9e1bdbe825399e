"""Tokenises callers' text for either engine, without holding up the event loop."""

import asyncio
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from duplex_model.errors import BadInputError
from duplex_model.fairness import FairExecutor

if TYPE_CHECKING:
    from tokenizers import Tokenizer

BYTES_PER_TOKEN = 16  # at most; four times what English has
_QUICK_CHARACTERS = 256  # a fraction of a millisecond, in any script
_REMEMBERED_COUNTS = 8192
_THREAD = FairExecutor("tokenizer")

T = TypeVar("T")


async def tokenise(work: Callable[[], T], characters: float = math.inf) -> T:
    """Runs `work`, which tokenises about that many characters."""
    return work() if characters <= _QUICK_CHARACTERS else await asyncio.wrap_future(_THREAD.submit(work))


def token_ids(tokenizer: "Tokenizer", text: str) -> list[int]:
    if len(text) <= _QUICK_CHARACTERS:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)
    return list(tokenizer.encode_batch([text], add_special_tokens=False)[0].ids)  # only this one releases the GIL


def may_fit(text: str, tokens: int) -> bool:
    """False for a text that is too long in any case, and slow to count. The cost is in its bytes."""
    most = tokens * BYTES_PER_TOKEN
    return len(text) <= most and len(text.encode(errors="surrogatepass")) <= most


def too_long(what: str, limit: int) -> BadInputError:
    return BadInputError(f"{what} is too long: the limit is {limit} tokens.")


class RememberedCounts(Generic[T]):
    """A history is counted again for every request. Only the texts' hashes are kept, so no words outlive a call."""

    def __init__(self, count: Callable[[str], T]) -> None:
        self._count = count
        self._counts: dict[int, T] = {}

    def __call__(self, text: str) -> T:
        if (count := self._counts.get(hash(text))) is None:
            if len(self._counts) >= _REMEMBERED_COUNTS:
                self._counts = {}
            count = self._counts[hash(text)] = self._count(text)
        return count
