import io
from collections import Counter

import numpy as np
import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from duplex_bench.client.address import ServerStatus
from duplex_bench.render.terminal import show
from duplex_bench.results.report import SCRIPTED_NOTE, build_report, build_run
from duplex_bench.results.spread import Spread
from duplex_bench.simulation.call_log import CallLog, Unit
from duplex_bench.simulation.plan import Plan
from tests.bench.peer import ENGINE


def report_of(logs, seconds, warmup_s=0, other_calls=0, **engine):
    plan = Plan(len(logs), seconds, warmup_s, 40, files=("clips/[a].wav",))
    return build_report(
        ServerStatus("http://127.0.0.1:1", ENGINE | engine, other_calls), None, [build_run("main", plan, logs, None)]
    )


def shown(report):
    """The table at the width of a pipe, with runs of spaces and line breaks made single spaces."""
    console = Console(file=io.StringIO(), width=80)
    show(report, console)
    return " ".join(console.file.getvalue().split())


@given(st.lists(st.integers(0, 5000), min_size=1, max_size=300))
def test_percentiles_are_numpys_nearest_rank(values):
    expected = np.percentile(values, [0, 50, 95, 99, 100], method="inverted_cdf")
    assert Spread.of([None, *values]) == Spread(len(values), *expected)


ANSWER = st.tuples(st.none() | st.sampled_from([1.0, 999.9, 1000.0, 1000.1, 9000.0]), st.booleans())


@given(calls=st.lists(st.lists(ANSWER, max_size=6), min_size=1, max_size=5), warmup_s=st.integers(0, 5))
def test_every_unit_that_was_due_is_either_on_time_or_a_miss(calls, warmup_s):
    logs = [
        CallLog(call, units=[Unit(index, 0.0, *answer) for index, answer in enumerate(answers)])
        for call, answers in enumerate(calls)
    ]
    report = report_of(logs, seconds=6 - warmup_s, warmup_s=warmup_s)
    (run,) = report.runs
    measured = [answer for answers in calls for answer in answers[warmup_s:] if answer[0] is not None]
    due = len(calls) * (6 - warmup_s)
    missed = due - sum(lag_ms <= 1000 for lag_ms, _ in measured)
    assert (run.misses.due, run.misses.total, run.misses.share) == (due, missed, missed / due)
    assert run.misses.unanswered == due - len(measured)
    for answers, speaking in ((run.listen, False), (run.speak, True)):
        lags = [lag_ms for lag_ms, speaks in measured if speaks == speaking]
        assert (answers.units, answers.late) == (len(lags), sum(lag_ms > 1000 for lag_ms in lags))
    assert run.speaking_share == (run.speak.units / len(measured) if measured else None)
    assert f"Misses {missed} of {due} unit" in shown(report)


@pytest.fixture
def mixed_calls():
    spoken = {"total": 90.0, "decode": 30.0, "novel": 50.0}
    units = [
        Unit(0, 1.0, 7000.0, context_tokens=10, stages_ms={"total": 6000.0}),  # warm-up
        Unit(1, 2.0, 20.0, context_tokens=100, stages_ms={"decode": 6.0, "total": 15.0}),
        Unit(2, 3.0, 100.0, True, 24_000, 120, spoken),
        Unit(3, 4.0, 1200.0, True, 12_000, 140, spoken),
    ]
    warnings = Counter({"no_vision: [frames] are dropped": 2})
    return [
        CallLog(0, units=units, warnings=warnings, send_delays_ms=[0.5] * 99 + [11.0]),
        CallLog(1, "refused", "queue_full: No room."),
        CallLog(2, "failed", "session_failed: [/oops]", [Unit(0, 1.0, 5.0), Unit(1, 2.0)], warnings=warnings),
    ]


def test_the_table_shows_a_mixed_run(mixed_calls):
    text = shown(report_of(mixed_calls, seconds=3, warmup_s=1))
    for line in (
        "Details gpu=[none]",
        "Input [a].wav",
        "LISTEN 1 20.0 20.0 20.0 20.0 0 SPEAK 2 100.0 1200 1200 1200 1 all 3 100.0 1200 1200 1200 1",
        "decode 6.0 6.0 6.0 6.0 30.0 30.0 30.0 30.0 novel - - - - 50.0 50.0 50.0 50.0 total 15.0",
        "outside 5.0 5.0 5.0 5.0 10.0 1110 1110 1110",
        "Misses 7 of 9 units (77.78%): 1 late, 6 never answered",
        "1 completed, 1 refused, 1 failed 1 x refused: queue_full: No room.",
        "1 x failed: session_failed: [/oops]",
        "Speaking 66.7% of answered units, 1.5 s of speech",
        "Context 100 to 140 tokens, median 120",
        "Generator 1 of 100 sends over 10 ms late (p99 0.5 ms, max 11.0 ms)",
        "Warnings 4 x no_vision: [frames] are dropped",
    ):
        assert line in text


@pytest.mark.parametrize("scripted", [False, True])
def test_table_and_json_say_when_the_weights_are_random(mixed_calls, scripted):
    report = report_of(mixed_calls, seconds=3, warmup_s=1, scripted=scripted)
    result = orjson.loads(orjson.dumps(report))
    assert (result["format_version"], result["scripted"]) == (1, scripted)
    assert result["notes"] == [SCRIPTED_NOTE] * scripted
    assert (SCRIPTED_NOTE in shown(report)) == scripted


def test_a_doubtful_run_says_so(mixed_calls):
    mixed_calls[2].send_delays_ms = [50.0]
    mixed_calls[2].longest_write_ms = 300.0
    text = shown(report_of(mixed_calls, seconds=3, warmup_s=1, other_calls=5))
    assert "already held before the run: 5" in text
    assert "Over 1% of the messages were sent late" in text
    assert "longest write to a socket took 300 ms" in text
