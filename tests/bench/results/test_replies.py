"""Response time, onset and underruns of whole calls in simulated time, down to the table."""

from base64 import b64encode

import pytest

from duplex_bench.client.address import ServerStatus
from duplex_bench.results.report import Launch, build_report, build_run
from duplex_bench.simulation.call_log import CallLog
from duplex_bench.simulation.clips import Span
from duplex_bench.simulation.plan import Plan
from tests.bench.peer import ENGINE
from tests.bench.results.test_report import shown
from tests.bench.simulation.test_caller import ScriptedConnection, hold, listens
from tests.bench.simulation.test_player import sound

END = {"kind": "listen", "text": ""}


def piece(length_ms, silent_ms=0, **fields):
    samples = sound(length_ms, silent_ms)
    return {"kind": "audio", "audio": b64encode(samples).decode(), **fields}


def run_of(script, spoken_s, seconds=12, warmup_s=0, label="main"):
    """The player holds 100 ms. Unit n is sent n + 1 s after the microphone opens."""
    log, _ = hold(ScriptedConnection(script), seconds, warmup_s)
    spoken = spoken_s and [[Span(int(16_000 * start), int(16_000 * end)) for start, end in spoken_s]]
    return build_run(label, Plan(1, seconds, warmup_s, 40, player_buffer_ms=100), [log], spoken)


def at_own_pace(replies):
    return lambda unit: listens(unit) + replies.get(unit, [])


def report_of(*runs):
    launch = Launch([], ready_s=3.44, peak_rss_bytes=1_230_000_000)
    return build_report(ServerStatus("http://127.0.0.1:1", ENGINE, 0), launch, list(runs))


def test_response_time_runs_from_the_end_of_speech_to_the_first_audible_sample():
    reply = [
        (0.2, {"kind": "text", "text": "Hi"}),
        (0.3, piece(200, 40)),
        (0.35, piece(200)),
        (0.9, piece(200)),
        (0.95, END),
    ]
    run = run_of(at_own_pace({1: reply}), [(0.5, 1.75), (6, 7)])
    assert [each.response_ms for each in run.calls[0].utterances] == [250 + 300 + 100 + 40, None]
    assert (run.outcomes["completed"], run.listen.units, run.speech_s) == (1, 12, 0.6)
    text = shown(report_of(run))
    for line in (
        "Server ready in 3.4 s, peak RSS 1.23 GB",
        "response 1 690.0 690.0 690.0 690.0 Answers 1 of 2 utterances answered, 1 not",
        "Player 1 underrun, 100 ms in all, in 1 reply with a buffer of 100 ms",
    ):
        assert line in text
    assert "onset" not in text


@pytest.mark.parametrize(
    ("replies", "talked_over"),
    [
        ({0: [(0.7, piece(500)), (0.8, END)]}, 1),
        ({4: [(0.95, piece(500)), (0.96, END)]}, 0),
        ({2: [(0.1, piece(500, 500)), (0.2, END)]}, 0),
    ],
    ids=["begun before the end", "audible only after the next began", "all silence"],
)
def test_what_is_not_an_answer(replies, talked_over):
    response = run_of(at_own_pace(replies), [(0.5, 1.75), (6, 7)]).response
    assert (response.answered, response.unanswered, response.talked_over) == (0, 2, talked_over)


def test_the_warm_up_and_an_utterance_at_the_very_end_are_not_measured():
    gappy = [(0.1, piece(100)), (0.6, piece(100)), (0.7, END)]
    run = run_of(at_own_pace({0: gappy, 4: gappy, 9: gappy}), [(0, 1), (3, 5), (9, 10)], seconds=8, warmup_s=4)
    assert (run.response.answered, run.response.unanswered) == (1, 0)
    assert (run.playback.replies, run.playback.underruns, run.playback.underrun_ms) == (2, 2, 600)


def test_the_utterances_of_a_refused_call_are_unanswered():
    spoken = [[Span(0, 16_000)], [Span(0, 16_000), Span(64_000, 80_000)]]
    run = build_run("main", Plan(2, 10, 0, 40), [CallLog(0, "refused"), CallLog(1, "refused")], spoken)
    assert [len(call.utterances) for call in run.calls] == [1, 2]
    assert run.response.unanswered == 3


def test_onset_runs_from_a_turns_first_speaking_unit_even_if_that_had_no_sound():
    units = {
        1: [(0.2, piece(1000, 600, chunk_index=1, unit_done=True))],
        2: [(0.45, piece(1000, chunk_index=2)), (0.46, END | {"unit_done": True})],
        5: [(0.1, {"chunk_index": 5, "kind": "text", "text": "", "unit_done": True})],
        6: [(0.2, piece(1000, chunk_index=6, unit_done=True))],
    }
    run = run_of(lambda unit: units.get(unit, listens(unit)), None)
    assert (run.response, run.speech_s) == (None, 3)
    assert (run.playback.onset_ms.min, run.playback.onset_ms.max) == pytest.approx((900, 1300), abs=0.01)
    assert (run.playback.underruns, run.playback.underrun_ms) == (1, 150)
    text = shown(report_of(run))
    assert "onset 2 900.0 1300" in text
    assert "response" not in text


def test_sound_that_cannot_be_decoded_fails_its_call():
    run = run_of(at_own_pace({1: [(0.1, piece(10) | {"audio": "AAAAAAA="})]}), None)
    assert "malformed audio" in run.calls[0].reason


def test_variants_stand_side_by_side():
    runs = [
        run_of(at_own_pace({1: [(delay_s, piece(200)), (0.9, END)]}), [(1, 2)], label=label)
        for label, delay_s in (("main", 0.3), ("mode=[slow]", 0.7))
    ]
    assert "Side by side main mode=[slow]" in (text := shown(report_of(*runs)))
    assert "response p50, ms 400.0 800.0" in text
    assert "Side by side" not in shown(report_of(runs[0]))
