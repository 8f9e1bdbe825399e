"""The usual measure of turn detection: the share of pauses that are cut off, against the wait after true ends."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median, quantiles

from duplex_model.speech.end_of_turn import WAITS, Waits, is_unfinished

_TIMERS_MS = range(200, 2001, 50)
_SHORT_MS, _LONG_MS = (250, 350, 450, 600, 800), (600, 800, 1000, 1200, 1600, 2000)
_THRESHOLDS = 20


@dataclass(frozen=True)
class Silence:
    ms: float | None  # None: it is a true end
    probability: float  # that it is one, by a turn model
    words: str = ""  # before it
    lag_ms: float = 0  # of a true end, from the last speech to where the voice detector's silence begins
    doubtful_end: bool = False  # of the words


@dataclass(frozen=True)
class Point:
    cut_off_share: float
    mean_wait_ms: float
    median_wait_ms: float


def point(silences: Sequence[Silence], wait_ms: Callable[[Silence], float]) -> Point:
    """Needs a true end among them."""
    waits = [each.lag_ms + wait_ms(each) for each in silences if each.ms is None]
    cuts = [wait_ms(each) <= each.ms for each in silences if each.ms is not None]
    return Point(fmean(cuts or [0]), fmean(waits), median(waits))


def timer_curve(silences: Sequence[Silence]) -> list[Point]:
    return [point(silences, lambda _, ms=ms: ms) for ms in _TIMERS_MS]  # type: ignore[misc]


def model_curve(silences: Sequence[Silence], *, with_words: bool = False) -> list[Point]:
    """The best of many thresholds and waits. They are picked on these same silences, which flatters the model."""
    unfinished = {each.words for each in silences if with_words and is_unfinished(each.words)}

    def at(threshold: float, short_ms: int, long_ms: int) -> Point:
        waits = Waits(short_ms, long_ms, WAITS["medium"].unfinished_ms, long_ms)
        return point(silences, lambda each: waits.choose(each.probability, each.words in unfinished, threshold))

    thresholds = {0, *quantiles([each.probability for each in silences] * 2, n=_THRESHOLDS)}
    return _front(itertools.starmap(at, itertools.product(thresholds, _SHORT_MS, _LONG_MS)))


def auc(silences: Sequence[Silence]) -> float | None:
    """The chance that a true end has a higher probability than a pause. None without both."""
    ends, pauses = ([each.probability for each in silences if (each.ms is None) == kind] for kind in (True, False))
    if not (ends and pauses):
        return None
    return fmean((end > pause) + (end == pause) / 2 for end in ends for pause in pauses)


def _front(points: Iterable[Point]) -> list[Point]:
    front: list[Point] = []
    for each in sorted(points, key=lambda each: (each.mean_wait_ms, each.cut_off_share)):
        if not front or each.cut_off_share < front[-1].cut_off_share:
            front.append(each)
    return front
