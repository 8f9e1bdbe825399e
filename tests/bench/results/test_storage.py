"""Sweeps, stored results, comparisons and the page."""

import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_bench.client.address import ServerStatus
from duplex_bench.errors import BenchError
from duplex_bench.load.runner import holds, most_calls, run_sweep
from duplex_bench.render.page import render_curve, render_page
from duplex_bench.results.replies import Responses
from duplex_bench.results.report import Reading, build_report, build_run
from duplex_bench.results.storage import changes, differences, read_result, write_result
from duplex_bench.simulation.call_log import CallLog, Unit
from duplex_bench.simulation.plan import Plan
from tests.paths import DATA

PLAN = Plan(calls=1, seconds=50, warmup_s=0, chunk_ms=40, files=("clip.wav",))
SERVER = ServerStatus("http://127.0.0.1:1", {"name": "minicpmo", "scripted": True, "details": {"device": "A"}}, 0)


def run_of(calls, lag_ms, label="main", slow=0, refused=0):
    """The first call's first `slow` units take two seconds."""
    logs = [
        CallLog(call, units=[Unit(i, i + 1, lag_ms, i % 2 == 0, stages_ms={"tts": 9, "total": 10}) for i in range(50)])
        for call in range(calls - refused)
    ]
    logs += [CallLog(call, "refused", "<script>full</script>") for call in range(calls - refused, calls)]
    for unit in logs[0].units[:slow]:
        unit.lag_ms = 2000
    readings = [Reading(1, {"engine_loop_lag_ms": 3, "llm_pool_share": 0.37, "gpu_used_bytes": 5 * 2**30})]
    return build_run(label, replace(PLAN, calls=calls), logs, None, readings)


def report_of(*args, **kwargs):
    return build_report(SERVER, None, [run_of(*args, **kwargs)])


def swept(ms_a_call, ceiling=40):
    runs, found = run_sweep(
        lambda label, plan: run_of(plan.calls, ms_a_call * plan.calls, label), replace(PLAN, calls=ceiling), 500
    )
    return build_report(SERVER, None, runs, found)


@given(st.integers(0, 600), st.integers(1, 512))
def test_a_sweep_finds_the_limit_within_five_percent_in_few_runs(capacity, ceiling):
    tried = []
    found = most_calls(lambda calls: tried.append(calls) or calls <= capacity, ceiling)
    best = min(capacity, ceiling)
    assert best / 1.05 <= found <= best
    assert found in [0, *tried]
    assert len(set(tried)) == len(tried) <= 10
    assert max(tried) <= ceiling


def test_a_run_holds_if_99_percent_are_in_time_and_no_call_is_lost():
    assert holds(run_of(2, 500, slow=1), 500)
    assert not holds(run_of(2, 500, slow=2), 500)
    assert not holds(run_of(2, 501), 500)
    assert not holds(run_of(200, 10, refused=1), 500)


def test_a_result_reads_back_whole(tmp_path):
    write_result(tmp_path / "a.json", report := swept(20))
    assert read_result(tmp_path / "a.json") == report
    assert report.sweep.most_calls == 25


def test_a_result_of_format_1_still_opens():
    report = read_result(DATA / "results" / "format-1.json")
    assert (report.runs[0].speak.lag_ms.count, report.server.engine["name"]) == (30, "minicpmo")
    assert "<svg" in render_page(report)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda result: "{", "is not JSON"),
        (lambda result: "[]", "is not a result"),
        (lambda result: json.dumps(result | {"format_version": 2}), "has format 2"),
        (lambda result: json.dumps(result | {"runs": []}), "has no runs"),
        (lambda result: json.dumps(result | {"runs": [{}]}), r"is damaged at runs\.0\.label"),
    ],
)
def test_a_file_that_is_no_result_is_refused_with_the_cause(tmp_path, edit, cause):
    write_result(path := tmp_path / "a.json", report_of(1, 80))
    path.write_text(edit(json.loads(path.read_text())))
    with pytest.raises(BenchError, match=cause):
        read_result(path)


def verdicts(before, after):
    return {change.name: change.verdict for change in changes(before, after) if change.verdict}


def test_a_comparison_names_what_changed_beyond_noise():
    before = report_of(2, 100)
    assert verdicts(before, report_of(2, 109)) == {}
    assert verdicts(before, report_of(2, 115))["SPEAK lag p50, ms"] == "worse"
    assert verdicts(before, report_of(2, 80))["SPEAK lag p50, ms"] == "better"
    assert verdicts(before, report_of(2, 100, refused=1)) == {"misses, %": "worse", "calls refused or failed": "worse"}
    heard = [replace(before, runs=[replace(before.runs[0], response=Responses(9 - n, n, 0, None))]) for n in (0, 1)]
    assert verdicts(*heard) == {"not answered": "worse"}
    assert verdicts(swept(20), swept(30))["most calls"] == "worse"
    with pytest.raises(BenchError, match="no run in common"):
        changes(before, swept(20))


def test_a_comparison_names_conditions_that_differ():
    other = replace(report_of(3, 100), server=replace(SERVER, engine=SERVER.engine | {"details": {"device": "B"}}))
    assert differences(report_of(2, 100), other) == ["calls: 2 -> 3", "device: A -> B"]


def test_the_curve_has_a_point_for_each_run():
    report = swept(20)
    tips = [tip.text for tip in ElementTree.fromstring(render_curve(report)).iterfind(".//{*}title")]
    assert [tip for tip in tips if tip.startswith("SPEAK")] == [
        f"SPEAK p50: {20 * run.plan.calls} at {run.plan.calls}" for run in report.runs
    ]


def test_the_page_stands_alone_and_keeps_a_servers_words_as_text():
    page, tags = render_page(report_of(2, 100, label="<b>", refused=1)), set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(page)
    assert not tags & {"script", "b", "img"}
    assert re.findall(r'(?:href|src)="([^"]*)"', page) == ["data:,"]
    assert all(text in page for text in ("&lt;script&gt;full", "weights are random", "<td>37%</td>", "<td>5.0</td>"))


def test_a_run_in_which_nothing_was_answered_still_has_a_page():
    assert "100.0%" in render_page(report_of(1, None, refused=1))
