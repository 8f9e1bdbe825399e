"""Ends a stream of text at the first stop sequence."""

from collections.abc import Sequence


class Stopper:
    """The first is the one that is complete first, so the result does not depend on how the text was cut."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""

    def feed(self, text: str) -> str:
        """What is sure to be no part of a stop sequence."""
        if self.stopped:
            return ""
        text = self._held + text
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        starts = range(max(len(text) - max(map(len, self._stops), default=0), 0), len(text))
        safe = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
