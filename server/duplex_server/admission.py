"""Decides who gets one of the engine's slots."""

from collections.abc import Iterator
from contextlib import contextmanager

from duplex_model.engine import Engine
from duplex_server.events import Cause, EndOfCallError
from duplex_server.turn_taking.ears import Ears


class Admission:
    """A slot is held from the handshake on, so that a caller who was let in never finds the engine full."""

    def __init__(self) -> None:
        self.engine: Engine | None = None  # None while it loads, and once the server is stopping
        self.ears = Ears()
        self.calls = 0

    @contextmanager
    def slot(self) -> Iterator[Engine]:
        engine = self.engine
        if engine is None:
            raise EndOfCallError(Cause.NOT_READY, "The server is not ready. Try again when /readyz says so.")
        if self.calls >= engine.info.max_calls:
            raise EndOfCallError(
                Cause.FULL, f"The server is at its limit of calls ({engine.info.max_calls}). Try again shortly."
            )
        self.calls += 1
        try:
            yield engine
        finally:
            self.calls -= 1
