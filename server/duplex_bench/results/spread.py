"""The summary of a set of measurements."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any


@dataclass(frozen=True)
class Spread:
    """Nearest-rank percentiles: each is a value that was seen."""

    count: int
    min: float
    p50: float
    p95: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Spread | None":
        return cls.of_counts(Counter(round(value, 3) for value in values if value is not None))

    @classmethod
    def of_counts(cls, counts: Mapping[Any, int]) -> "Spread | None":
        """Takes how often each value was seen."""
        if not (ranked := sorted(counts)):
            return None
        ranks = list(accumulate(counts[value] for value in ranked))
        p50, p95, p99 = (ranked[bisect_left(ranks, -(-percent * ranks[-1] // 100))] for percent in (50, 95, 99))
        return cls(ranks[-1], ranked[0], p50, p95, p99, ranked[-1])
