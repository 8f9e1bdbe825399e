"""Keeps the speech that has no transcript yet, so that a caller who speaks and hangs up is still transcribed."""

from collections import deque

import numpy as np

from duplex_model.engine import INPUT_RATE, Audio, Samples, Transcript
from duplex_server.events import Event, Request
from duplex_server.turn_taking.tracker import TurnTracker

_LEAD_S = 0.3  # before the detected start
_WHILE_QUIET_S = 2
_MOST_S = 28  # the recogniser takes this at once


class LastWords:
    """An `Observer`."""

    def __init__(self, tracker: TurnTracker) -> None:
        self._tracker, self._latest_start_s = tracker, tracker.latest_turn_s
        self._audio: deque[Samples] = deque()
        self._first = self._end = 0  # positions in the caller's audio
        self._starts: deque[float] = deque(maxlen=64)  # of speech without a transcript
        self._transcribed_s = 0.0

    def on_request(self, request: Request) -> None:
        if isinstance(request, Audio):
            self._note_start()
            self._audio.append(request.samples)
            self._end += len(request.samples)
            kept = (_MOST_S if self._starts else _WHILE_QUIET_S) * INPUT_RATE
            while self._end - self._first - len(self._audio[0]) >= kept:
                self._first += len(self._audio.popleft())

    def on_event(self, event: Event) -> None:
        if isinstance(event, Transcript):
            self._note_start()
            self._transcribed_s = event.heard_s or self._end / INPUT_RATE
            while self._starts and self._starts[0] < self._transcribed_s:
                self._starts.popleft()
            if not event.last:
                self._starts.appendleft(self._transcribed_s)

    def speech(self) -> tuple[float, Samples] | None:
        """Where it began, and its samples."""
        self._note_start()
        if not (self._starts and self._audio):
            return None
        start = round(max(self._starts[0] - _LEAD_S, self._transcribed_s) * INPUT_RATE)
        samples = np.concatenate(self._audio)[max(0, start - self._first) :][-_MOST_S * INPUT_RATE :]
        return (self._starts[0], samples) if len(samples) else None

    def _note_start(self) -> None:
        if (began_s := self._tracker.latest_turn_s) != self._latest_start_s:
            self._latest_start_s = began_s
            self._starts.extend([began_s] * (began_s >= self._transcribed_s))
