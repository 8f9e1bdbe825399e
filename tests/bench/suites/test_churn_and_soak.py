"""Churn's bookkeeping, the short soak, and that each check of either can fail."""

import itertools
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_bench.errors import BenchError
from duplex_bench.load.gauges import MIB
from duplex_bench.results.report import Reading
from duplex_bench.results.spread import Spread
from duplex_bench.simulation.call_log import CallLog, Unit
from duplex_bench.simulation.plan import Plan
from duplex_bench.suites import churn, soak
from duplex_bench.suites.churn import CallSpec, Totals, call_specs
from duplex_bench.suites.soak import SHORT, measure
from tests.paths import TINY

PLAN = Plan(calls=2, seconds=100, warmup_s=0, chunk_ms=40, start="full")
IDLE = {"calls": 0, "llm_pool_share": 0.0, "server_tasks": 9}


@given(st.lists(st.integers(0, 2000)))
def test_counted_values_have_the_spread_of_listed_ones(values):
    assert Spread.of_counts(Counter(values)) == Spread.of(values)


@given(st.integers(0, 2**32 - 1))
def test_calls_have_numbers_of_their_own_and_a_quarter_abort(seed):
    plan = replace(PLAN, seconds=10_000, seed=seed)
    calls = [spec for place in (0, 1) for spec in itertools.islice(call_specs(plan, place), 1, 9)]
    assert sorted(spec.number for spec in calls) == list(range(2, 18))
    assert all(10 <= spec.seconds <= 170 for spec in calls)
    assert sorted(spec.resumable for spec in calls if spec.aborts) == [False, False, True, True]


def unmet_in_churn(late=0, seconds=100, outcome="completed", evicts=True, growth_mib=32, after=IDLE):
    totals = Totals()
    for call in range(2):
        units = [Unit(i, i, 1001 if i < late and call else 1000, context_tokens=i % 9 * evicts) for i in range(seconds)]
        (share := Totals()).count(CallSpec(call, seconds, *[False] * 4), CallLog(call, outcome, units=units), 0, 100)
        totals.add(share)
    sizes = [(10, 0), (40, 500), (60, 900), (90, 500 + growth_mib)]
    readings = [Reading(at_s, {"gpu_used_bytes": size * MIB}) for at_s, size in sizes]
    return [check.measured for check in churn.checks(PLAN, totals, readings, IDLE, after) if not check.met]


@pytest.mark.parametrize(
    ("fault", "figure"),
    [
        ({"late": 3}, "3 of 200 missed"),
        ({"outcome": "refused"}, "2 were refused"),
        ({"seconds": 89}, "1.8 of 2 live"),
        ({"evicts": False}, "0 evictions"),
        ({"growth_mib": 33}, "gpu 533 MiB (+33.0)"),
        ({"after": IDLE | {"server_tasks": 10}}, "server_tasks 9 before and 10 after"),
        ({"after": {}}, "llm_pool_share 0 before and nan after"),
    ],
)
def test_each_check_of_churn_can_fail(fault, figure):
    assert unmet_in_churn(late=2) == []
    (measured,) = unmet_in_churn(**fault)
    assert figure in measured


def test_a_short_soak_crosses_every_boundary_and_keeps_its_sizes():
    result = measure(TINY, SHORT, 2, print)
    assert [check for check in result.checks if not check.met] == []
    assert [warning.partition(":")[0] for warning in result.warnings] == ["context_trimmed"]
    first, last = result.hours
    assert last.calls["video"].most_tokens > 3 * 64 < last.calls["long"].most_tokens

    def unmet(**changes):
        hours = [first, replace(last, **({"cpu_ms": first.cpu_ms} | changes))]
        found = soak.checks(replace(SHORT, timed=True), hours, result.idle_before, result.idle_after)
        return sum(not check.met for check in found)

    assert unmet() == 0
    for name, more in {"engine_used_bytes": 33 * MIB, "server_blocks": 10_001, "engine_tasks": 3}.items():
        assert unmet(vitals=last.vitals | {name: first.vitals[name] + more}) == 1
    assert unmet(vitals=last.vitals | {"pages_moved": 1}) == 1
    assert unmet(trims=last.trims | {"speech_decoder": 0}) == 1
    assert unmet(calls=last.calls | {"endless": replace(last.calls["endless"], turns_ended=1)}) == 1
    assert unmet(calls=last.calls | {"off": replace(last.calls["off"], most_tokens=400)}) == 1
    assert unmet(cpu_ms=first.cpu_ms * 1.16) == 1


def test_a_soak_without_its_checkpoint_says_so(tmp_path):
    with pytest.raises(BenchError, match="give --checkpoint"):
        measure(tmp_path, SHORT, 2, print)
