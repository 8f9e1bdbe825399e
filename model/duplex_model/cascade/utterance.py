"""One spoken turn's audio, which is recognised in pieces while the caller is still speaking."""

import asyncio
from collections.abc import Callable

import numpy as np

from duplex_model.cascade.models import Parts
from duplex_model.engine import Recognised, Samples
from duplex_model.speech.turns import FRAME_MS, LONG_FRAMES, LONGEST_FRAMES, quietest_end

_FRAME_S = FRAME_MS / 1000
_AHEAD_S = 12.0  # a client may send a recorded question at once
_SHARED_FRAMES = 10_000 // FRAME_MS  # the longest piece while another call may need the model thread


class CallRecogniser:
    """Recognises one call's speech, and keeps track of whether it comes faster than anyone could speak it."""

    def __init__(self, parts: Parts, language: str | None, is_alone: Callable[[], bool]) -> None:
        self._parts, self._language, self._clock = parts, language, asyncio.get_running_loop().time
        self._spoken_until, self._is_alone = self._clock(), is_alone

    @property
    def longest_frames(self) -> int:
        """Speech without a pause is cut there, perhaps inside a word."""
        return LONGEST_FRAMES if self._is_alone() else _SHARED_FRAMES

    def on_frame(self) -> None:
        self._spoken_until = max(self._spoken_until, self._clock() - 2 * LONGEST_FRAMES * _FRAME_S) + _FRAME_S

    def start(self, frames: list[Samples]) -> "asyncio.Future[Recognised]":
        real_time = self._spoken_until < self._clock() + _AHEAD_S
        return asyncio.ensure_future(self._parts.recognise(np.concatenate(frames), self._language, real_time=real_time))


class Utterance:
    def __init__(self, recogniser: CallRecogniser) -> None:
        self._recogniser = recogniser
        self._frames: list[Samples] = []
        self._pieces: list[asyncio.Future[Recognised]] = []
        self._tentative: asyncio.Future[Recognised] | None = None  # of `_frames`, at the latest pause

    @property
    def has_audio(self) -> bool:
        return bool(self._frames or self._pieces)

    def add(self, frame: Samples) -> None:
        self._recogniser.on_frame()
        self._frames.append(frame)
        while len(self._frames) >= (longest := self._recogniser.longest_frames):
            end = quietest_end(self._frames[:longest])
            self._frames, rest = self._frames[:end], self._frames[end:]
            self._end_piece(self._recognise())
            self._frames = rest

    def speech_started(self) -> None:
        """The caller speaks again. A short piece is recognised again with what follows, which is more accurate."""
        if len(self._frames) >= LONG_FRAMES:
            self._end_piece(self._tentative or self._recognise())
        self.speech_fades(False)

    def speech_fades(self, fades: bool) -> None:
        """A reply waits for recognition, and the silence that confirms a pause adds nothing to the words."""
        if self._tentative:
            self._tentative.cancel()
        self._tentative = self._recognise() if fades and 0 < len(self._frames) < LONG_FRAMES else None

    async def words(self) -> str:
        return (await self.recognised()).text

    async def recognised(self) -> Recognised:
        """Recognition goes on if this is cancelled."""
        if self._frames and not self._tentative:
            self._tentative = self._recognise()
        if unfinished := [piece for piece in self._all() if not piece.done()]:
            await asyncio.wait(unfinished)
        try:
            return Recognised.joined(list(map(asyncio.Future.result, self._all())))
        except Exception:
            unfinished.clear()  # a failed future must not stay in its own error's traceback
            self.clear()
            raise

    async def wait_for_backlog(self) -> None:
        if len(self._pieces) > 1 and not self._pieces[-2].done():
            await asyncio.wait([self._pieces[-2]])

    def clear(self) -> None:
        for piece in self._all():
            piece.cancel()
        self._frames, self._pieces, self._tentative = [], [], None

    def _all(self) -> "list[asyncio.Future[Recognised]]":
        return [*self._pieces, *filter(None, [self._tentative])]

    def _recognise(self) -> "asyncio.Future[Recognised]":
        return self._recogniser.start(self._frames)

    def _end_piece(self, piece: "asyncio.Future[Recognised]") -> None:
        self._pieces.append(piece)
        self._frames, self._tentative = [], None
