"""Everything that a duplex call remembers from one unit to the next."""

from dataclasses import dataclass, replace

from duplex_model.engine import Usage
from duplex_model.minicpmo.cache.context import Context
from duplex_model.minicpmo.hearing import Hearing
from duplex_model.minicpmo.speaking import Speaking


@dataclass
class CallState:
    """Its fields are immutable values or lists of pages, so a fork copies no tensor.

    There is no random state: a unit's random stream is seeded by the call's seed and the unit's number.
    """

    context: Context
    hearing: Hearing
    speaking: Speaking | None = None
    prefix: tuple[int, ...] = ()  # the prompt's tokens before any evicted words
    units: int = 0
    history: tuple[int, ...] = ()  # for the repetition penalty
    turn_open: bool = False
    turn_tokens: int = 0
    unfinished: bytes = b""  # the start of a character whose rest comes in the next unit (B8)
    usage: Usage = Usage()
    log: tuple[str, ...] = ()  # as text, which the garbage collector need not walk

    def fork(self) -> "CallState":
        speaking = self.speaking.fork() if self.speaking else None
        return replace(self, context=self.context.fork(), hearing=self.hearing.fork(), speaking=speaking)

    def clear(self) -> None:
        self.context.clear()
        self.hearing.pages.clear()
        if self.speaking:
            self.speaking.clear()
