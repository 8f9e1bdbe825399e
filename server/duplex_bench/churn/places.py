"""Keeps each place taken by one call after another. A call's record is dropped once it has been counted."""

import asyncio
import itertools
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

from duplex_bench.caller import Caller
from duplex_bench.dialling import Dialler, clock
from duplex_bench.ledger import Ledger
from duplex_bench.plan import Plan
from duplex_bench.polite import EXTENSIONS
from duplex_bench.report import LATE_SEND_MS, MISS_MS
from duplex_bench.workers import Ready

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

    def count(self, life: Life, ledger: Ledger, began_s: float, run_seconds: int) -> None:
        answered = [(unit, unit.lag_ms) for unit in ledger.units if unit.lag_ms is not None]
        for unit, lag_ms in answered:
            period = min(int((began_s + unit.sent_s) * PERIODS / run_seconds), PERIODS - 1)
            self.lags_ms[period][round(lag_ms)] += 1
        lengths = [unit.context_tokens for unit, _ in answered if unit.context_tokens is not None]
        ending = ledger.outcome if ledger.outcome != "completed" else "aborted" if life.aborts else "goodbye"
        self.counts.update(
            {
                ending: 1,
                "full": int(life.full),
                "new_voices": int(life.own_voice),
                "due": life.seconds,
                "late": sum(lag_ms > MISS_MS for _, lag_ms in answered),
                "spoken": sum(unit.speaks for unit, _ in answered),
                "evictions": sum(after < before for before, after in pairwise(lengths)),
                "flushes": ledger.events["Flush"],
                "sends": len(ledger.send_delays_ms),
                "late_sends": sum(delay_ms > LATE_SEND_MS for delay_ms in ledger.send_delays_ms),
            }
        )
        self._note(ledger.warnings + Counter([f"{ledger.outcome}: {ledger.reason}"] if ledger.reason else []))

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        for ours, theirs in zip(self.lags_ms, other.lags_ms, strict=True):
            ours.update(theirs)
        self._note(other.troubles)

    def _note(self, troubles: Counter[str]) -> None:
        self.troubles = Counter(dict((self.troubles + troubles).most_common(_MOST_REASONS)))


async def hold_places(dialler: Dialler, places: range, ready: Ready) -> Tally:
    plan, tally = dialler.plan, Tally()

    async def dial(life: Life) -> tuple[Life, Ledger, Caller | None]:
        own = replace(
            dialler,
            plan=replace(plan, seconds=life.seconds, start="full" if life.full else "fresh"),
            extensions={name: asked for name, asked in EXTENSIONS.items() if life.resumable or name != "resume"},
        )
        ledger = own.ledger(life.number, own_voice=life.own_voice)
        return life, ledger, await own.dial(ledger)

    async def hold(place: int, start_s: float) -> None:
        life, ledger, caller = firsts.pop(place)
        while True:
            began_s = max(start_s, clock())
            if caller:
                await caller.run(began_s, goodbye=not life.aborts)
            tally.count(life, ledger, began_s - start_s, plan.seconds)
            if ledger.outcome != "completed":
                await asyncio.sleep(1)
            if (left_s := int(start_s + plan.seconds - clock())) < 1:
                return
            life = next(queues[place])
            life, ledger, caller = await dial(replace(life, seconds=min(life.seconds, left_s)))

    queues = {place: lives(plan, place) for place in places}
    firsts = dict(zip(places, await asyncio.gather(*(dial(next(queues[place])) for place in places)), strict=True))
    start_s = await ready(sum(caller is not None for _, _, caller in firsts.values()))
    await asyncio.gather(*(hold(place, start_s) for place in places))
    return tally
