"""Each row is judged by its target."""

from dataclasses import replace

import pytest

from duplex_bench.results.overload import judge_overload
from duplex_bench.results.replies import Exchange, Playback, TurnTaking
from duplex_bench.results.report import Reading, build_run
from duplex_bench.results.spread import Spread
from duplex_bench.simulation.call_log import CallLog
from duplex_bench.suites.table import ROWS, SHORT_NAMES
from tests.bench.results.test_storage import PLAN, report_of

TURNS = TurnTaking(50, 20, 10, 8, 0, 60, None)


def met(row, lag_ms=400, slow=0, **changes):
    report = report_of(4, lag_ms, slow=slow)
    return ROWS[row].judge(replace(report, runs=[replace(report.runs[0], **changes)]))[0]


def test_rows_are_judged_by_lag_and_misses():
    assert [met("one-8-bit", 52), met("one-8-bit", 53), met("one-8-bit", 50, slow=1)] == [True, False, False]
    assert [met(row, 600) for row in ("64", "128", "flow", "cap")] == [False, True, True, False]
    assert [met("128", 601), met("128", slow=1), met("flow", slow=2), met("flow", slow=3)] == [
        False,
        False,
        True,
        False,
    ]


def test_one_call_must_also_start_soon_and_have_no_gap():
    cases = (66, 300, 0), (67, 300, 0), (66, 301, 0), (66, 300, 1)
    verdicts = [met("one", lag, playback=Playback(200, Spread.of([onset]), 0, 0, gaps)) for lag, onset, gaps in cases]
    assert verdicts == [True, False, False, False]


@pytest.mark.parametrize("row", ["128", "112", "224"])
def test_a_full_gpu_may_have_gaps_in_one_reply_of_a_hundred(row):
    assert [met(row, playback=Playback(200, None, 9, 90, gaps)) for gaps in (2, 3)] == [True, False]


def test_a_server_that_did_less_work_meets_no_target():
    shares = 0.44, 0.45, 0.55, 0.56
    assert [met("128", turn_taking=TURNS, speaking_share=share) for share in shares] == [False, True, True, False]
    assert not met("128", turn_taking=replace(TURNS, cuts_achieved=7))
    assert not met("128", warnings={"not granted: transcripts": 4})


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ([{"server": 0.9, "frontend1": 0.5, "frontend2": cores} for cores in (0.4, 1.0)], True),
        ([{"server": 0.1, "frontend1": 0.5, "frontend2": cores} for cores in (0.7, 0.8)], False),
        ([{"server": 0.7, "engine": 1.0}], True),
        ([{"server": 0.71}], False),
        ([{}], False),
    ],
)
def test_front_ends_are_judged_by_their_mean_cpu_use(seconds, expected):
    readings = [Reading(1, {f"{name}_cpu_cores": cores for name, cores in each.items()}) for each in seconds]
    assert met("256-plain", cpu_cores=build_run("main", PLAN, [CallLog(0)], None, readings).cpu_cores) == expected


@pytest.mark.parametrize(
    ("cores", "expected"),
    [({"server": 0.1}, 50), ({"server": 0.5, "frontend1": 0.1, "frontend2": 0.02}, 60), ({}, None)],
)
def test_the_front_ends_cpu_is_shared_out_over_the_calls(cores, expected):
    readings = [Reading(1, {f"{name}_cpu_cores": used for name, used in cores.items()})]
    run = build_run("main", replace(PLAN, calls=2), [CallLog(0), CallLog(1)], None, readings)
    assert run.front_end_ms == pytest.approx(expected)


def test_a_row_that_turns_something_off_says_so():
    base = replace(PLAN, extensions=True, conversation=True, files=())
    for name, row in ROWS.items():
        for plan in row.plans(base).values() if name != "churn" else ():
            assert ("plain" in name, "no-barge-in" in name) == (not plan.extensions, not plan.conversation)
    assert set(SHORT_NAMES.values()) <= ROWS.keys()


def overload_faults(missed=0.01, waits_ms=None, queue=1, refusals=6, last="refused"):
    logs = [CallLog(0, admitted_s=1), CallLog(1, "queued", was_queued=True), CallLog(2, last, refusals=1)]
    full = 'duplex_calls_ended_total{cause="full"}'
    scrapes = [{"duplex_queue": 0, full: 5}, {"duplex_queue": queue, full: refusals}]
    return judge_overload(logs, scrapes, missed, waits_ms and [Exchange(0, 1, ms, False) for ms in waits_ms]).faults


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"missed": 0.011}, "units missed"),
        ({"waits_ms": [4001] * 10}, "reply latency"),
        ({"waits_ms": [900] * 8 + [None] * 2}, "reply latency"),
        ({"queue": 0}, "did not show the queue"),
        ({"refusals": 5}, "did not show the refusals"),
        ({"last": "failed"}, "calls failed"),
    ],
)
def test_each_way_to_fail_an_overload(change, fault):
    assert overload_faults() == overload_faults(missed=1, waits_ms=[4000] * 9 + [None]) == []
    (found,) = overload_faults(**change)
    assert fault in found
