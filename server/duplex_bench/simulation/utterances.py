"""Finds, by energy, where the caller speaks in a looped clip."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from duplex_model.engine import INPUT_RATE, Samples

PAUSE_SAMPLES = 800 * INPUT_RATE // 1000  # a shorter pause does not end an utterance
SHORTEST_SAMPLES = 100 * INPUT_RATE // 1000  # anything shorter is a click
_FRAME_SAMPLES = 10 * INPUT_RATE // 1000
_SILENCE_LEVEL = 0.001


class Span(NamedTuple):
    start: int  # the first loud sample
    end: int  # one past the last


def loud_spans(samples: Samples, pause_samples: int = PAUSE_SAMPLES) -> list[Span]:
    """The loud stretches of one pass through a clip, joined across pauses up to `pause_samples`."""
    frames = np.pad(samples, (0, -len(samples) % _FRAME_SAMPLES)).reshape(-1, _FRAME_SAMPLES)
    levels = np.sqrt(np.square(frames).mean(axis=1))
    peak, background = float(levels.max()), float(np.percentile(levels, 10))
    # Within 35 dB of the peak, and 10 dB above the background unless the clip has no quiet part to show one.
    threshold = max(_SILENCE_LEVEL, peak / 56, min(3 * background, peak / 4))
    loud = np.flatnonzero((np.abs(frames) >= threshold) & (levels >= threshold)[:, None])
    runs = np.split(loud, np.flatnonzero(np.diff(loud) > pause_samples) + 1)
    return [Span(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]


def utterances(spans: Sequence[Span], loop_samples: int, call_samples: int) -> list[Span]:
    """Those that begin within a call, which plays the clip of `spans` again every `loop_samples`."""
    passes = range(0, call_samples + PAUSE_SAMPLES + SHORTEST_SAMPLES, loop_samples)
    joined = _join(Span(offset + start, offset + end) for offset in passes for start, end in spans)
    return [span for span in joined if span.start < call_samples and span.end - span.start >= SHORTEST_SAMPLES]


def _join(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for span in spans:
        if joined and span.start - joined[-1].end < PAUSE_SAMPLES:
            joined[-1] = Span(joined[-1].start, span.end)
        else:
            joined.append(span)
    return joined
