"""The Token2Wav state of one turn, and the rules by which its caches grow and are cut (SPEC 8.3)."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from duplex_model.minicpmo.cache.pages import PagePool, Pages


@dataclass
class VoiceState:
    """A turn starts as a fork of its voice's primed state. Its owner must `clear` it."""

    encoder: Pages  # a page a code
    up_encoder: Pages  # a page a mel frame, oldest first
    estimator: Pages  # a page a mel frame, the newest call first
    carry: Pages  # one page, and a second while a call replaces it
    # The encoder's cache, as positions in `encoder`. With a voice under two seconds, the cut names some pages
    # twice, which a list of pages cannot. Replaced and never written to, so forks may share the array.
    encoder_order: NDArray[np.intp] = field(default_factory=lambda: np.empty(0, np.intp))
    prompt_frames: int = 0  # zero until primed
    has_spoken: bool = False

    @classmethod
    def empty(cls, pools: Mapping[str, PagePool]) -> "VoiceState":
        return cls(pools["encoder"].new(), pools["up_encoder"].new(), pools["estimator"].new(), pools["carry"].new())

    @property
    def pages(self) -> dict[str, Pages]:
        """By the name of their pool."""
        return {
            "encoder": self.encoder,
            "up_encoder": self.up_encoder,
            "estimator": self.estimator,
            "carry": self.carry,
        }

    def fork(self) -> "VoiceState":
        forks = self.encoder.fork(), self.up_encoder.fork(), self.estimator.fork(), self.carry.fork()
        return VoiceState(*forks, self.encoder_order, self.prompt_frames, self.has_spoken)

    def clear(self) -> None:
        for pages in self.pages.values():
            pages.clear()
        self.encoder_order = self.encoder_order[:0]
        self.prompt_frames, self.has_spoken = 0, False

    def grow(self, codes: int, frames: int) -> None:
        """Adds the pages that one call writes."""
        self.encoder_order = np.concatenate([self.encoder_order, len(self.encoder) + np.arange(codes)])
        self.encoder.grow(codes)
        self.up_encoder.grow(frames)
        self.estimator.splice(0, 0, self.estimator.pool.new(frames))
        self.carry.grow(1)

    def cut(self, tail_frames: int) -> bool:
        """Trims the caches to a prompt's length from the front and a tail. Returns whether anything was dropped."""
        self.carry.splice(0, len(self.carry) - 1)
        head, frames = self.prompt_frames, len(self.estimator)
        if frames <= head + tail_frames:
            return False
        self.estimator.splice(head, frames - tail_frames)
        self.up_encoder.splice(head, frames - tail_frames)

        self.encoder_order, gaps = _cut_encoder(self.encoder_order.tobytes(), len(self.encoder), head, tail_frames)
        for gap in gaps:
            self.encoder.splice(*gap)
        return True


@lru_cache(maxsize=1024)  # every turn in a voice soon has the same order
def _cut_encoder(order: bytes, pages: int, head: int, tail: int) -> tuple[NDArray[np.intp], list[tuple[int, int]]]:
    """The new order, and the spans of pages to drop, last first.

    The reference writes this cache twice in a row, cuts that like the others, and keeps half.
    """
    twice = np.frombuffer(2 * order, np.intp)
    kept, after = np.unique(np.concatenate([twice[:head], twice[-tail:]])[: (head + tail) // 2], return_inverse=True)
    gaps = [(last + 1, first) for last, first in pairwise([-1, *kept.tolist(), pages]) if first > last + 1]
    return after, gaps[::-1]
