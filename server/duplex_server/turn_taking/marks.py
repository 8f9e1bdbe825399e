"""Says when the caller begins and stops speaking, for a protocol that reports turns."""

from duplex_model.speech.turns import FRAME_MS, MARGIN_FRAMES, TurnDetector
from duplex_server.events import Speech

_END_MS = 600


class SpeechMarks:
    def __init__(self) -> None:
        self._detector = TurnDetector(_END_MS)
        self._began_s = self._now_s = 0.0
        self.begun = False  # and said so

    def set_end(self, end_ms: int | None) -> None:
        self._detector.end_ms = end_ms or self._detector.end_ms

    def hear(self, probability: float, now_s: float, *, over_reply: bool) -> Speech | None:
        """A client stops its player at any start of speech, so over a reply that waits for `begin`."""
        was_in_turn, self._now_s = self._detector.in_turn, now_s
        self._detector.step(probability)
        if not was_in_turn:
            self._began_s = max(0, now_s - MARGIN_FRAMES * FRAME_MS / 1000)
        if not self._detector.in_turn:
            return self.end()
        return None if over_reply else self.begin()

    def begin(self) -> Speech | None:
        begun, self.begun = self.begun, True
        return None if begun else Speech(True, self._began_s)

    def end(self) -> Speech | None:
        """Also forgets speech whose start was never told."""
        begun, self.begun, self._detector = self.begun, False, self._restarted()
        return Speech(False, self._now_s) if begun else None

    def _restarted(self) -> TurnDetector:
        return TurnDetector(self._detector.end_ms) if self._detector.in_turn else self._detector
