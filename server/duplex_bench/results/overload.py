"""How a server dealt with more callers than it can carry, as they saw it and as its metrics showed it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from duplex_bench.results.replies import Exchange
from duplex_bench.simulation.call_log import CallLog

_QUEUE, _REFUSALS = "duplex_queue", 'duplex_calls_ended_total{cause="full"}'
METRICS = (
    "duplex_calls",
    "duplex_call_limit",
    _QUEUE,
    _REFUSALS,
    "duplex_overloaded",
    "duplex_load_ratio",
    "duplex_missed_units_total",
    "duplex_late_replies_total",
)
_MOST_MISSED, _SLOWEST_REPLY_MS = 0.01, 4000


@dataclass(frozen=True)
class Overload:
    admitted: int
    queued: int  # at the end, as are `refused` and `failed`
    refused: int
    failed: int
    ever_queued: int
    refusals: int  # a refused caller tries again
    reply_p90_ms: float | None  # None if over a tenth of the questions got no answer, or none was expected
    metrics: dict[str, float]  # each gauge's peak, and each counter's increase
    faults: list[str]  # empty if the server met the target


def judge_overload(
    logs: Sequence[CallLog],
    scrapes: Sequence[Mapping[str, float]],
    missed_share: float,
    questions: Sequence[Exchange] | None,
) -> Overload:
    """With `questions`, live calls are judged by their reply latency, and otherwise by their missed units."""
    metrics = {}
    for name in dict.fromkeys(name for scrape in scrapes for name in scrape):
        peak = max(scrape.get(name, 0) for scrape in scrapes)
        metrics[name] = round(peak - scrapes[0].get(name, 0) * ("_total" in name), 3)
    admitted, refusals = sum(log.admitted_s is not None for log in logs), sum(log.refusals for log in logs)
    queued, refused, failed = (sum(log.outcome == name for log in logs) for name in ("queued", "refused", "failed"))
    ever_queued = sum(log.was_queued for log in logs)
    waits_ms = sorted(math.inf if each.response_ms is None else each.response_ms for each in questions or ())
    p90_ms = waits_ms[math.ceil(0.9 * len(waits_ms)) - 1] if waits_ms else math.inf
    faults = {
        "no caller was admitted": not admitted,
        "every caller was admitted, so there was no excess": admitted == len(logs),
        "calls failed": failed > 0,
        f"over {_MOST_MISSED:.0%} of the live calls' units missed": questions is None and missed_share > _MOST_MISSED,
        f"reply latency was over {_SLOWEST_REPLY_MS} ms at p90": questions is not None and p90_ms > _SLOWEST_REPLY_MS,
        "the metrics did not show the queue": queued > 0 and not metrics.get(_QUEUE),
        "the metrics did not show the refusals": refusals > 0 and not metrics.get(_REFUSALS),
    }
    found = [fault for fault, happened in faults.items() if happened]
    p90 = p90_ms if p90_ms < math.inf else None
    return Overload(admitted, queued, refused, failed, ever_queued, refusals, p90, metrics, found)
