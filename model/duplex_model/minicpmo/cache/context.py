"""A call's LLM cache and its sliding windows (SPEC 6).

RoPE is relative, so an eviction leaves the remaining units' keys unchanged. It puts a RoPE-shifted copy of the short
prompt right before them. Positions then start at `offset`, not at 0.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from duplex_model.minicpmo.cache.pages import Pages


@dataclass(frozen=True)
class Window:
    high_tokens: int  # a longer cache is cut...
    low_tokens: int  # ...down to this
    max_units: int | None = None
    previous_tokens: int = 0  # how many of the evicted units' words the prompt keeps


class KeptUnit(NamedTuple):
    tokens: int
    words: tuple[int, ...]


@dataclass(frozen=True)
class Eviction:
    units: int
    previous: tuple[int, ...]


@dataclass
class Context:
    prompt: Pages  # at positions from 0, so that shifting never rounds a key twice
    pages: Pages  # what attention sees: the prompt or its shifted copy, then the units
    offset: int = 0
    units: tuple[KeptUnit, ...] = ()
    pending: tuple[int, ...] = ()  # the last unit's closing tokens, which count already and are fed with the next unit
    previous: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.pages) + len(self.pending)

    def due(self, window: Window) -> Eviction | None:
        """The eviction that `window` requires after a unit, if any."""
        count = 0 if window.max_units is None else max(0, len(self.units) - window.max_units)
        length = len(self) - sum(unit.tokens for unit in self.units[:count])
        if length > window.high_tokens:
            while length > window.low_tokens and count < len(self.units):
                length -= self.units[count].tokens
                count += 1
        if count == 0:
            return None
        words = self.previous + tuple(word for unit in self.units[:count] for word in unit.words)
        return Eviction(count, words[max(0, len(words) - window.previous_tokens) :])

    def prompt_position(self, eviction: Eviction) -> int:
        """The position at which the current prompt must start, to end at the first remaining unit."""
        return self.offset + self._evicted_end(eviction) - len(self.prompt)

    def evict(self, eviction: Eviction, shifted_prompt: Pages) -> None:
        """Takes over `shifted_prompt`, the prompt's copy at `prompt_position`."""
        self.offset = self.prompt_position(eviction)
        self.pages.splice(0, self._evicted_end(eviction), shifted_prompt)
        self.units = self.units[eviction.units :]
        self.previous = eviction.previous

    def fork(self) -> "Context":
        return replace(self, prompt=self.prompt.fork(), pages=self.pages.fork())

    def clear(self) -> None:
        self.prompt.clear()
        self.pages.clear()

    def _evicted_end(self, eviction: Eviction) -> int:
        return len(self) - sum(unit.tokens for unit in self.units[eviction.units :])
