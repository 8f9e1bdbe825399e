"""Keeps each place taken by one call after another. A call's record is dropped once it has been counted."""

import asyncio
import itertools
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

from duplex_bench.load.call_setup import CallOpener, clock
from duplex_bench.load.workers import Worker
from duplex_bench.results.report import LATE_SEND_MS, MISS_MS
from duplex_bench.simulation.call_log import CallLog
from duplex_bench.simulation.caller import BROWSER_EXTENSIONS, Caller
from duplex_bench.simulation.plan import Plan

PERIODS = 8
FULL_SECONDS = 480
_SHORTEST_S, _LONGEST_S = 10, 170  # in a run of FULL_SECONDS or more
_MOST_REASONS = 32


@dataclass(frozen=True)
class Life:
    """What one call will be like."""

    number: int
    seconds: int
    full: bool
    own_voice: bool
    aborts: bool
    resumable: bool  # then the server keeps an aborted call for a while


def lives(plan: Plan, place: int) -> Iterator[Life]:
    """The first is already under way, so that calls end at an even rate from the start."""
    scale = min(1, plan.seconds / FULL_SECONDS)
    for turn in itertools.count():
        number = place + turn * plan.calls
        rng, kind = random.Random(f"{plan.seed}/{number}/life"), (place + turn) % 8
        seconds = scale * rng.uniform(_SHORTEST_S, _LONGEST_S) * (1 if turn else rng.random())
        full, own_voice = plan.start == "full" and rng.random() < 0.5, rng.random() < 0.25
        yield Life(number, max(1, round(seconds)), full, own_voice, aborts=kind in (1, 5), resumable=kind != 1)


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    lags_ms: list[Counter[int]] = field(default_factory=lambda: [Counter() for _ in range(PERIODS)])
    troubles: Counter[str] = field(default_factory=Counter)

    def count(self, life: Life, log: CallLog, began_s: float, run_seconds: int) -> None:
        answered = [(unit, unit.lag_ms) for unit in log.units if unit.lag_ms is not None]
        for unit, lag_ms in answered:
            period = min(int((began_s + unit.sent_s) * PERIODS / run_seconds), PERIODS - 1)
            self.lags_ms[period][round(lag_ms)] += 1
        lengths = [unit.context_tokens for unit, _ in answered if unit.context_tokens is not None]
        ending = log.outcome if log.outcome != "completed" else "aborted" if life.aborts else "goodbye"
        self.counts.update(
            {
                ending: 1,
                "full": int(life.full),
                "new_voices": int(life.own_voice),
                "due": life.seconds,
                "late": sum(lag_ms > MISS_MS for _, lag_ms in answered),
                "spoken": sum(unit.speaks for unit, _ in answered),
                "evictions": sum(after < before for before, after in pairwise(lengths)),
                "flushes": log.events["Flush"],
                "sends": len(log.send_delays_ms),
                "late_sends": sum(delay_ms > LATE_SEND_MS for delay_ms in log.send_delays_ms),
            }
        )
        self._note(log.warnings + Counter([f"{log.outcome}: {log.reason}"] if log.reason else []))

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        for ours, theirs in zip(self.lags_ms, other.lags_ms, strict=True):
            ours.update(theirs)
        self._note(other.troubles)

    def _note(self, troubles: Counter[str]) -> None:
        self.troubles = Counter(dict((self.troubles + troubles).most_common(_MOST_REASONS)))


async def run_slots(opener: CallOpener, places: range, worker: Worker) -> Tally:
    plan, tally = opener.plan, Tally()

    def prepare(life: Life) -> tuple[CallOpener, CallLog]:
        own = replace(
            opener,
            plan=replace(plan, seconds=life.seconds, start="full" if life.full else "fresh"),
            extensions={
                name: asked for name, asked in BROWSER_EXTENSIONS.items() if life.resumable or name != "resume"
            },
        )
        return own, own.new_log(life.number, own_voice=life.own_voice)

    async def hold(queue: Iterator[Life], life: Life, log: CallLog, caller: Caller | None) -> None:
        while True:
            began_s = max(start_s, clock())
            if caller:
                await caller.run(began_s, goodbye=not life.aborts)
            tally.count(life, log, began_s - start_s, plan.seconds)
            if log.outcome != "completed":
                await asyncio.sleep(1)
            if (left_s := int(start_s + plan.seconds - clock())) < 1:
                return
            life = next(queue)
            own, log = prepare(life := replace(life, seconds=min(life.seconds, left_s)))
            caller = await own.open(log)

    queues = [lives(plan, place) for place in places]
    firsts = [next(queue) for queue in queues]
    calls = list(map(prepare, firsts))
    callers, start_s = await worker.open_calls(calls)
    await asyncio.gather(*map(hold, queues, firsts, (log for _, log in calls), callers))
    return tally
