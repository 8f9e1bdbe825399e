from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_bench.client import Audio, Text, TurnEnd
from duplex_bench.errors import BenchError
from duplex_bench.load.runner import read_sources
from duplex_bench.results.replies import SETTINGS, first_audio, turn_ends
from duplex_bench.results.storage import read_result, write_result
from duplex_bench.simulation.call_log import CallLog
from duplex_bench.simulation.clips import Clip, EncodedClip, loud_spans, read_clip
from duplex_bench.simulation.plan import Plan
from duplex_bench.suites.table import ROWS
from duplex_model.resources import ASSETS
from tests.bench.results.test_storage import report_of

SAMPLE = ASSETS / "sample_call.wav"
PLAN = Plan(calls=1, seconds=60, warmup_s=0, chunk_ms=1000, files=(str(SAMPLE),), config=SETTINGS, half_duplex=True)


def timed(waits_ms, engine_ms=5, plan=PLAN):
    """A turn is committed every two seconds, and answered in two pieces after its wait, if it has one."""
    log = CallLog(0, chunks_sent_s=[chunk + 1.0 for chunk in range(plan.units)])
    ends = [2 * turn + 1 for turn in range(len(waits_ms))]
    for chunk, wait_ms in zip(ends, waits_ms, strict=True):
        if wait_ms is not None:
            at_s = chunk + 1 + wait_ms / 1000
            log.add(Text("a", metrics={"after_turn_ms": engine_ms}, received_s=at_s - 0.5), 0)
            for later_s in (0, 0.2):
                log.add(Audio(1, lambda: np.ones(1, np.float32), received_s=at_s + later_s), 0)
            log.add(TurnEnd(received_s=at_s + 0.2), 0)
    return first_audio(plan, [log], [ends])


@given(st.lists(st.none() | st.integers(0, 1500), max_size=20))
def test_each_turn_gets_its_own_answer_or_none(waits_ms):
    result = timed(waits_ms)
    assert [turn.client_ms for turn in result.turns] == waits_ms
    assert result.unanswered == waits_ms.count(None)
    assert result.mistimed == sum(wait_ms in range(5) for wait_ms in waits_ms)


def test_turns_in_the_warm_up_or_at_the_very_end_are_left_out_and_those_never_sent_are_not():
    plan = replace(PLAN, warmup_s=3, seconds=6)
    assert [turn.client_ms for turn in timed([10, 20, 30, 40], plan=plan).turns] == [20, 30]
    assert first_audio(plan, [CallLog(0, "refused")], [[1, 3, 5, 7]]).unanswered == 2


def test_short_pauses_keep_all_the_speech():
    whole, short = (read_clip(SAMPLE, 60, pause_ms).samples for pause_ms in (None, 1600))
    spans = loud_spans(np.tile(short, 2))
    pauses_s = np.diff(np.ravel(spans))[1::2] / 16_000
    assert pauses_s == pytest.approx([1.6] * 15, abs=0.03)
    assert np.square(short).sum() == pytest.approx(np.square(whole).sum())


def test_the_row_has_enough_turns_each_committed_after_its_silence():
    plan = replace(ROWS["half-plain-no-barge-in"].plans(replace(PLAN, chunk_ms=40))["speculate=false"], config=SETTINGS)
    (source,) = read_sources(plan)
    ends = turn_ends(source, plan)
    assert first_audio(plan, [CallLog(0)], [ends]).unanswered == 13
    for chunk, span in zip(ends, source.utterances(plan.units), strict=False):
        assert 0.5 < ((chunk + 1) * 640 - span.end) / 16_000 < 0.9


def test_input_without_a_turn_is_refused():
    with pytest.raises(BenchError, match="No turn ends"):
        turn_ends(EncodedClip(Clip(np.zeros(640, np.float32)), 40), replace(PLAN, seconds=3))


def test_the_row_needs_twelve_turns_all_in_time_in_both_runs(tmp_path):
    def report(waits_ms):
        base = report_of(1, 5)
        return replace(base, runs=[replace(base.runs[0], first_audio=timed(each)) for each in ([6] * 12, waits_ms)])

    met, figures = ROWS["half-plain-no-barge-in"].judge(good := report([100] * 11 + [120]))
    assert met
    assert figures.endswith("p50 100.0 ms (worst 120.0) at the client, p50 5.0 ms (worst 5.0) in the engine")
    for waits_ms in ([100] * 11, [100] * 12 + [121], [100] * 12 + [None], [100] * 12 + [4], []):
        assert not ROWS["half-plain-no-barge-in"].judge(report(waits_ms))[0]
    write_result(tmp_path / "a.json", good)
    assert read_result(tmp_path / "a.json") == good
