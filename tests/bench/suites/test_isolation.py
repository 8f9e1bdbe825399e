from dataclasses import replace

import pytest

from duplex_bench.errors import BenchError
from duplex_bench.results.spread import Spread
from duplex_bench.suites.isolation.inputs import ANSWERED
from duplex_bench.suites.isolation.suite import Case, Cost, Scaling, Suite, case_checks, scaling_check
from tests.paths import DATA

ALONE = Case("cascade", "alone", Spread.of([10, 10, 30]), 0, 1000, 0, {})


@pytest.mark.parametrize(
    ("changes", "met"),
    [
        ({"lag_ms": Spread.of([20, 20, 60]), "left_mb": 100}, [True, True]),
        ({"lag_ms": Spread.of([21, 21, 30])}, [False, True]),
        ({"lag_ms": Spread.of([10, 10, 61])}, [False, True]),
        ({"lag_ms": None}, [False, True]),
        ({"unanswered": 1, "left_mb": 101}, [False, False]),
    ],
)
def test_lag_and_memory_are_judged_against_the_call_alone(changes, met):
    assert [check.met for check in case_checks(replace(ALONE, **changes), ALONE)] == met


@pytest.mark.parametrize(
    ("seconds", "peak_mb", "outcome", "met"),
    [
        (12, 120, ANSWERED, True),
        (30, 100, ANSWERED, False),
        (10, 300, ANSWERED, False),
        (0.1, 0, "It is over the limit of 5.", True),
        (20, 0, "It is over the limit of 5.", False),
        (0.1, 0, "It failed.", False),
    ],
)
def test_ten_times_the_input_may_cost_about_ten_times_or_be_refused_quickly(seconds, peak_mb, outcome, met):
    usual, tenfold = Cost(1, 1, 10, {ANSWERED: 1}), Cost(10, seconds, peak_mb, {outcome: 1})
    assert scaling_check(Scaling("cascade", "items", usual, tenfold)).met == met


def test_a_run_sends_its_input_beside_a_call_that_is_answered():
    suite = Suite(DATA / "tiny", ["--no-recogniser"], 5, 2500, lambda _: None)
    with pytest.raises(BenchError, match="no 'emojis'"):
        suite.measure(None, ["emojis"])
    alone, beside = suite.measure(["minicpmo"], ["prompts"]).cases
    assert [(case.lag_ms.count, case.unanswered) for case in (alone, beside)] == [(5, 0)] * 2
    assert any("The system prompt is too long" in outcome for outcome in beside.outcomes)
