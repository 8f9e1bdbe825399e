"""The sound of a caller's turn, and its words."""

import asyncio
from collections import deque

import numpy as np

from duplex_model.cascade.parts import Parts
from duplex_model.engine import Samples
from duplex_model.speech.turns import LONG_FRAMES, LONGEST_FRAMES

_MAX_PIECES = 32


class Utterance:
    """A long turn is recognised piece by piece while the caller goes on, so only its end is left to wait for."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._frames: list[Samples] = []
        self._pieces: deque[asyncio.Future[str]] = deque()
        self._tentative: asyncio.Future[str] | None = None  # of `_frames`, at the latest pause

    def add(self, frame: Samples) -> None:
        self._frames.append(frame)
        if len(self._frames) >= LONGEST_FRAMES:
            self._end_piece(self._recognise())

    def resume(self) -> None:
        """The caller speaks. A short piece will be recognised again with what follows, which is more accurate."""
        if self._tentative and len(self._frames) >= LONG_FRAMES:
            self._end_piece(self._tentative)
        elif self._tentative:
            self._tentative.cancel()
        self._tentative = None

    def add_text(self, text: str) -> None:
        if self._frames:
            self._end_piece(self._tentative or self._recognise())
        typed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        typed.set_result(text)
        self._end_piece(typed)

    def words(self) -> "asyncio.Future[list[str]]":
        """The pieces up to now. Cancelling this leaves their recognition running."""
        if self._frames and not self._tentative:
            self._tentative = self._recognise()
        pieces = [*self._pieces, *filter(None, [self._tentative])]
        words = asyncio.gather(*map(asyncio.shield, pieces))
        words.add_done_callback(lambda done: done.cancelled() or done.exception())  # a dropped draft never awaits it
        return words

    def clear(self) -> None:
        for piece in [*self._pieces, *filter(None, [self._tentative])]:
            piece.cancel()
        self._frames, self._pieces, self._tentative = [], deque(), None

    def _recognise(self) -> "asyncio.Future[str]":
        return asyncio.ensure_future(self._parts.run(self._parts.transcribe, np.concatenate(self._frames)))

    def _end_piece(self, piece: "asyncio.Future[str]") -> None:
        self._pieces.append(piece)
        self._frames, self._tentative = [], None
        if len(self._pieces) > _MAX_PIECES:
            self._pieces.popleft().cancel()
