"""The log-mel blocks that the audio encoder takes: of a live stream (SPEC 3.4) or of a whole clip (SPEC 3.3)."""

from dataclasses import dataclass, field, replace

import numpy as np

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.speech.mel import HOP_SAMPLES, WINDOW_SAMPLES, Spectrogram, log_energies, log_mel, normalise
from duplex_model.speech.offset import without_offset

UNIT_SAMPLES = INPUT_RATE
UNIT_FRAMES = UNIT_SAMPLES // HOP_SAMPLES
OVERLAP_FRAMES = 2
"""On each side of a block, so that the convolutions see across its ends."""

BLOCK_FRAMES = UNIT_FRAMES + 2 * OVERLAP_FRAMES
SECOND_SAMPLES = (BLOCK_FRAMES + 1) * HOP_SAMPLES + WINDOW_SAMPLES  # that a `Second`'s frames cover

_HALF_WINDOW = WINDOW_SAMPLES // 2
_LEADING_ZEROS = 560
_WAITING_SAMPLES = 80
FIRST_TURN_SAMPLES = UNIT_SAMPLES + _LEADING_ZEROS
_CARRIED_SAMPLES = OVERLAP_FRAMES * HOP_SAMPLES + _HALF_WINDOW + _LEADING_ZEROS
_FIXED_FLOOR_UNITS = 4
_BUFFER_UNITS, _DROPPED_UNITS = 30, 10


@dataclass(frozen=True)
class MelStream:
    """The reference buffers 20 to 30 s of audio only to find its loudest frame. This keeps two peaks a second."""

    bins: int
    units: int = 0
    carried: Samples = field(default_factory=lambda: np.zeros(_LEADING_ZEROS, np.float32))
    # For each buffered second: the peak of its first two frames if the buffer began there, and that of the next 100.
    peaks: tuple[tuple[float, float], ...] = ()
    waiting: int = _WAITING_SAMPLES  # samples at the end of the input that are not processed yet

    @classmethod
    def of_turn(cls, bins: int) -> "MelStream":
        """For half-duplex (SPEC 9.2)."""
        return cls(bins, waiting=0)

    def take(self, samples: Samples) -> "Second":
        """Does all for the next second but its spectra, which the audio stage computes for a whole batch."""
        stream = np.concatenate([self.carried, without_offset(samples)])
        taken = stream[: len(stream) - self.waiting]
        reflected_start = taken[_HALF_WINDOW:0:-1] if self.units == 0 else taken[:0]
        padded = np.concatenate([reflected_start, taken, taken[-2 : -2 - _HALF_WINDOW : -1]])

        opening_peak = -np.inf
        if self.units % _DROPPED_UNITS == 0:  # the buffer begins at no other second
            second = stream[-(UNIT_SAMPLES + _LEADING_ZEROS) :]
            opening = np.pad(second[: HOP_SAMPLES + _HALF_WINDOW], (_HALF_WINDOW, 0), mode="reflect")
            opening_peak = float(log_energies(opening, self.bins).max())
        peaks = (*self.peaks, (opening_peak, -np.inf))
        if len(peaks) == _BUFFER_UNITS:
            peaks = peaks[_DROPPED_UNITS:]
        earlier_peak = None if self.units < _FIXED_FLOOR_UNITS else max(peaks[0][0], *(later for _, later in peaks))
        after = MelStream(self.bins, self.units + 1, stream[-_CARRIED_SAMPLES:].copy(), peaks, self.waiting)
        return Second(padded, earlier_peak, after)

    def advance(self, samples: Samples) -> tuple["MelStream", Spectrogram]:
        """Takes one second, and returns the stream after it and its block. `StreamMel` does so on a device."""
        second = self.take(samples)
        logs = log_energies(second.padded, self.bins)[:-1]
        peak = -np.inf if second.earlier_peak is None else max(second.earlier_peak, logs[-1 - UNIT_FRAMES :].max())
        return second.stream_after(float(logs[-1 - UNIT_FRAMES : -1].max())), normalise(logs[:-1], peak)


@dataclass(frozen=True)
class Second:
    """The samples of a stream's next block. They cover two more frames, of which the first counts for the floor."""

    padded: Samples
    earlier_peak: float | None  # None: the floor is fixed
    _after: MelStream

    def __len__(self) -> int:
        """In frames: 102 at first, then 104."""
        return (len(self.padded) - WINDOW_SAMPLES) // HOP_SAMPLES - 1

    def stream_after(self, peak: float) -> MelStream:
        """`peak` is that of the block's last `UNIT_FRAMES`."""
        *earlier, (opening_peak, _) = self._after.peaks
        return replace(self._after, peaks=(*earlier, (opening_peak, peak)))


def clip_mel(samples: Samples, bins: int) -> Spectrogram:
    """Two windows of zeros give the same frames and peak as padding the clip to 30 s."""
    return log_mel(np.pad(without_offset(samples), (0, 2 * WINDOW_SAMPLES)), bins)[: -(-len(samples) // HOP_SAMPLES)]
