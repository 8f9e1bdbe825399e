"""Gathers a duplex call's sound and frames into units."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from duplex_model.engine import INPUT_RATE, Audio, Respond, Samples, Text
from duplex_model.minicpmo.images import Frame
from duplex_model.minicpmo.mel_stream import UNIT_SAMPLES


@dataclass(eq=False)
class UnitInput:
    samples: Samples = field(default_factory=lambda: np.zeros(UNIT_SAMPLES, np.float32))
    frames: list[Frame] = field(default_factory=list)
    text: Text | None = None  # in place of the sound
    has_sound: bool = False
    force_listen: bool = False
    is_note: bool = False  # it starts no reply
    asks: Respond | None = None  # until that is withdrawn
    input_id: str | None = None
    heard_s: float = 0
    completed_at: float = 0


class UnitCutter:
    """Units end at whole seconds of the caller's sound, which the server counts on, even after a `flush`."""

    def __init__(self) -> None:
        self.open = UnitInput()
        self._samples = 0

    @property
    def heard_s(self) -> float:
        return self._samples / INPUT_RATE

    def take(self, audio: Audio) -> Iterator[UnitInput]:
        samples = audio.samples
        while len(samples):
            unit, filled = self.open, self._samples % UNIT_SAMPLES
            taken, samples = samples[: UNIT_SAMPLES - filled], samples[UNIT_SAMPLES - filled :]
            unit.samples[filled : filled + len(taken)] = taken
            unit.has_sound, unit.input_id = True, audio.input_id or unit.input_id
            self._samples += len(taken)
            if self._samples % UNIT_SAMPLES == 0:
                yield self.flush()

    def flush(self) -> UnitInput:
        """The open unit, with silence for whatever it lacks."""
        unit, self.open = self.open, UnitInput()
        return unit
